// The block that suits any pattern: its slots are the entries of a span, less the masked ones.
#pragma once

#include <numeric>

#include "cpu/attention/block.h"
#include "cpu/support/exp.h"
#include "cpu/support/gathered_rows.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

template <class T>
class GatherBlock final : public Block<T> {
 public:
  using Scalar = Accumulator<T>;

  // Makes room for so many slots. `weighted_sums` needs none.
  explicit GatherBlock(int32_t max_slots);

  // Makes this the block of a span, which has at most kMaxBlockRows rows.
  void assign(const Csr& csr, const Span& span, const KeyMask& mask);
  // Makes this the block of rows that the caller has listed. Its i-th row has the columns and
  // positions from offsets[i] to offsets[i + 1], and kEntriesAhead more columns must follow.
  void assign(RowIndex first_row, RowCount rows, const int32_t* offsets, const ColumnIndex* columns,
              const EntryIndex* positions);

  const EntryIndex* positions() override;
  void save(const Scalar* slots, Scalar* entries) override;
  void restore(const Scalar* entries, Scalar* slots) override;
  void fill_gaps(Scalar*, Scalar) override {}
  void dots(Matrix<T> a, Matrix<T> b, Scalar scale, Scalar* out) override;
  void weighted_sums(const Scalar* weights, Matrix<T> x, Scalar scale, Scalar* out) override;
  void softmax(Scalar* slots, Scalar* log_sums) override;
  void subtract_by_row(const Scalar* values, int64_t stride, Scalar* slots) override;
  void subtract_by_column(const Scalar* values, int64_t stride, Scalar* slots) override;

 private:
  using Block<T>::first_row_, Block<T>::rows_, Block<T>::slots_;

  // Every pass gathers two operands, such as k and v, which share the cache.
  GatheredRows<T> rows_of(Matrix<T> x) const {
    return {columns_, slots_, x.data, x.stride, 2 * x.width};
  }
  void drop_masked(Csr csr, const Span& span, KeyMask mask);
  template <class V>
  void dot_strips(Matrix<T> a, Matrix<T> b, Scalar scale, Scalar* out);
  template <class Strip>
  void sum_strips(Strip strip, const Scalar* weights, Matrix<T> x, Scalar scale, Scalar* out);

  EntryIndex first_entry_;
  int32_t offsets_[kMaxBlockRows + 1];  // Where each row's slots start.
  const ColumnIndex* columns_;  // Each slot's column, and kEntriesAhead more to prefetch by.
  // Each slot's position, or null if those count up from first_entry_.
  const EntryIndex* positions_;
  // What the last two point to, when they cannot point into the pattern's own arrays.
  Scratch<ColumnIndex> own_columns_;
  Scratch<EntryIndex> own_positions_;
  Scratch<Scalar> spare_;  // A vector for each slot, for `dots` and `softmax` to work in.
};

