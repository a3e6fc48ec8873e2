// What the kernels that gather share: the dense rows that a span's entries refer to, the strips
// that wide rows are taken in, and a dot product for each entry. Entries are counted from the first
// of their span.
#pragma once

#include <algorithm>

#include "cpu/support/cache_size.h"
#include "cpu/support/memory.h"
#include "cpu/support/segments.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

// The columns of a span's entries, with kEntriesAhead more after them. Near the pattern's end that
// takes a padded copy in `spare`, which saves every prefetch a bounds check.
inline const ColumnIndex* padded_columns(const Csr& csr, const Span& span,
                                         SpanBuffer<ColumnIndex>& spare) {
  const ColumnIndex* columns = csr.indices + span.entry_begin;
  if (csr.nnz - span.entry_end >= kEntriesAhead) return columns;
  std::copy_n(columns, span.entries(), spare.data);
  spare.pad(span.entries());
  return spare.data;
}

// Where gathered rows are likely to be found.
enum class Reach : uint8_t { OwnCache, SharedCache, Memory };

// Judges by how far apart a sample of the columns is. That is little in a mesh, a band or a batch
// of graphs, however large it is.
[[gnu::noinline]] inline Reach reach_of(const ColumnIndex* columns, EntryCount count,
                                        int64_t row_bytes) {
  ColumnIndex least = columns[0], greatest = columns[0];
  for (int i = 1; i < kSampledEntries; ++i) {
    // Two neighbours, since in rows of one length every sample could be a row's least column.
    const int64_t at = int64_t{count} * i / kSampledEntries;
    for (const ColumnIndex column : {columns[at], columns[at - (at > 0)]}) {
      least = std::min(least, column);
      greatest = std::max(greatest, column);
    }
  }
  const double bytes = double(greatest - least) * row_bytes;
  if (outgrows_cache(bytes, kNearCacheShare)) return Reach::Memory;
  return bytes > kCachedBytes ? Reach::SharedCache : Reach::OwnCache;
}

// The rows of a dense operand that some entries refer to.
template <class T>
class GatheredRows {
 public:
  // `columns` has one for each of `count` entries, and then kEntriesAhead more. `width` counts all
  // that the kernel gathers for a column, from this operand and from others.
  GatheredRows(const ColumnIndex* columns, EntryCount count, const T* data, int64_t stride,
               int64_t width)
      : data_(reinterpret_cast<const char*>(data)),
        stride_(stride * sizeof(T)),
        columns_(columns),
        reach_(reach_of(columns, count, width * sizeof(T))) {}

  // `spare` must outlive this object.
  GatheredRows(const Csr& csr, const Span& span, const T* data, int64_t stride, int64_t width,
               SpanBuffer<ColumnIndex>& spare)
      : GatheredRows(padded_columns(csr, span, spare), span.entries(), data, stride, width) {}

  Reach reach() const { return reach_; }

  TORCHCSR_INLINE const T* row(int64_t entry, int64_t offset = 0) const {
    return reinterpret_cast<const T*>(data_ + offset * sizeof(T) + columns_[entry] * stride_);
  }

  // Starts to bring `bytes` of a much later entry's row, from `offset` on, to the second-level
  // cache.
  TORCHCSR_INLINE void prefetch_from_memory(int64_t entry, int64_t offset, int64_t bytes) const {
    if (reach_ == Reach::Memory) prefetch_far(row(entry + kEntriesAhead, offset), bytes);
  }

  // The same for a nearer entry and the first level. Prefetches take the slots of loads, so this
  // asks for only every other line.
  TORCHCSR_INLINE void prefetch_from_cache(int64_t entry, int64_t offset, int64_t bytes) const {
    prefetch(row(entry + kNearEntriesAhead, offset), bytes, 2 * kCacheLine);
  }

  // The entry's row from `offset` on, with both prefetches. A single line does not repay a second.
  TORCHCSR_INLINE const T* fetch(int64_t entry, int64_t offset, int64_t bytes) const {
    prefetch_from_memory(entry, offset, bytes);
    if (reach_ != Reach::Memory || bytes > kCacheLine) prefetch_from_cache(entry, offset, bytes);
    return row(entry, offset);
  }

 private:
  static_assert(kNearEntriesAhead <= kEntriesAhead, "a prefetch would read past the padding");

  const char* data_;
  int64_t stride_;  // In bytes.
  const ColumnIndex* columns_;
  Reach reach_;
};

// A strip: the adjacent columns of a dense row that a kernel holds in Count registers. The last
// vector is moved back to end with the strip, and the last strip to end with the row, so that a
// ragged width needs no mask: the columns that overlap are computed twice. With IsRow, one strip is
// known to cover the row.
template <class V, int Count, bool IsRow = false>
class Strip {
 public:
  using Vector = V;
  static constexpr int kCount = Count;
  static constexpr int kWidth = Count * kLanesOf<V>;

  explicit Strip(int64_t width)
      : row_width_(width), last_(std::min<int64_t>(width, kWidth) - kLanesOf<V>) {}

  // The first column of the v-th vector, counted from the strip's first.
  TORCHCSR_INLINE int64_t offset(int v) const { return v + 1 < Count ? v * kLanesOf<V> : last_; }

  // Calls body(column) with the first column of each strip of a row.
  template <class Body>
  TORCHCSR_INLINE void for_each(const Body& body) const {
    if constexpr (IsRow) return body(0);
    const int64_t last_column = row_width_ - last_ - kLanesOf<V>;
    for (int64_t column = 0;; column = std::min(column + kWidth, last_column)) {
      body(column);
      if (column == last_column) return;
    }
  }

