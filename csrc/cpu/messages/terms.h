// The terms of a block of entries, built up in the first-level cache by one short pass for each
// operand. The passes are chosen at run time, so one variant serves every formula of a dtype.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/messages/curve.h"
#include "cpu/support/memory.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

// Adjacent batch items, such as heads, whose channels lie side by side in a line of the block.
struct Items {
  int64_t first, count;
};

// Calls body(V{}, k) for vectors, and then scalars, that cover [0, count).
template <class Scalar, class Body>
TORCHCSR_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t k = 0;
  for (; k + kMessageVectors * kLanes<Scalar> <= count; k += kMessageVectors * kLanes<Scalar>) {
    TORCHCSR_UNROLL
    for (int v = 0; v < kMessageVectors; ++v) body(Vec<Scalar>{}, k + v * kLanes<Scalar>);
  }
  for (; k + kLanes<Scalar> <= count; k += kLanes<Scalar>) body(Vec<Scalar>{}, k);
  for (; k < count; ++k) body(Scalar{}, k);
}

// Where some items of an operand lie. A row is one run of numbers if those are adjacent in memory,
// as in [nodes, heads, channels], and otherwise a run for each item.
template <class T>
struct Runs {
  T* data;
  int64_t row_stride, run_stride, count, length;

  Runs(const MessagesArgs& args, const Operand& operand, Items items)
      : data(const_cast<T*>(operand.item<T>(args.batch, items.first))),
        row_stride(operand.stride),
        run_stride(operand.batch_strides[0]),
        count(run_stride == args.width ? 1 : items.count),
        length(args.width * items.count / count) {}

  // Calls body(the run in this row, where it starts in a line of the block).
  template <class Body>
  TORCHCSR_INLINE void for_each(int64_t row, const Body& body) const {
    for (int64_t run = 0; run < count; ++run)
      body(data + row * row_stride + run * run_stride, run * length);
  }
};

template <class T>
class Terms {
 public:
  using Scalar = Accumulator<T>;

  // The elements that `memory` needs for each of its two arrays.
  static int64_t array_size(int64_t capacity, int64_t line) { return capacity * line + kPadding; }

  Terms(const MessagesArgs& args, Items items, EntryCount capacity, Scalar* memory)
      : args_(args),
        items_(items),
        line_(items.count * args.width),
        terms_(memory),
        gates_(memory + array_size(capacity, line_)) {}

  int64_t line_size() const { return line_; }
  Scalar* line(int n) const { return terms_ + n * line_; }
  EntryIndex entry(int n) const { return entries_[n]; }
  EntryIndex edge_row(int n) const { return edges_[n]; }

  // Computes a line for each of the entries [begin, end) of the walked pattern, from `row` on.
  void compute(RowIndex row, EntryIndex begin, EntryIndex end) {
    list(row, begin, end);
    const Curve::Kind kind = args_.curve.kind;
    is_gated_ = false;
    if (kind != Curve::kOne || args_.peak.data) add_inputs();
    if (args_.peak.data) gate_by_peak();
    if (args_.selection.data) gate_by_selection();
    if (kind == Curve::kStep) gate_by_sign();
    is_set_ = kind != Curve::kOne && kind != Curve::kStep;
    if (is_set_) apply_curve(args_.curve, terms_, size());
    combine(terms_, args_.column_factor, columns_, Multiply{});
    combine(terms_, args_.row_factor, rows_, Multiply{});
    combine(terms_, args_.edge_factor, edges_, Multiply{});
    if (!is_set_) std::fill_n(terms_, size(), 1);
    scale(terms_, args_.weight);
    if (!is_gated_) return;
    for (int64_t i = 0, count = size(); i < count; ++i) terms_[i] = gates_[i] != 0 ? terms_[i] : 0;
  }

 private:
  struct Multiply {
    template <class V>
    static TORCHCSR_INLINE V apply(V a, V b) {
      return a * b;
    }
  };

  int64_t size() const { return count_ * line_; }

  // Also lists as many entries again, where there are any, to prefetch what they will gather.
  TORCHCSR_INLINE void list(RowIndex row, EntryIndex begin, EntryIndex end) {
    const Csr& csr = args_.csr;
    const bool is_transposed = args_.into == Into::Columns;
    int32_t *own = is_transposed ? columns_ : rows_, *gathered = is_transposed ? rows_ : columns_;
    count_ = end - begin;
    for (int n = 0; n < 2 * count_; ++n) {
      const EntryIndex e = begin + std::min(n, csr.nnz - 1 - begin);
      while (n < count_ && csr.offsets[row + 1] <= e) ++row;
      own[n] = row;
      gathered[n] = csr.indices[e];
      entries_[n] = csr.position(e);
      edges_[n] = args_.edge_row(entries_[n]);
    }
  }

