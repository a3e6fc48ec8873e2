// spmm: the choice of kernel, and the general one that gathers. There, a strip of the output row
// stays in registers while the row's entries go by.
#include <algorithm>

#include "cpu/spmm/bundle.h"
#include "cpu/spmm/dots.h"
#include "cpu/spmm/span.h"
#include "cpu/spmm/tiles.h"
#include "cpu/spmm/vector.h"
#include "cpu/support/even_odd.h"
#include "cpu/tiles/format.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN
namespace {

// What a reducer reads. Entries are counted from the first of the task's span.
template <class T>
struct Inputs {
  const Accumulator<T>* weights;  // From load_weights.
  GatheredRows<T> x;
  const EntryIndex* selection;  // Only SelectedSum reads this and the next three.
  int64_t selection_stride;
  const ColumnIndex* columns;
  const EntryIndex* permutation;
  EntryIndex first_entry;
};

// Sum, SelectedSum and Largest are reducers. Constructing one folds the entries [begin, end) of a
// row into the strip that starts at `column`, and leaves the result in `values`.

template <class Strip>
struct Sum {
  using V = typename Strip::Vector;

  V values[Strip::kCount];

  template <class T>
  TORCHCSR_INLINE Sum(const Inputs<T>& in, Strip strip, RowIndex, int64_t begin, int64_t end,
                      int64_t column) {
    clear(values);
    for (int64_t e = begin; e < end; ++e) {
      const T* x = in.x.fetch(e, column, Strip::kWidth * sizeof(T));
      const Element<V> weight = in.weights[e];
      TORCHCSR_UNROLL
      for (int v = 0; v < Strip::kCount; ++v) values[v] += weight * load<V>(x + strip.offset(v));
    }
  }
};

template <class Strip>
struct SelectedSum {
  using V = typename Strip::Vector;

  V values[Strip::kCount];

  template <class T>
  TORCHCSR_INLINE SelectedSum(const Inputs<T>& in, Strip strip, RowIndex row, int64_t begin,
                              int64_t end, int64_t column) {
    clear(values);
    for (int64_t e = begin; e < end; ++e) {
      const T* x = in.x.fetch(e, column, Strip::kWidth * sizeof(T));
      const V weight = splat<V>(in.weights[e]);
      const EntryIndex position = in.permutation ? in.permutation[e] : in.first_entry + e;
      const EntryIndex* winners =
          in.selection + (in.permutation ? in.columns[e] : row) * in.selection_stride + column;
      TORCHCSR_UNROLL
      for (int v = 0; v < Strip::kCount; ++v) {
        const V term = weight * load<V>(x + strip.offset(v));
        values[v] += lanes_equal<V>(winners + strip.offset(v), position) ? term : V{};
      }
    }
  }
};

// Whether `challenger` replaces `best` as the maximum. NaN beats every number, and nothing beats
// NaN.
template <class V>
TORCHCSR_INLINE auto beats(V challenger, V best) {
  return (best == best) & !(challenger <= best);
}

// The maximum. A minimum is the maximum under negated weights, negated.
template <class Strip>
struct Largest {
  using V = typename Strip::Vector;
  using Entries = IntegersLike<V>;

  V values[Strip::kCount];
  Entries winners[Strip::kCount];

