// A matrix times a vector, where a row's bookkeeping would cost more than its arithmetic. The terms
// are found straight through the span, whatever the rows, and a short row is then summed without a
// branch.
#pragma once

#include <bit>

#include "cpu/spmm/span.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

static_assert(std::endian::native == std::endian::little, "two columns are read as one integer");

// Sets terms[e] = weights[e] * x[columns[e] * stride] for `count` entries. Loads are the limit, so
// one of them gives two columns. A gather instruction would be slower, on AMD's processors at
// least.
template <class T, class Scalar>
TORCHCSR_INLINE void multiply_entries(const Scalar* weights, const ColumnIndex* columns,
                                      int64_t count, const T* x, int64_t stride, Scalar* terms) {
  using V = Vec<Scalar, 4>;
  const auto at = [&](uint32_t column)
                      __attribute__((always_inline)) { return load<Scalar>(x + column * stride); };
  int64_t e = 0;
#pragma GCC unroll 2
  for (; e + 4 <= count; e += 4) {
    const auto low = load_bits<uint64_t>(columns + e), high = load_bits<uint64_t>(columns + e + 2);
    store(terms + e, load<V>(weights + e) * V{at(low), at(low >> 32), at(high), at(high >> 32)});
  }
  for (; e < count; ++e) terms[e] = weights[e] * at(columns[e]);
}

template <class T>
void multiply_vector(const SpmmArgs& args, const Task& task, const Partials<T>& partials) {
  using Scalar = Accumulator<T>;
  const Span span = task.span;
  SpanBuffer<Scalar> terms;
  const Scalar* weights = load_weights<T>(args, task, terms);
  const T* x = args.x.item<T>(args.batch, task.item);
  const ColumnIndex* columns = args.csr.indices + span.entry_begin;
  if (args.x.stride == 1) {  // This copy of the loop has no multiplication in its addresses.
    multiply_entries(weights, columns, span.entries(), x, 1, terms.data);
  } else {
    multiply_entries(weights, columns, span.entries(), x, args.x.stride, terms.data);
  }
  terms.pad(span.entries());
  if (task.is_piece()) {
    partials.values[task.slot] = reduce_segment<Add>(terms.data, 0, span.entries())[0];
    return;
  }

  T* const out = output_of<T>(args, task.item, span);
  const EntryIndex* const offsets = args.csr.offsets + span.row_begin;
  const int64_t rows = span.row_end - span.row_begin;
  const auto lanes_of = [&](int64_t row) __attribute__((always_inline)) {
    return fold_segment<Add>(terms.data, offsets[row] - span.entry_begin,
                             offsets[row + 1] - span.entry_begin);
  };
  int64_t row = 0;
  for (const int64_t summed = args.reduction == Reduction::Sum ? rows : 0; row + 4 <= summed;
       row += 4) {
    store(out + row, sum_four<Vec<Scalar>>(
                         {lanes_of(row), lanes_of(row + 1), lanes_of(row + 2), lanes_of(row + 3)}));
  }
  for (; row < rows; ++row) {
    // By sum_four too, so that equal rows round alike wherever they stand.
    const Scalar sum = sum_four<Vec<Scalar>>({lanes_of(row)})[0];
    store(out + row, finish(args.reduction, sum, offsets[row + 1] - offsets[row]));
  }
}

TORCHCSR_TARGET_END
