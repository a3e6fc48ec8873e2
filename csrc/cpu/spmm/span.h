// What the kernels that gather for spmm share. Each takes one span of one batch item.
#pragma once

#include "cpu/kernels.h"
#include "cpu/support/gathered_rows.h"
#include "cpu/support/streaming.h"

TORCHCSR_TARGET_BEGIN

// Partial results of the pieces of long rows: [batch * pieces, width].
template <class T>
struct Partials {
  Scratch<Accumulator<T>> values;
  Scratch<EntryIndex> winners;  // Only for Max and Min.
};

template <class T>
using SpanKernel = void (*)(const SpmmArgs&, const Task&, const Partials<T>&);

// Turns what has been reduced for a row of `length` entries into the result.
template <class V>
TORCHCSR_INLINE V finish(Reduction reduction, V value, EntryCount length) {
  if (reduction == Reduction::Sum) return value;
  if (length == 0) return V{};
  if (reduction == Reduction::Mean) return value / static_cast<Element<V>>(length);
  return reduction == Reduction::Min ? -value : value;
}

// The span's values as accumulators, in the order of its entries, and negated for a minimum.
template <class T>
[[gnu::noinline]] const Accumulator<T>* load_weights(const SpmmArgs& args, const Task& task,
                                                     SpanBuffer<Accumulator<T>>& buffer) {
  const T* values = args.values.item<T>(args.batch, task.item);
  const int64_t stride = args.values.stride;
  const EntryCount count = task.span.entries();
  if (args.csr.permutation) {
    widen_values(args.csr, values, stride, task.span.entry_begin, count, buffer.data);
    return buffer.data;
  }
  const Accumulator<T>* weights = buffer.view(values, stride, task.span, args.csr.nnz);
  if (args.reduction != Reduction::Min) return weights;
  for (int32_t e = 0; e < count; ++e) buffer.data[e] = -weights[e];
  return buffer.data;
}

// Where a span's first row goes in the output.
template <class T>
T* output_of(const SpmmArgs& args, int64_t item, const Span& span) {
  return static_cast<T*>(args.out) + (item * args.csr.rows + span.row_begin) * args.width;
}

template <class T>
bool streams_output(const SpmmArgs& args) {
  const int64_t row_bytes = args.width * sizeof(T);
  const double rows = double(args.csr.columns) + (args.dots ? 2.0 : 1.0) * args.csr.rows;
  return should_stream(args.out, row_bytes, args.batch.items * rows * row_bytes);
}

TORCHCSR_TARGET_END