template <class T>
GatherBlock<T>::GatherBlock(int32_t max_slots)
    : own_columns_(max_slots + kPadding + kEntriesAhead),
      own_positions_(max_slots + kPadding),
      spare_(int64_t{max_slots + kPadding} * kLanes<T>) {}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::assign(const Csr& csr, const Span& span,
                                              const KeyMask& mask) {
  first_row_ = span.row_begin;
  rows_ = span.row_end - span.row_begin;
  first_entry_ = span.entry_begin;
  slots_ = span.entries();
  const EntryIndex* offsets = csr.offsets + span.row_begin;
  for (int32_t row = 1, rows = rows_; row < rows; ++row) offsets_[row] = offsets[row] - offsets[0];
  offsets_[0] = 0;
  offsets_[rows_] = slots_;
  columns_ = csr.indices + span.entry_begin;
  positions_ = csr.permutation ? csr.permutation + span.entry_begin : nullptr;

  const EntryCount ahead = std::min(csr.nnz - span.entry_end, kEntriesAhead);
  if (mask.data) {
    drop_masked(csr, span, mask);
  } else if (ahead < kEntriesAhead) {
    std::copy_n(columns_, slots_, own_columns_.data());
  } else {
    return;
  }
  ColumnIndex* const after = own_columns_.data() + slots_;
  std::fill(std::copy_n(csr.indices + span.entry_end, ahead, after), after + kEntriesAhead, 0);
  columns_ = own_columns_.data();
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::assign(RowIndex first_row, RowCount rows,
                                              const int32_t* offsets, const ColumnIndex* columns,
                                              const EntryIndex* positions) {
  first_row_ = first_row;
  rows_ = rows;
  first_entry_ = offsets[0];
  for (int32_t row = 0; row <= rows; ++row) offsets_[row] = offsets[row] - offsets[0];
  slots_ = offsets_[rows];
  columns_ = columns + offsets[0];
  positions_ = positions ? positions + offsets[0] : nullptr;
}

// Gives slots only to the entries that the mask keeps, so that a masked key's k and v are never
// read.
template <class T>
[[gnu::noinline]] void GatherBlock<T>::drop_masked(const Csr csr, const Span& span,
                                                   const KeyMask mask) {
  ColumnIndex* const columns = own_columns_.data();
  EntryIndex* const positions = own_positions_.data();
  int32_t kept = 0;
  for_each_row(csr, span, [&](RowIndex row, int32_t begin, int32_t end) {
    if (!mask.keeps_row(row)) end = begin;
    for (EntryIndex e = span.entry_begin + begin; e < span.entry_begin + end; ++e) {
      columns[kept] = csr.indices[e];
      positions[kept] = csr.position(e);
      kept += mask.keeps_column(csr.indices[e]);
    }
    offsets_[row - span.row_begin + 1] = kept;
  });
  slots_ = kept;
  positions_ = positions;
}

template <class T>
[[gnu::noinline]] const EntryIndex* GatherBlock<T>::positions() {
  if (!positions_) {
    std::iota(own_positions_.data(), own_positions_.data() + slots_, first_entry_);
    positions_ = own_positions_.data();
  }
  return positions_;
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::save(const Scalar* slots, Scalar* entries) {
  const EntryIndex* const positions = positions_;
  const int32_t size = slots_;
  if (!positions) return void(std::copy_n(slots, size, entries + first_entry_));
  for (int32_t slot = 0; slot < size; ++slot) entries[positions[slot]] = slots[slot];
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::restore(const Scalar* entries, Scalar* slots) {
  const EntryIndex* const positions = positions_;
  const int32_t size = slots_;
  std::fill_n(slots + size, kPadding, 0);
  if (!positions) return void(std::copy_n(entries + first_entry_, size, slots));
  for (int32_t slot = 0; slot < size; ++slot) slots[slot] = entries[positions[slot]];
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::dots(Matrix<T> a, Matrix<T> b, Scalar scale, Scalar* out) {
  if (a.width == 0) return void(std::fill_n(out, slots_ + kPadding, 0));
  dispatch_lanes<T>(a.width, [&]<class V>(V) { dot_strips<V>(a, b, scale, out); });
  std::fill_n(out + slots_, kPadding, 0);
}

// Does `dots` in vectors of type V. A strip of a's row stays in registers while the row's entries
// go by. The first strip takes the columns that whole strips leave over, so its first vector may be
// ragged. Products wait as vectors, so that the lanes of many can be summed together.
template <class T>
template <class V>
[[gnu::flatten]] void GatherBlock<T>::dot_strips(const Matrix<T> a, const Matrix<T> b,
                                                 const Scalar scale, Scalar* out) {
  constexpr int kStep = kLanesOf<V>;
  // A narrower vector is chosen only where a vector twice as wide does not fit.
  constexpr int kMaxVectors = kStep == kLanes<T> ? kAttentionStripVectors : std::min(kStep, 2);
  const int64_t ragged = (a.width - 1) % kStep + 1;
  const int64_t first_vectors = (a.width - 1) / kStep % kMaxVectors + 1;
  const auto in_ragged = first_lanes<V>(ragged);
  const GatheredRows<T> b_rows = rows_of(b);
  Scalar* const products = spare_.data();
  const auto multiply = [&]<int Count, bool IsFirst>(int32_t row, int64_t from) {
    const auto offset = [&](int v) { return IsFirst && v ? ragged + (v - 1) * kStep : v * kStep; };
    const T* const a_row = a.row(first_row_ + row) + from;
    prefetch(a_row + kOwnRowsAhead * a.stride, Count * kStep * sizeof(T));
    V own[Count];
    TORCHCSR_UNROLL
    for (int v = 0; v < Count; ++v) own[v] = load<V>(a_row + offset(v));
    for (int64_t slot = offsets_[row], end = offsets_[row + 1]; slot < end; ++slot) {
      const T* const b_row = b_rows.fetch(slot, from, Count * kStep * sizeof(T));
      V sum = own[0] * load<V>(b_row);
      sum = IsFirst ? (in_ragged ? sum : V{}) : sum + load<V>(products + slot * kStep);
      TORCHCSR_UNROLL
      for (int v = 1; v < Count; ++v) sum += own[v] * load<V>(b_row + offset(v));
      store(products + slot * kStep, sum);
    }
  };
  for (int32_t row = 0, rows = rows_; row < rows; ++row) {
    dispatch_count<kMaxVectors>(
        first_vectors, [&](auto count) { multiply.template operator()<count, true>(row, 0); });
    if constexpr (kStep == kLanes<T>) {
      for (int64_t k = ragged + (first_vectors - 1) * kStep; k < a.width;
           k += kMaxVectors * kStep) {
        multiply.template operator()<kMaxVectors, false>(row, k);
      }
    }
  }
  std::fill_n(products + slots_ * kStep, kStep * kStep, 0);
  for (int64_t slot = 0, slots = slots_; slot < slots; slot += kStep) {
    V each[kStep];
    TORCHCSR_UNROLL
    for (int i = 0; i < kStep; ++i) each[i] = load<V>(products + (slot + i) * kStep);
    store(out + slot, sum_each<kStep>(each) * scale);
  }
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::weighted_sums(const Scalar* weights, Matrix<T> x,
                                                     Scalar scale, Scalar* out) {
  if (x.width == 0) return;
  dispatch_strip<T, kAttentionStripVectors>(
      x.width, [&](auto strip) { sum_strips(strip, weights, x, scale, out); });
}

// Does `weighted_sums`. A strip of the output row stays in registers while the row's entries go by.
template <class T>
template <class Strip>
void GatherBlock<T>::sum_strips(const Strip strip, const Scalar* weights, const Matrix<T> x,
                                const Scalar scale, Scalar* out) {
  using V = typename Strip::Vector;
  const GatheredRows<T> x_rows = rows_of(x);
  for (int32_t row = 0, rows = rows_; row < rows; ++row, out += x.width) {
    const int64_t begin = offsets_[row], end = offsets_[row + 1];
    strip.for_each([&](int64_t from) __attribute__((always_inline)) {
      prefetch(out + from + kOwnRowsAhead * x.width, Strip::kWidth * sizeof(Scalar));
      int64_t slot = begin;
      do {
        const bool is_first = slot == begin;
        V sums[Strip::kCount];
        clear(sums);
        for (const int64_t stop = std::min(slot + kTermsPerPartialSum, end); slot < stop; ++slot) {
          const T* const x_row = x_rows.fetch(slot, from, Strip::kWidth * sizeof(T));
          const V weight = splat<V>(weights[slot]);
          TORCHCSR_UNROLL
          for (int v = 0; v < Strip::kCount; ++v)
            sums[v] += weight * load<V>(x_row + strip.offset(v));
        }
        TORCHCSR_UNROLL
        for (V& sum : sums) sum *= scale;
        if (!is_first) [[unlikely]] {
          TORCHCSR_UNROLL
          for (int v = 0; v < Strip::kCount; ++v) sums[v] += load<V>(out + from + strip.offset(v));
        }
        TORCHCSR_UNROLL
        for (int v = 0; v < Strip::kCount; ++v) store(out + from + strip.offset(v), sums[v]);
      } while (slot < end);
    });
  }
}

// The exponentials run straight through the block, so that short rows waste no lanes on them.
template <class T>
[[gnu::noinline]] void GatherBlock<T>::softmax(Scalar* slots, Scalar* log_sums) {
  using V = Vec<Scalar>;
  const RowCount rows = rows_;
  Scalar* const powers = spare_.data();
  Scalar shifts[kMaxBlockRows], sums[kMaxBlockRows];
  for (int32_t row = 0; row < rows; ++row) {
    const int32_t begin = offsets_[row], end = offsets_[row + 1];
    const V shift = finite_shift(reduce_segment<Max>(slots, begin, end));
    shifts[row] = shift[0];
    fill_segment<V>(powers, begin, end, [&](int64_t i) { return load<V>(slots + i) - shift; });
  }
  std::fill_n(powers + slots_, kPadding, 0);
  exp_n(powers, slots_, powers);
  for (int32_t row = 0; row < rows; ++row) {
    const int32_t begin = offsets_[row], end = offsets_[row + 1];
    const V sum = reduce_segment<Add>(powers, begin, end), factor = 1 / nonzero_sum(sum);
    sums[row] = sum[0];
    fill_segment<V>(slots, begin, end, [&](int64_t i) { return load<V>(powers + i) * factor; });
  }
  int32_t row = 0;
  for (; row + kLanes<T> <= rows; row += kLanes<T>) {
    store(log_sums + row, load<V>(shifts + row) + log(load<V>(sums + row)));
  }
  for (; row < rows; ++row) log_sums[row] = shifts[row] + log(splat<V>(sums[row]))[0];
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::subtract_by_row(const Scalar* values, int64_t stride,
                                                       Scalar* slots) {
  for (int32_t row = 0; row < rows_; ++row) {
    const Scalar value = values[(first_row_ + row) * stride];
    for (int32_t slot = offsets_[row], end = offsets_[row + 1]; slot < end; ++slot) {
      slots[slot] -= value;
    }
  }
}

template <class T>
[[gnu::noinline]] void GatherBlock<T>::subtract_by_column(const Scalar* values, int64_t stride,
                                                          Scalar* slots) {
  const ColumnIndex* const columns = columns_;
  for (int32_t slot = 0, size = slots_; slot < size; ++slot) {
    slots[slot] -= values[columns[slot] * stride];
  }
}

TORCHCSR_TARGET_END