  // Combines each line with the row of an operand that `listed` names. The first operand is copied.
  template <class Op>
  void combine(Scalar* lines, const Operand& operand, const int32_t* listed, Op) {
    if (!operand.data) return;
    const Runs<const T> runs(args_, operand, items_);
    const int64_t length = runs.length;
    const int64_t line = line_;
    const bool is_gathered = listed != (args_.into == Into::Columns ? columns_ : rows_);
    const auto pass = [&](const auto& update) {
      for (int n = 0, count = count_; n < count; ++n) {
        // A row's own operand is read in order, and needs fetching only once for all its entries.
        const bool fetches = is_gathered || n == 0 || listed[n] != listed[n - 1];
        const int64_t rows_ahead =
            is_gathered ? int64_t{listed[n + count]} - listed[n] : kOwnRowsAhead;
        runs.for_each(listed[n], [&](const T* run, int64_t at) {
          Scalar* own = lines + n * line + at;
          if (fetches) prefetch_far(run + rows_ahead * runs.row_stride, length * sizeof(T));
          for_each_vector<Scalar>(length, [&]<class V>(V, int64_t k) {
            store(own + k, update(own + k, load<V>(run + k)));
          });
        });
      }
    };
    if (std::exchange(is_set_, true)) {
      pass([]<class V>(const Scalar* own, V x) { return Op::apply(load<V>(own), x); });
    } else {
      pass([]<class V>(const Scalar*, V x) { return x; });
    }
  }

  void scale(Scalar* lines, const Operand& weight) const {
    if (!weight.data) return;
    const T* weights = weight.item<T>(args_.batch, items_.first);
    const int64_t width = args_.width;
    for (int n = 0; n < count_; ++n) {
      for (int64_t item = 0; item < items_.count; ++item, lines += width) {
        const auto factor =
            load<Scalar>(weights + entries_[n] * weight.stride + item * weight.batch_strides[0]);
        for_each_vector<Scalar>(
            width, [&]<class V>(V, int64_t k) { store(lines + k, load<V>(lines + k) * factor); });
      }
    }
  }

  void add_inputs() {
    is_set_ = false;
    combine(terms_, args_.target, rows_, Add{});
    combine(terms_, args_.source, columns_, Add{});
    combine(terms_, args_.edge, edges_, Add{});
    if (!is_set_) std::fill_n(terms_, size(), 0);
  }

  // A gate is 0 where its term is dropped. Multiplying by it instead would let NaN through.
  void open_gates() {
    if (!std::exchange(is_gated_, true)) std::fill_n(gates_, size(), 1);
  }

  // Computes the forward pass's terms again, by the same steps and so to the same bits.
  void gate_by_peak() {
    is_gated_ = true;
    is_set_ = true;
    if (args_.peak_curve.kind == Curve::kOne) {
      std::fill_n(gates_, size(), 1);
    } else {
      std::copy_n(terms_, size(), gates_);
      apply_curve(args_.peak_curve, gates_, size());
    }
    combine(gates_, args_.peak_factor, columns_, Multiply{});
    scale(gates_, args_.peak_weight);
    update_gates<T>(args_.peak, [](Scalar term, T stored, EntryIndex) {
      const Scalar rounded = widen(narrow<T>(term)), peak = widen(stored);
      return (rounded == peak) | ((rounded != rounded) & (peak != peak));
    });
  }

  void gate_by_selection() {
    open_gates();
    update_gates<EntryIndex>(args_.selection, [](Scalar gate, EntryIndex winner, EntryIndex entry) {
      return (gate != 0) & (winner == entry);
    });
  }

  void gate_by_sign() {
    open_gates();
    for (int64_t i = 0, count = size(); i < count; ++i) gates_[i] = terms_[i] <= 0 ? 0 : gates_[i];
  }

  // Sets each gate to is_open(itself, the operand at its row and channel, its entry).
  template <class Stored, class IsOpen>
  void update_gates(const Operand& operand, const IsOpen& is_open) {
    const Runs<const Stored> runs(args_, operand, items_);
    for (int n = 0; n < count_; ++n) {
      runs.for_each(rows_[n], [&, entry = entries_[n]](const Stored* run, int64_t at) {
        Scalar* gates = gates_ + n * line_ + at;
        for (int64_t k = 0, length = runs.length; k < length; ++k)
          gates[k] = is_open(gates[k], run[k], entry);
      });
    }
  }

  const MessagesArgs& args_;
  const Items items_;
  const int64_t line_;
  Scalar *const terms_, *const gates_;
  int count_ = 0;          // The block's entries.
  bool is_set_ = false;    // Whether the lines hold anything yet that `combine` must keep.
  bool is_gated_ = false;  // Whether `gates_` is in use.
  // Of each entry, in the original pattern: its row, its column, itself, and its row of `edge`.
  int32_t rows_[2 * kMaxMessageEntries], columns_[2 * kMaxMessageEntries];
  int32_t entries_[2 * kMaxMessageEntries], edges_[2 * kMaxMessageEntries];
};

TORCHCSR_TARGET_END
