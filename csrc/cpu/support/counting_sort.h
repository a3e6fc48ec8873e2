// The stable counting sort behind transpose, sort_edges and the listings of indexed attention. A
// key's cursor first counts its entries, and then says where the next of them goes.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/support/memory.h"
#include "cpu/support/parallel.h"
#include "cpu/support/segments.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

struct CountingSort {
  EntryCount count;
  int32_t key_count;
  const int32_t* keys;      // [count], each in [0, key_count).
  EntryIndex* offsets;      // [key_count + 1]: where each key's entries begin, once sorted.
  EntryIndex* permutation;  // [count]: the entry that goes to each place.
  int32_t* indices;         // [count]: what each entry carries there.
};

// For each of `count` keys, advances its cursor, and calls take(i, where that cursor stood).
template <class Take>
TORCHCSR_INLINE void advance(const int32_t* keys, int64_t count, EntryIndex* cursors,
                             const Take& take) {
  int64_t first = 0;
  for (; first + kCursorsAtOnce <= count; first += kCursorsAtOnce) {
    int32_t held[kCursorsAtOnce];  // Each entry's key, and then its place.
    TORCHCSR_UNROLL
    for (int i = 0; i < kCursorsAtOnce; ++i) held[i] = keys[first + i];
    TORCHCSR_UNROLL
    for (int i = 0; i < kCursorsAtOnce; ++i) held[i] = cursors[held[i]]++;
    TORCHCSR_UNROLL
    for (int i = 0; i < kCursorsAtOnce; ++i) take(first + i, held[i]);
  }
  for (; first < count; ++first) take(first, cursors[keys[first]]++);
}

// The two outputs while they are being filled. Scattered stores are the cost of the sort, so an
// entry and its index go to one cache line, as a pair. That takes no scratch memory: of each
// kGroup places, the first half's pairs borrow those places in one output, and the rest in the
// other.
class PairedOutputs {
 public:
  struct Pair {
    EntryIndex entry;
    int32_t index;
  };
  static constexpr int kGroup = kCacheLine / sizeof(int32_t);

  explicit PairedOutputs(const CountingSort& args)
      : outputs_{args.permutation, args.indices}, count_(args.count) {}

  int64_t whole_groups() const { return count_ / kGroup; }

  // Finds where the pair of each place goes. The addresses are integers so that this vectorises.
  TORCHCSR_INLINE void locate(const EntryIndex* places, int count, uintptr_t* addresses) {
    const auto low = reinterpret_cast<uintptr_t>(outputs_[0]);
    const auto high = reinterpret_cast<uintptr_t>(outputs_[1]) - kCacheLine;
    const auto last = reinterpret_cast<uintptr_t>(last_group_);
    const int64_t whole = whole_groups() * kGroup;
    for (int i = 0; i < count; ++i) {
      const int64_t place = places[i], member = place & (kGroup - 1);
      const uintptr_t group =
          (member < kGroup / 2 ? low : high) + (place - member) * sizeof(int32_t);
      addresses[i] = (place < whole ? group : last) + member * sizeof(Pair);
    }
  }

  void separate_groups(int64_t begin, int64_t end) const {
    using V = Vec<int32_t, kLanes<float>>;
    constexpr int kVectors = kGroup / kLanesOf<V>;
    int32_t *const entries = outputs_[0], *const indices = outputs_[1];
    for (int64_t first = begin * kGroup; first < end * kGroup; first += kGroup) {
      V pairs[2 * kVectors];
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        pairs[v] = load<V>(entries + first + v * kLanesOf<V>);
        pairs[kVectors + v] = load<V>(indices + first + v * kLanesOf<V>);
      }
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V a = pairs[2 * v], b = pairs[2 * v + 1];
        store(entries + first + v * kLanesOf<V>, shuffle<EveryOther<0>>(a, b));
        store(indices + first + v * kLanesOf<V>, shuffle<EveryOther<1>>(a, b));
      }
    }
  }

  void separate_last_group() const {
    for (int64_t place = whole_groups() * kGroup; place < count_; ++place) {
      outputs_[0][place] = last_group_[place % kGroup].entry;
      outputs_[1][place] = last_group_[place % kGroup].index;
    }
  }

 private:
  // A Pick that takes every other lane, from First on.
  template <int First>
  struct EveryOther {
    static constexpr int from(int i, int) { return First + 2 * i; }
  };

  int32_t* outputs_[2];
  EntryCount count_;
  Pair last_group_[kGroup];  // If it is not whole, the outputs have no room for it.
};

