// messages. A block is some whole rows, or a part of a long one. Its terms are computed, and then
// reduced while they are still in cache. No schedule is needed, so a new graph costs nothing extra.
#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/messages/terms.h"
#include "cpu/support/row_chunks.h"

TORCHCSR_TARGET_BEGIN
namespace {

// What one worker needs, for blocks of `capacity` lines.
template <class Scalar>
struct Workspace {
  Scratch<Scalar> terms, best;
  Scratch<double> totals;  // Of a row that takes several blocks, which a float would sum badly.
  Scratch<EntryIndex> winners;

  Workspace(int64_t array_size, int64_t line)
      : terms(2 * array_size), best(line), totals(line), winners(line) {
    std::fill_n(terms.data(), 2 * array_size,
                0);  // Garbage in the padding could be subnormal, and so slow.
  }
};

// Adds the lines after the first to the first, from column k on, in strips of Count Vs while those
// fit. A strip's sums stay in registers. Gives the first column that is left.
template <class V, int Count>
TORCHCSR_INLINE int64_t add_strips(Element<V>* lines, int count, int64_t line, int64_t k) {
  for (; k + Count * kLanesOf<V> <= line; k += Count * kLanesOf<V>) {
    V sums[Count];
    TORCHCSR_UNROLL
    for (int v = 0; v < Count; ++v) sums[v] = load<V>(lines + k + v * kLanesOf<V>);
    for (int n = 1; n < count; ++n) {
      TORCHCSR_UNROLL
      for (int v = 0; v < Count; ++v) sums[v] += load<V>(lines + n * line + k + v * kLanesOf<V>);
    }
    TORCHCSR_UNROLL
    for (int v = 0; v < Count; ++v) store(lines + k + v * kLanesOf<V>, sums[v]);
  }
  return k;
}

template <class Scalar>
TORCHCSR_INLINE void add_lines(Scalar* lines, int count, int64_t line) {
  if (count < 2) return;
  int64_t k = add_strips<Vec<Scalar>, 2 * kMessageVectors>(lines, count, line, 0);
  k = add_strips<Vec<Scalar>, kMessageVectors>(lines, count, line, k);
  k = add_strips<Vec<Scalar>, 1>(lines, count, line, k);
  add_strips<Scalar, 1>(lines, count, line, k);
}

template <class T>
class Walk {
 public:
  using Scalar = Accumulator<T>;

  Walk(const MessagesArgs& args, Items items, EntryCount capacity, const Workspace<Scalar>& space)
      : args_(args),
        offsets_(args.csr.offsets),
        items_(items),
        capacity_(capacity),
        space_(space),
        terms_(args, items, capacity, space.terms.data()),
        line_(terms_.line_size()),
        out_(args, args.out, items) {}

  void run(RowIndex row, RowIndex end_row) {
    while (row < end_row) {
      const EntryIndex begin = offsets_[row];
      RowIndex next = row;
      while (next < end_row && offsets_[next + 1] - begin <= capacity_) ++next;
      if (next == row) {
        for (EntryIndex at = begin, end = offsets_[++next]; at < end;) {
          const EntryCount count = std::min(capacity_, end - at);
          take_block(row, next, at, at + count);
          at += count;
        }
      } else {
        take_block(row, next, begin, offsets_[next]);
      }
      row = next;
    }
  }

 private:
  void take_block(RowIndex row, RowIndex end_row, EntryIndex begin, EntryIndex end) {
    terms_.compute(row, begin, end);
    if (args_.into == Into::Channels) return sum_channels(end - begin);
    if (args_.into == Into::Entries) {
      for (int n = 0; n < end - begin; ++n) write(terms_.edge_row(n), terms_.line(n));
      return;
    }
    for (; row < end_row; ++row) {
      const Segment segment{std::max(offsets_[row], begin) - begin,
                            std::min(offsets_[row + 1], end) - begin, offsets_[row] >= begin,
                            offsets_[row + 1] <= end};
      args_.into == Into::Max || args_.into == Into::Min ? compare_row(row, segment)
                                                         : sum_row(row, segment);
    }
  }

  // A row's lines in the block, and whether they are its first and its last.
  struct Segment {
    int begin, end;
    bool is_first, is_last;
  };

  TORCHCSR_INLINE void write(int64_t row, const Scalar* line) const {
    out_.for_each(row, [&](T* run, int64_t at) { convert_n(line + at, out_.length, run); });
  }

