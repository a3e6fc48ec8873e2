# Each target sets up what it needs in .venv.

PYTHON ?= python3
# The torch that .venv gets. Any release from 2.11 on will do.
TORCH ?= torch==2.13.0
VENV := .venv
CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

NATIVE_SOURCES = $(shell find benchmarks csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test lint format bench cuda-check gpu-check clean
.PHONY: native-tools native-test sanitizer-test sanitize fuzz portability

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet '$(TORCH)' numpy 'setuptools>=77' ninja
	$(VENV)/bin/pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@

build: $(VENV)/ready
	$(VENV)/bin/python setup.py --quiet build_ext --inplace

# make demo [DATA=folder] [SEEDS=3]
# It compiles only the instruction set that this machine uses. Any other target adds the rest.
demo:
	TORCHCSR_NATIVE=1 $(MAKE) build
	$(VENV)/bin/python examples/gat.py $(if $(DATA),--data '$(DATA)') $(if $(SEEDS),--seeds $(SEEDS))

# The processes share the cores, so idle threads must not spin.
test: build
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -q --kernel-coverage \
		--numprocesses=auto --maxprocesses=8 --dist=loadfile

# What needs a sanitizer's runtime, or the fuzzer's. `make native-tools` installs those.
sanitizer-test: build native-test
	$(VENV)/bin/pytest -q --sanitized -m sanitized tests/emulator

# The kernels without torch or .venv: see docs/testing.md.
# make native-test | sanitize | fuzz | portability [SETS="baseline;avx2;avx512;avx512bf16;wide"]
CLANG := -DCMAKE_CXX_COMPILER=clang++
ADDRESS := $(CLANG) -DTORCHCSR_SANITIZE=address,undefined -DTORCHCSR_FUZZ=ON
AARCH64 := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	'-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;/usr/aarch64-linux-gnu'
# Each takes a folder under build/, its instruction sets (by default those shipped) and its options.
native_build = cmake -S . -B build/$(1) -G Ninja '-DTORCHCSR_INSTRUCTION_SETS=$(2)' $(3) \
	&& cmake --build build/$(1)
native_test = $(native_build) && ctest --test-dir build/$(1) --output-on-failure

native-tools:
	@tools/require.sh 'cmake --version && ninja --version' cmake ninja-build
	@tools/require.sh 'ls "$$(clang++ -print-resource-dir)"/lib/*/libclang_rt.fuzzer*' \
		clang libclang-rt-dev llvm

native-test: native-tools
	$(call native_test,native,$(or $(SETS),wide),$(ADDRESS))

sanitize: native-tools
	$(call native_test,native,$(SETS),$(ADDRESS))
	$(call native_test,thread,$(SETS),$(CLANG) -DTORCHCSR_SANITIZE=thread)

# make fuzz [SET=wide] [FUZZ_SECONDS=600]
SET ?= wide
FUZZ_SECONDS ?= 600
fuzz: native-tools
	$(call native_build,native,$(SET),$(ADDRESS))
	mkdir -p build/corpus
	build/native/fuzz_$(SET) build/corpus -max_total_time=$(FUZZ_SECONDS) -max_len=128 \
		-len_control=0 -artifact_prefix=build/ -print_funcs=0 -print_final_stats=1

portability: native-tools
	$(call native_test,clang,$(SETS),$(CLANG))
	@tools/require.sh 'aarch64-linux-gnu-g++ --version && qemu-aarch64 --version' \
		g++-aarch64-linux-gnu qemu-user
	$(call native_test,aarch64,,$(AARCH64))

lint: $(VENV)/ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/ready
	$(VENV)/bin/ruff format
	@$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

# make bench [DEVICE=cuda] [FILTER=regex] [DATA=folder] [JSON=file]
DEVICE ?= cpu
JSON ?= results/bench.json
bench: build
	@mkdir -p '$(dir $(JSON))'
	$(VENV)/bin/python -m benchmarks --device $(DEVICE) --json '$(JSON)' \
		$(if $(FILTER),--filter '$(FILTER)') $(if $(DATA),--data '$(DATA)')

# make cuda-check [STAGES="build code"] [CUDA_PYTHON=a python that has a CUDA build of torch]
CUDA_TORCH ?= torch==2.14.1
CUDA_VENV := .venv-cuda
$(CUDA_VENV)/ready:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile '$(CUDA_TORCH)' 'setuptools>=77' \
		hypothesis ninja numpy pytest pytest-xdist scipy tqdm
	touch $@

cuda-check: $(if $(CUDA_PYTHON),,$(CUDA_VENV)/ready)
	$(or $(CUDA_PYTHON),$(CUDA_VENV)/bin/python) -m tools.cuda_check $(STAGES)

# make gpu-check [OUT=folder] [STAGES="ops cora"] [BUDGET=570] [DEADLINES="tests=300"]
#                [PACKAGE=folder] [FILTER=regex] [DATA=folder]
OUT ?= results/gpu-check
gpu-check:
	$(PYTHON) -m tools.gpu_check $(STAGES) --out '$(OUT)' $(addprefix --deadline ,$(DEADLINES)) \
		$(if $(BUDGET),--budget $(BUDGET)) $(if $(PACKAGE),--package '$(PACKAGE)') \
		$(if $(FILTER),--filter '$(FILTER)') $(if $(DATA),--data '$(DATA)')

# Each leaves a manylinux wheel in dist/. The second needs nvcc, and no GPU.
.PHONY: wheel cuda-wheel
WHEEL_TOOLS := auditwheel build patchelf
WHEEL_VENV := .venv-wheel
wheel:
	$(PYTHON) -m venv $(WHEEL_VENV)
	$(WHEEL_VENV)/bin/pip install --quiet '$(TORCH)' numpy 'setuptools>=77' ninja $(WHEEL_TOOLS)
	$(WHEEL_VENV)/bin/python -m tools.wheel

cuda-wheel: $(CUDA_VENV)/ready
	$(CUDA_VENV)/bin/pip install --quiet $(WHEEL_TOOLS)
	$(CUDA_VENV)/bin/python -m tools.wheel --cuda

cuda-check gpu-check release-check wheel cuda-wheel: export PATH := $(CALLERS_PATH)

.PHONY: abuse release-check

# The largest sizes, which take 9 GB, and many more malformed inputs than `make test` tries.
abuse: build
	$(VENV)/bin/pytest -q --huge --hypothesis-profile=thorough tests/test_sizes.py tests/test_malformed.py

# make release-check [STAGES="build wheel"]
release-check:
	$(PYTHON) -m tools.release_check $(STAGES)

clean:
	rm -rf build dist pkg/*.egg-info pkg/torchcsr/*.so pkg/torchcsr/_cuda.json