// Writes the pairs of up to kSortedEntries entries, from `first` on.
inline void place_entries(const CountingSort& args, EntryIndex first, EntryCount count,
                          const int32_t* indices, EntryIndex* cursors, PairedOutputs& outputs) {
  EntryIndex places[kSortedEntries];
  advance(args.keys + first, count, cursors, [&](int64_t i, EntryIndex to) { places[i] = to; });
  uintptr_t addresses[kSortedEntries + kPlacesAhead];
  outputs.locate(places, count, addresses);
  std::fill_n(addresses + count, kPlacesAhead, 0);
  const bool is_scattered = args.key_count > kCachedKeys;
#pragma GCC unroll 4
  for (int32_t i = 0; i < count; ++i) {
    if (is_scattered) prefetch_far(reinterpret_cast<void*>(addresses[i + kPlacesAhead]), 1);
    store_bits(reinterpret_cast<void*>(addresses[i]), PairedOutputs::Pair{first + i, indices[i]});
  }
}

// Replaces each share's count of each key by the place of the first such entry. Keys go by in
// blocks, so that all but the running total vectorises.
template <class CursorsOf>
void turn_counts_to_cursors(int64_t keys, int shares, const CursorsOf& cursors_of) {
  EntryIndex total = 0;
  for (int64_t first = 0; first < keys; first += kSortedEntries) {
    const int count = std::min<int64_t>(keys - first, kSortedEntries);
    EntryIndex starts[kSortedEntries];
    std::copy_n(cursors_of(0) + first, count, starts);
    for (int share = 1; share < shares; ++share) {
      const EntryCount* counts = cursors_of(share) + first;
      for (int i = 0; i < count; ++i) starts[i] += counts[i];
    }
    for (int i = 0; i < count; ++i) total += std::exchange(starts[i], total);
    for (int share = 0; share < shares; ++share) {
      EntryIndex* cursors = cursors_of(share) + first;
      for (int i = 0; i < count; ++i) starts[i] += std::exchange(cursors[i], starts[i]);
    }
  }
}

// carried(begin, end, buffer) points to what those entries carry, and may put it in the SpanBuffer.
template <class Carried>
void counting_sort(const Context& context, const CountingSort& args, const Carried& carried) {
  const int shares = static_cast<int>(
      std::min<int64_t>(workers_for(context, kTransposeCycles * args.count),
                        2 + args.count / (kEntriesPerKeyAndShare * int64_t{args.key_count} + 1)));
  const int64_t pitch = int64_t{args.key_count} + kCacheLine;
  const Scratch<EntryIndex> scratch((shares - 1) * pitch);
  // The last share's cursors finish at the keys' ends, which are the offsets.
  const auto cursors_of = [&](int share) {
    return share + 1 < shares ? scratch.data() + share * pitch : args.offsets + 1;
  };
  const auto first_of = [&](int share) {
    return static_cast<EntryIndex>(share_begin(args.count, share, shares));
  };

  on_workers(context, shares, [&](int share) {
    std::fill_n(cursors_of(share), args.key_count, 0);
    advance(args.keys + first_of(share), first_of(share + 1) - first_of(share), cursors_of(share),
            [](int64_t, EntryIndex) {});
  });
  args.offsets[0] = 0;
  turn_counts_to_cursors(args.key_count, shares, cursors_of);

  PairedOutputs outputs(args);
  on_workers(context, shares, [&](int share) {
    SpanBuffer<int32_t> buffer;
    for (EntryIndex begin = first_of(share), end = first_of(share + 1); begin < end;) {
      const EntryCount count = std::min(end - begin, kSortedEntries);
      place_entries(args, begin, count, carried(begin, begin + count, buffer), cursors_of(share),
                    outputs);
      begin += count;
    }
  });
  parallel_for(context, outputs.whole_groups(), PairedOutputs::kGroup * kStreamingCycles,
               [&](int64_t begin, int64_t end) { outputs.separate_groups(begin, end); });
  outputs.separate_last_group();
}

TORCHCSR_TARGET_END