 private:
  int64_t row_width_;
  int64_t last_;  // The offset of the last vector.
};

// Calls body(strip), with the narrowest Strip that covers a positive width in the fewest passes.
template <class T, int MaxVectors, class Body>
void dispatch_strip(int64_t width, const Body& body) {
  dispatch_lanes<T>(width, [&]<class V>(V) {
    // A narrower vector is chosen only where a vector twice as wide does not fit.
    constexpr bool kIsNarrow = kLanesOf<V> != kLanes<T>;
    constexpr int kLimit = kIsNarrow ? std::min(kLanesOf<V>, 2) : MaxVectors;
    const int64_t vectors = ceil_div<int64_t>(width, kLanesOf<V>);
    dispatch_count<kLimit>(ceil_div(vectors, ceil_div<int64_t>(vectors, kLimit)),
                           [&](auto count) { body(Strip<V, count, kIsNarrow>(width)); });
  });
}

// The same in vectors of V, one of which must fit the width, for a kernel that repays more
// variants: a row of up to MaxRowVectors is one strip, and has no loop over strips.
template <class V, int MaxRowVectors, int MaxVectors, class Body>
void dispatch_row_or_strip(int64_t width, const Body& body) {
  const int64_t vectors = ceil_div<int64_t>(width, kLanesOf<V>);
  if (vectors <= MaxRowVectors) {
    return dispatch_count<MaxRowVectors>(vectors,
                                         [&](auto count) { body(Strip<V, count, true>(width)); });
  }
  constexpr int kTooFew = MaxVectors / 2;  // Two such strips would fit in one.
  const int64_t each = ceil_div(vectors, ceil_div<int64_t>(vectors, MaxVectors));
  dispatch_count<MaxVectors - kTooFew>(each - kTooFew,
                                       [&](auto more) { body(Strip<V, kTooFew + more>(width)); });
}

// Zeroes the vectors. An initialiser would become a memset, and keep them out of registers.
template <class V, int Count>
TORCHCSR_INLINE void clear(V (&vectors)[Count]) {
  TORCHCSR_UNROLL
  for (V& vector : vectors) vector = V{};
}

// The filter of dot_entries for a plain dot product.
struct KeepAllTerms {
  template <class V>
  TORCHCSR_INLINE V operator()(V term, int64_t, int64_t) const {
    return term;
  }
};

// Sets dots[e] to the dot product of a[rows[e]] and entry e's row of b, for the first `count`
// entries, and writes garbage after them. V is from dispatch_lanes. filter(terms, e, k) may zero
// some of the terms from column k on.
//
// Entries go by in fixed groups that ignore where rows end, so that short and uneven rows cost no
// mispredicted branches.
template <class V, class T, class Filter = KeepAllTerms>
TORCHCSR_INLINE void dot_entries(Element<V>* dots, int64_t count, const T* a, int64_t a_stride,
                                 const RowIndex* rows, const GatheredRows<T>& b, int64_t width,
                                 const Filter& filter = {}) {
  constexpr int kStep = kLanesOf<V>;
  const int64_t prefetch_bytes = std::min<int64_t>(width * sizeof(T), kMaxPrefetchBytes);
  for (int64_t first = 0; first < count; first += kDotsAtOnce) {
    const auto entry = [&](int i) { return std::min(first + i, count - 1); };
    const T *a_rows[kDotsAtOnce], *b_rows[kDotsAtOnce];
    TORCHCSR_UNROLL
    for (int i = 0; i < kDotsAtOnce; ++i) {
      a_rows[i] = a + rows[entry(i)] * a_stride;
      b_rows[i] = b.row(entry(i));
    }
    if (b.reach() == Reach::Memory) {
      for (int i = 0; i < kDotsAtOnce; ++i) b.prefetch_from_memory(entry(i), 0, prefetch_bytes);
    } else if (b.reach() == Reach::SharedCache) {
      for (int i = 0; i < kDotsAtOnce; ++i) b.prefetch_from_cache(entry(i), 0, prefetch_bytes);
    }
    const auto terms = [&](int i, int64_t k) __attribute__((always_inline)) {
      return filter(load<V>(a_rows[i] + k) * load<V>(b_rows[i] + k), entry(i), k);
    };

    V sums[kDotsAtOnce];
    clear(sums);
    int64_t k = 0;
    if (rows[first] == rows[entry(kDotsAtOnce - 1)]) {
      // The group is all in one row. In this copy of the loop below, the compiler can see that one
      // load of `a` serves the whole group.
      TORCHCSR_UNROLL
      for (const T*& row : a_rows) row = a_rows[0];
      for (; k + 2 * kStep <= width; k += 2 * kStep) {
        TORCHCSR_UNROLL
        for (int i = 0; i < kDotsAtOnce; ++i) sums[i] += terms(i, k) + terms(i, k + kStep);
      }
    }
    for (; k + kStep <= width; k += kStep) {
      TORCHCSR_UNROLL
      for (int i = 0; i < kDotsAtOnce; ++i) sums[i] += terms(i, k);
    }
    if (k < width) {
      // One more vector, moved back to end with the row, less the lanes already counted.
      const auto counted = first_lanes<V>(k + kStep - width);
      TORCHCSR_UNROLL
      for (int i = 0; i < kDotsAtOnce; ++i) sums[i] += counted ? V{} : terms(i, width - kStep);
    }
    constexpr int kSumsPerStore = std::min(kDotsAtOnce, kStep);
    TORCHCSR_UNROLL
    for (int i = 0; i < kDotsAtOnce; i += kSumsPerStore)
      store(dots + first + i, sum_each<kSumsPerStore>(sums + i));
  }
}

TORCHCSR_TARGET_END