  TORCHCSR_INLINE void sum_row(RowIndex row, const Segment segment) const {
    const int64_t line = line_;
    Scalar* sums = segment.begin < segment.end ? terms_.line(segment.begin) : space_.best.data();
    if (segment.begin == segment.end) std::fill_n(sums, line, 0);
    add_lines(sums, segment.end - segment.begin, line);
    if (!(segment.is_first && segment.is_last)) {
      double* totals = space_.totals.data();
      if (segment.is_first) std::fill_n(totals, line, 0);
      for (int64_t k = 0; k < line; ++k) totals[k] += sums[k];
      if (!segment.is_last) return;
      for (int64_t k = 0; k < line; ++k) sums[k] = totals[k];
    }
    if (args_.into == Into::Mean) {
      const Scalar length = std::max(offsets_[row + 1] - offsets_[row], 1);
      for (int64_t k = 0; k < line; ++k) sums[k] /= length;
    }
    write(row, sums);
  }

  void compare_row(RowIndex row, const Segment segment) const {
    const int64_t line = line_;
    Scalar* best = space_.best.data();
    EntryIndex* winners = space_.winners.data();
    if (segment.is_first) {
      const bool is_empty = segment.begin == segment.end;
      is_empty ? std::fill_n(best, line, 0) : std::copy_n(terms_.line(segment.begin), line, best);
      std::fill_n(winners, line, is_empty ? kNoEntry : terms_.entry(segment.begin));
    }
    const Scalar sign = args_.into == Into::Max ? 1 : -1;
    for (int n = segment.begin + segment.is_first; n < segment.end; ++n) {
      const Scalar* terms = terms_.line(n);
      const EntryIndex entry = terms_.entry(n);
      for (int64_t k = 0; k < line; ++k) {
        const bool wins = !(sign * terms[k] <= sign * best[k]) & (best[k] == best[k]);
        best[k] = wins ? terms[k] : best[k];
        winners[k] = wins ? entry : winners[k];
      }
    }
    if (!segment.is_last) return;
    write(row, best);
    const Runs<EntryIndex> runs(args_, args_.winners, items_);
    runs.for_each(
        row, [&](EntryIndex* run, int64_t at) { std::copy_n(winners + at, runs.length, run); });
  }

  void sum_channels(int count) const {
    const Scalar* terms = terms_.line(0);
    const int64_t width = args_.width, whole = width - width % kLanes<T>;
    for (int n = 0; n < count; ++n) {
      for (int64_t item = 0; item < items_.count; ++item, terms += width) {
        Vec<Scalar> sums{};
        for (int64_t k = 0; k < whole; k += kLanes<T>) sums += load<Vec<Scalar>>(terms + k);
        Scalar sum = fold_to<1>(sums);
        for (int64_t k = whole; k < width; ++k) sum += terms[k];
        store(out_.data + terms_.entry(n) * out_.row_stride + item * out_.run_stride, sum);
      }
    }
  }

  const MessagesArgs& args_;
  const EntryIndex* const offsets_;
  const Items items_;
  const EntryCount capacity_;
  const Workspace<Scalar>& space_;
  Terms<T> terms_;
  const int64_t line_;
  const Runs<T> out_;
};

}  // namespace

void messages(const Context& context, const MessagesArgs& args) {
  dispatch_float(args.dtype, [&]<class T>(T) {
    using Scalar = Accumulator<T>;
    // Items go by together only along the innermost batch dimension, where they have one stride.
    const int64_t adjacent = args.batch.rank > 0 ? args.batch.sizes[0] : 1;
    const int64_t together = std::clamp<int64_t>(kMessageLine / args.width, 1, adjacent);
    const int64_t line = together * args.width;
    const EntryCount capacity =
        std::clamp<int64_t>(kMessageBlockBytes / (line * sizeof(Scalar)), 1, kMaxMessageEntries);

    const double vectors = double(args.width) / kLanes<T>;
    const RowChunks chunks(context, args.csr, args.batch.items * message_cycles(vectors));
    std::vector<Workspace<Scalar>> spaces;
    for (int worker = 0; worker < chunks.workers(); ++worker) {
      spaces.emplace_back(Terms<T>::array_size(capacity, line), line);
    }
    chunks.for_each([&](const Chunk chunk) {
      for (Items items{0, 0}; items.first < args.batch.items; items.first += items.count) {
        items.count = std::min(together, adjacent - items.first % adjacent);
        Walk<T>(args, items, capacity, spaces[chunk.worker]).run(chunk.begin, chunk.end);
      }
    });
  });
}

TORCHCSR_TARGET_END
