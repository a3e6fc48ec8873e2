// Sums for a batch of narrow operands, several items of which share each row's bookkeeping.
#pragma once

#include <algorithm>

#include "cpu/spmm/span.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

// Whether the items of a batch share their values, and are narrow enough to go by in bundles.
template <class T>
bool can_bundle(const SpmmArgs& args) {
  const int64_t* strides = args.values.batch_strides;
  return args.batch.items >= kBundleItems && args.width > 1 &&
         args.width <= kBundleVectors * kLanes<T> &&
         std::all_of(strides, strides + args.batch.rank, [](int64_t step) { return step == 0; });
}

// Sums a span of whole rows for a bundle: kBundleItems batch items, from the task's on. One strip
// covers the width.
template <class T, class Strip>
void sum_bundle(const SpmmArgs& args, const Task& task, const Partials<T>&) {
  using V = typename Strip::Vector;
  SpanBuffer<Accumulator<T>> buffer;
  const Accumulator<T>* weights = load_weights<T>(args, task, buffer);
  const T* first = args.x.item<T>(args.batch, task.item);
  SpanBuffer<ColumnIndex> spare;
  const GatheredRows<T> x(args.csr, task.span, first, args.x.stride, kBundleItems * args.width,
                          spare);
  int64_t distances[kBundleItems];  // From the first item's x to each item's.
  for (int i = 0; i < kBundleItems; ++i) {
    distances[i] = args.x.item<T>(args.batch, task.item + i) - first;
  }
  const Strip strip(args.width);
  const int64_t width = args.width, item_size = args.csr.rows * width;
  const Reduction reduction = args.reduction;
  const bool is_streamed = streams_output<T>(args);
  T* out = output_of<T>(args, task.item, task.span);

  for_each_row(args.csr, task.span, [&](RowIndex, int32_t begin, int32_t end) {
    V sums[kBundleItems * Strip::kCount];
    clear(sums);
    for (int64_t e = begin; e < end; ++e) {
      const V weight = splat<V>(weights[e]);
      TORCHCSR_UNROLL
      for (int i = 0; i < kBundleItems; ++i) {
        // The items' loads overlap each other, so only rows that come from memory need a prefetch.
        x.prefetch_from_memory(e, distances[i], Strip::kWidth * sizeof(T));
        const T* row = x.row(e, distances[i]);
        TORCHCSR_UNROLL
        for (int v = 0; v < Strip::kCount; ++v) {
          sums[i * Strip::kCount + v] += weight * load<V>(row + strip.offset(v));
        }
      }
    }
    TORCHCSR_UNROLL
    for (int i = 0; i < kBundleItems * Strip::kCount; ++i) {
      T* const to = out + i / Strip::kCount * item_size + strip.offset(i % Strip::kCount);
      const V result = finish(reduction, sums[i], end - begin);
      is_streamed ? stream(to, result) : store(to, result);
    }
    out += width;
  });
  if (is_streamed) finish_streaming();
}

TORCHCSR_TARGET_END