  template <class T>
  TORCHCSR_INLINE Largest(const Inputs<T>& in, Strip strip, RowIndex, int64_t begin, int64_t end,
                          int64_t column) {
    TORCHCSR_UNROLL
    for (int v = 0; v < Strip::kCount; ++v) {
      values[v] = splat<V>(-kInfinity<Element<V>>);
      winners[v] = splat<Entries>(begin < end ? in.first_entry + begin : -1);
    }
    for (int64_t e = begin; e < end; ++e) {
      const T* x = in.x.fetch(e, column, Strip::kWidth * sizeof(T));
      const V weight = splat<V>(in.weights[e]);
      TORCHCSR_UNROLL
      for (int v = 0; v < Strip::kCount; ++v) {
        const V term = weight * load<V>(x + strip.offset(v));
        const auto wins = beats(term, values[v]);
        values[v] = wins ? term : values[v];
        winners[v] = wins ? splat<Entries>(in.first_entry + e) : winners[v];
      }
    }
  }
};

// Reduces each row of a span, strip by strip. A piece's result goes to `partials`.
template <class T, template <class> class Reducer, class Strip>
void reduce_span(const SpmmArgs& args, const Task& task, const Partials<T>& partials) {
  using V = typename Strip::Vector;
  const Csr& csr = args.csr;
  const int64_t width = args.width;
  const EntryIndex first = task.span.entry_begin;
  SpanBuffer<Accumulator<T>> buffer;
  SpanBuffer<ColumnIndex> spare;
  const GatheredRows<T> x(csr, task.span, args.x.item<T>(args.batch, task.item), args.x.stride,
                          width, spare);
  const Inputs<T> in{.weights = load_weights<T>(args, task, buffer),
                     .x = x,
                     .selection = args.selection.item<EntryIndex>(args.batch, task.item),
                     .selection_stride = args.selection.stride,
                     .columns = csr.indices + first,
                     .permutation = csr.permutation ? csr.permutation + first : nullptr,
                     .first_entry = first};
  const Strip strip(width);
  const Reduction reduction = args.reduction;
  const bool is_piece = task.is_piece(), is_streamed = streams_output<T>(args);
  T* out = output_of<T>(args, task.item, task.span);

  for_each_row(csr, task.span, [&](RowIndex row, int32_t begin, int32_t end) {
    strip.for_each([&](int64_t column) __attribute__((always_inline)) {
      // A plain store that misses the cache holds up the loads behind it.
      if (!is_streamed) prefetch(out + column + kOwnRowsAhead * width, Strip::kWidth * sizeof(T));
      // Not const: GCC would then keep the reducer on the stack, and not in registers.
      Reducer<Strip> reduced(in, strip, row, begin, end, column);
      const auto store_all = [&](auto* to, const auto& value) __attribute__((always_inline)) {
        TORCHCSR_UNROLL
        for (int v = 0; v < Strip::kCount; ++v) store(to + column + strip.offset(v), value(v));
      };
      const auto as_reduced = [&](int v)
                                  __attribute__((always_inline)) { return reduced.values[v]; };
      if (is_piece) [[unlikely]] {
        store_all(&partials.values[task.slot * width], as_reduced);
      } else {
        if (reduction != Reduction::Sum) {
          TORCHCSR_UNROLL
          for (V& value : reduced.values) value = finish(reduction, value, end - begin);
        }
        if (kLanesOf<V> >= kLanes<T> && is_streamed) {
          TORCHCSR_UNROLL
          for (int v = 0; v < Strip::kCount; ++v)
            stream(out + column + strip.offset(v), reduced.values[v]);
        } else {
          store_all(out, as_reduced);
        }
      }
      if constexpr (requires { reduced.winners; }) {
        store_all(task.is_piece() ? &partials.winners[task.slot * width]
                                  : args.winners + (out - static_cast<T*>(args.out)),
                  [&](int v) __attribute__((always_inline)) {
                    return convert<Vec<EntryIndex, kLanesOf<V>>>(reduced.winners[v]);
                  });
      }
    });
    out += width;
  });
  if (is_streamed) finish_streaming();
}

// Folds each long row's pieces into its first, in order, and writes the row's result.
template <class T>
void merge_pieces(const SpmmArgs& args, const Partials<T>& partials) {
  const Spans spans(args.csr);
  const int64_t width = args.width;
  spans.for_each_long_row([&](RowIndex row, int64_t first, int64_t end) {
    const EntryCount length = args.csr.offsets[row + 1] - args.csr.offsets[row];
    for (int64_t item = 0; item < args.batch.items; ++item) {
      const int64_t slot = (item * spans.pieces() + first) * width;
      Accumulator<T>* values = &partials.values[slot];
      EntryIndex* winners = args.winners ? &partials.winners[slot] : nullptr;
      for (int64_t piece = width; piece < (end - first) * width; piece += width) {
        for (int64_t k = 0; k < width; ++k) {
          if (!winners) {
            values[k] += values[piece + k];
          } else if (beats(values[piece + k], values[k])) {
            values[k] = values[piece + k];
            winners[k] = winners[piece + k];
          }
        }
      }
      const int64_t place = (item * args.csr.rows + row) * width;
      for (int64_t k = 0; k < width; ++k) {
        store(static_cast<T*>(args.out) + place + k, finish(args.reduction, values[k], length));
      }
      if (winners) std::copy_n(winners, width, args.winners + place);
    }
  });
}

template <class T, template <class> class Reducer, int MaxVectors>
SpanKernel<T> kernel_for_width(int64_t width) {
  SpanKernel<T> kernel = nullptr;
  dispatch_strip<T, MaxVectors>(
      width, [&]<class Strip>(Strip) { kernel = reduce_span<T, Reducer, Strip>; });
  return kernel;
}

template <class T>
SpanKernel<T> sum_for_width(int64_t width) {
  SpanKernel<T> kernel = nullptr;
  const auto choose = [&]<class Strip>(Strip) { kernel = reduce_span<T, Sum, Strip>; };
  if constexpr (std::is_same_v<T, float>) {
    width < kLanes<T> ? dispatch_strip<T, 1>(width, choose)
                      : dispatch_row_or_strip<Vec<T>, kOnePassVectors, kSumVectors>(width, choose);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    width < kLanesOf<EvenOdd>
        ? dispatch_strip<T, 2>(width, choose)
        : dispatch_row_or_strip<EvenOdd, kOnePassVectors / 2, kSumVectors / 2>(width, choose);
  } else {
    dispatch_strip<T, kSumVectors>(width, choose);
  }
  return kernel;
}

// The kernel for one span of one batch item.
template <class T>
SpanKernel<T> choose_kernel(const SpmmArgs& args) {
  if (args.winners) return kernel_for_width<T, Largest, kExtremumVectors>(args.width);
  if (args.selection.data) return kernel_for_width<T, SelectedSum, kSelectedSumVectors>(args.width);
  if (args.dots) {
    const bool is_wide = args.width % (2 * kDotVectors * kLanes<T>) == 0;
    return is_wide ? sum_and_dot<T, 2 * kDotVectors> : sum_and_dot<T, kDotVectors>;
  }
  if (args.width == 1) return multiply_vector<T>;
  return sum_for_width<T>(args.width);
}

// The kernel for one span of kBundleItems batch items, or null if they must go one at a time.
template <class T>
SpanKernel<T> choose_bundle_kernel(const SpmmArgs& args) {
  SpanKernel<T> kernel = nullptr;
  if (!args.winners && !args.selection.data && !args.dots && can_bundle<T>(args)) {
    dispatch_strip<T, kBundleVectors>(args.width,
                                      [&]<class Strip>(Strip) { kernel = sum_bundle<T, Strip>; });
  }
  return kernel;
}

void spmm_by_gathering(const Context& context, const SpmmArgs& args) {
  dispatch_float(args.dtype, [&]<class T>(T) {
    const SpanKernel<T> kernel = choose_kernel<T>(args), bundle = choose_bundle_kernel<T>(args);
    const int64_t bundled = bundle ? args.batch.items / kBundleItems * kBundleItems : 0;
    const int64_t size = args.batch.items * Spans(args.csr).pieces() * args.width;
    const Partials<T> partials{Scratch<Accumulator<T>>(size),
                               Scratch<EntryIndex>(args.winners ? size : 0)};
    const double cycles = gathered_product_cycles(double(args.width) / kLanes<T>);
    for_each_span(context, args.csr, args.batch.items, cycles, [&](const Task& task) {
      if (task.item >= bundled || task.is_piece()) {
        kernel(args, task, partials);
      } else if (task.item % kBundleItems == 0) {  // A bundle's first task does the others' too.
        bundle(args, task, partials);
      }
    });
    merge_pieces(args, partials);
  });
}

}  // namespace

bool takes_dots(const Csr& csr, Dtype dtype, int64_t width) {
  return dispatch_float(dtype, [&]<class T>(T) {
    return !Tiles::exist(csr) && width > 0 && width % (kDotVectors * kLanes<T>) == 0;
  });
}

void spmm(const Context& context, const SpmmArgs& args) {
  if (args.winners || args.selection.data || !Tiles::exist(args.csr)) {
    return spmm_by_gathering(context, args);
  }
  spmm_on_tiles(context, args);
  SpmmArgs rest = args;
  rest.csr = Tiles::rest_of(args.csr);
  spmm_by_gathering(context, rest);
}

TORCHCSR_TARGET_END
