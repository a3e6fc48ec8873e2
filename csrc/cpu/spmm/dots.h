// spmm with `dots`: both gradients of a product from one gather, where memory is the limit.
#pragma once

#include "cpu/spmm/span.h"

TORCHCSR_TARGET_BEGIN

// Sums a span's rows, and dots each gathered row of x with the partner's row while it is in
// registers. The width must be a multiple of Count vectors.

template <class T, int Count>
void sum_and_dot(const SpmmArgs& args, const Task& task, const Partials<T>& partials) {
  using Scalar = Accumulator<T>;
  using V = Vec<Scalar>;
  constexpr int kWidth = Count * kLanes<T>;
  SpanBuffer<Scalar> buffer, dots;
  const Scalar* weights = load_weights<T>(args, task, buffer);
  const Span& span = task.span;
  SpanBuffer<ColumnIndex> spare;
  const GatheredRows<T> x(args.csr, span, args.x.item<T>(args.batch, task.item), args.x.stride,
                          args.width, spare);
  const T* partner = args.partner.item<T>(args.batch, task.item);
  const int64_t width = args.width, partner_stride = args.partner.stride;
  T* out = output_of<T>(args, task.item, span);
  Scalar* const partial = task.is_piece() ? &partials.values[task.slot * width] : nullptr;
  const bool is_streamed = streams_output<T>(args);
  std::fill_n(dots.data, span.entries(), Scalar{});

  for_each_row(args.csr, span, [&](RowIndex row, int32_t begin, int32_t end) {
    for (int64_t column = 0; column < width; column += kWidth) {
      const T* own = partner + row * partner_stride + column;
      V sums[Count];
      clear(sums);
      for (int64_t e = begin; e < end; ++e) {
        const T* gathered = x.fetch(e, column, kWidth * sizeof(T));
        const V weight = splat<V>(weights[e]);
        V terms[2];
        clear(terms);
        TORCHCSR_UNROLL
        for (int v = 0; v < Count; ++v) {
          const V part = load<V>(gathered + v * kLanes<T>);
          sums[v] += weight * part;
          terms[v % 2] += load<V>(own + v * kLanes<T>) * part;
        }
        dots.data[e] += fold_to<1>(terms[0] + terms[1]);
      }
      TORCHCSR_UNROLL
      for (int v = 0; v < Count; ++v) {
        if (partial) {
          store(partial + column + v * kLanes<T>, sums[v]);
        } else if (is_streamed) {
          stream(out + column + v * kLanes<T>, sums[v]);
        } else {
          store(out + column + v * kLanes<T>, sums[v]);
        }
      }
    }
    out += width;
  });
  if (is_streamed) finish_streaming();

  T* const results = static_cast<T*>(args.dots) + task.item * args.csr.nnz;
  for (int32_t e = 0; e < span.entries(); ++e) {
    store(results + args.csr.position(span.entry_begin + e), dots.data[e]);
  }
}

TORCHCSR_TARGET_END
