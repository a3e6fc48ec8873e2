// Copies between dense operands and the packed strips that tiles work on.
#pragma once

#include <algorithm>

#include "cpu/support/load_store.h"
#include "cpu/support/square.h"
#include "cpu/tiles/format.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

// The dense columns of a packed strip in spmm.
template <class T>
inline constexpr int kStripWidth = kPackedVectors * kLanes<T>;

// A dense matrix of T or const T.
template <class T>
struct Strided {
  T* data;
  int64_t stride;  // Between rows, or if `column_major` between columns.
  int64_t width;
  bool column_major;

  // The part from this row and column on, of at most `limit` columns.
  Strided strip(int64_t row, int64_t column, int64_t limit) const {
    return {data + (column_major ? column * stride + row : row * stride + column), stride,
            std::min(limit, width - column), column_major};
  }
};

// Sets to[j * to_stride + i] = from[i * from_stride + j], for i < height and j < width.
template <class From, class To>
TORCHCSR_INLINE void copy_transposed(const From* from, int64_t from_stride, int64_t height,
                                     int64_t width, To* to, int64_t to_stride) {
  using Scalar = Accumulator<From>;
  const int64_t whole_height = height / 4 * 4, whole_width = width / 4 * 4;
  for (int64_t i = 0; i < whole_height; i += 4) {
    for (int64_t j = 0; j < whole_width; j += 4) {
      Vec<Scalar, 4> square[4];
      TORCHCSR_UNROLL
      for (int k = 0; k < 4; ++k)
        square[k] = load<Vec<Scalar, 4>>(from + (i + k) * from_stride + j);
      transpose_square(square);
      TORCHCSR_UNROLL
      for (int k = 0; k < 4; ++k) store(to + (j + k) * to_stride + i, square[k]);
    }
  }
  if (whole_height == height && whole_width == width) return;
  for (int64_t i = 0; i < height; ++i) {
    for (int64_t j = i < whole_height ? whole_width : 0; j < width; ++j) {
      store(to + j * to_stride + i, load<Scalar>(from + i * from_stride + j));
    }
  }
}

// Copies `count` elements of a row, as convert_n does, but unrolled if they are a whole strip.
template <int Width, class From, class To>
TORCHCSR_INLINE void copy_strip(const From* from, int64_t count, To* to) {
  if (count < Width) return convert_n(from, count, to);
  TORCHCSR_UNROLL
  for (int i = 0; i < Width; i += kLanes<To>) store(to + i, load<Vec<Accumulator<To>>>(from + i));
}

template <int Width, class T>
TORCHCSR_INLINE void prefetch_strip(const T* row) {
  prefetch(row, Width * sizeof(T));
  prefetch(row + Width - 1, 1);  // An unaligned strip reaches into one more line.
}

// Widens the first `rows` rows of a strip into `packed`, which is [rows, Width]. A narrower strip
// is padded with zeros.
template <int Width, class T>
void pack(const Strided<const T> from, int64_t rows, Accumulator<T>* packed) {
  if (from.width < Width) std::fill_n(packed, rows * Width, Accumulator<T>{});
  if (from.column_major) {
    for (int64_t r = 0; r < rows; r += kTransposedRows) {
      copy_transposed(from.data + r, from.stride, from.width, std::min(kTransposedRows, rows - r),
                      packed + r * Width, Width);
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    prefetch_strip<Width>(from.data + std::min(r + kPackedRowsAhead, rows - 1) * from.stride);
    copy_strip<Width>(from.data + r * from.stride, from.width, packed + r * Width);
  }
}

// The reverse of pack: rounds the rows of `packed` into a strip.
template <int Width, class T>
void unpack(const Accumulator<T>* packed, int64_t rows, const Strided<T> to) {
  if (to.column_major) {
    for (int64_t r = 0; r < rows; r += kTransposedRows) {
      for (int64_t k = 0; k < to.width; k += 4) {
        copy_transposed(packed + r * Width + k, Width, std::min(kTransposedRows, rows - r),
                        std::min<int64_t>(4, to.width - k), to.data + k * to.stride + r, to.stride);
      }
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    prefetch_strip<Width>(to.data + std::min(r + kPackedRowsAhead, rows - 1) * to.stride);
    copy_strip<Width>(packed + r * Width, to.width, to.data + r * to.stride);
  }
}

// One packed strip of the dense rows that a tile's columns refer to. After them comes the row of
// zeros that Step::kPadding refers to.
template <class Scalar, int Width>
class PackedBlock {
 public:
  PackedBlock() { std::fill_n(data_ + kMaxBlockColumns * Width, Width, Scalar{}); }

  template <class T>
  void load(const Strided<const T>& from, Range rows, int64_t column) {
    pack<Width>(from.strip(rows.begin, column, Width), rows.size(), data_);
  }

  // The packed row for one of Step::columns, which is already scaled by Step::kScale.
  TORCHCSR_INLINE const Scalar* row(size_t column) const {
    constexpr size_t kBytes = Width * sizeof(Scalar) / Step::kScale;
    return reinterpret_cast<const Scalar*>(reinterpret_cast<const char*>(data_) + column * kBytes);
  }

 private:
  alignas(kCacheLine) Scalar data_[(kMaxBlockColumns + 1) * Width];
};

TORCHCSR_TARGET_END
