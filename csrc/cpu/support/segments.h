// Row-wise work on a span's entries, in buffers on the stack. A segment is one row's part of such a
// buffer.
//
// Most rows of a graph are short, and a loop over one would mispredict its exit. So each row gets a
// fixed number of vectors first, and only a longer one enters a loop. Reads and writes thus run
// past a row's end: the buffers are padded, and the next row overwrites the excess.
#pragma once

#include <algorithm>

#include "cpu/support/load_store.h"
#include "cpu/support/spans.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

// How far a loop over a span may run past its last entry.
inline constexpr int kPadding = std::max({kShortRow, kEntriesAhead, kExpVectors * kLanes<float>});

// One element for each entry of a span, counted from its first.
template <class T>
struct SpanBuffer {
  alignas(kCacheLine) T data[kMaxSpanEntries + kPadding];

  // Zeroes the padding after `size` elements. Garbage there could be subnormal, and so slow.
  TORCHCSR_INLINE void pad(EntryCount size) { std::fill_n(data + size, kPadding, T{}); }

  // Widens the span's part of `values`, which has an element for each entry of the pattern.
  template <class From>
  TORCHCSR_INLINE void load(const From* values, int64_t stride, const Span& span) {
    widen_n(values + span.entry_begin * stride, stride, span.entries(), data);
    pad(span.entries());
  }

  // The span's part of `values`, to read. It is left in place if it is contiguous, needs no
  // widening and has kPadding elements after it. Otherwise it is loaded into this buffer.
  template <class From>
  TORCHCSR_INLINE const T* view(const From* values, int64_t stride, const Span& span,
                                EntryCount nnz) {
    if constexpr (std::is_same_v<From, T>) {
      if (stride == 1 && nnz - span.entry_end >= kPadding) return values + span.entry_begin;
    }
    load(values, stride, span);
    return data;
  }

  // Rounds the buffer into the span's part of `values`.
  template <class To>
  TORCHCSR_INLINE void store(To* values, const Span& span) const {
    convert_n(data, span.entries(), values + span.entry_begin);
  }
};

// Calls body(row, begin, end) with the entries that the span holds of each of its rows, counted
// from the span's first.
template <class Body>
TORCHCSR_INLINE void for_each_row(const Csr& csr, const Span span, const Body& body) {
  const EntryIndex* offsets = csr.offsets;
  int32_t begin = 0;
  for (RowIndex row = span.row_begin; row < span.row_end; ++row) {
    const int32_t end = std::min(offsets[row + 1], span.entry_end) - span.entry_begin;
    body(row, begin, end);
    begin = end;
  }
}

// Stores the vector value(i) at out + i, to cover [begin, end) and up to kShortRow elements more.
template <class V, class Value>
TORCHCSR_INLINE void fill_segment(Element<V>* out, int32_t begin, int32_t end, const Value& value) {
  int64_t i = begin;
  do {
    TORCHCSR_UNROLL
    for (int v = 0; v < kShortRow; v += kLanesOf<V>) store(out + i + v, value(i + v));
    i += kShortRow;
  } while (i < end);
}

// Reduces in[begin, end) to one vector, whose lanes are still to be reduced.
template <class Op, class T>
TORCHCSR_INLINE Vec<T> fold_segment(const T* in, int32_t begin, int32_t end) {
  using V = Vec<T>;
  constexpr int kVectors = kShortRow / kLanes<T>;
  const V identity = splat<V>(Op::template kIdentity<T>);
  in += begin;
  V totals[kVectors];
  const auto start_with = [&](const T* from, int32_t count) __attribute__((always_inline)) {
    TORCHCSR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const V values = load<V>(from + v * kLanes<T>);
      totals[v] = first_lanes<V>(count - v * kLanes<T>) ? values : identity;
    }
  };
  if (const int32_t length = end - begin; length <= kShortRow) [[likely]] {
    start_with(in, length);
  } else {
    // Takes the ragged end first, so that the loop needs no mask.
    const int64_t whole = uint32_t(length - 1) / kShortRow * kShortRow;
    start_with(in + whole, length - whole);
    for (int64_t i = 0; i < whole; i += kShortRow) {
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[v] = Op::apply(totals[v], load<V>(in + i + v * kLanes<T>));
      }
    }
  }
  TORCHCSR_UNROLL
  for (int v = 1; v < kVectors; ++v) totals[0] = Op::apply(totals[0], totals[v]);
  return totals[0];
}

// Reduces in[begin, end) into every lane of a vector.
template <class Op, class T>
TORCHCSR_INLINE Vec<T> reduce_segment(const T* in, int32_t begin, int32_t end) {
  return reduce_lanes<Op>(fold_segment<Op>(in, begin, end));
}

// Sets out[e] = value(row of e) for each entry of the span.
template <class T, class Value>
TORCHCSR_INLINE void spread_rows(const Csr& csr, const Span& span, SpanBuffer<T>& out,
                                 const Value& value) {
  for_each_row(csr, span, [&](RowIndex row, int32_t begin, int32_t end) {
    const Vec<T> same = splat<Vec<T>>(value(row));
    fill_segment<Vec<T>>(out.data, begin, end, [&](int64_t) { return same; });
  });
}

TORCHCSR_TARGET_END
