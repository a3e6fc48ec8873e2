# Builds the wheels of a tagged release, and attaches them to a draft of it.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.kernels }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      matrix:
        include:
          - kernels: cpu
            image: manylinux_2_28
            environment: TORCHCSR_CUDA=0
          # The same settings as `python -m tools.wheel --cuda`.
          - kernels: cuda
            image: pytorch/manylinux2_28-builder:cuda13.0
            environment: >-
              TORCHCSR_CUDA=1
              TORCH_CUDA_ARCH_LIST="7.5 8.0 8.6 8.9 9.0+PTX"
              TORCHCSR_VERSION_SUFFIX=+cu13
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" pkg/torchcsr/__init__.py
      - name: Make room for the image and two builds of torch
        run: sudo rm -rf /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet /usr/share/swift
      - run: pipx run 'cibuildwheel>=3.2,<4' --output-dir dist
        env:
          CIBW_MANYLINUX_X86_64_IMAGE: ${{ matrix.image }}
          CIBW_ENVIRONMENT: ${{ matrix.environment }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.kernels }}
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
