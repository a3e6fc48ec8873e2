// The second backward pass over lists, which gives the gradients of k and v. A round's listings are
// sorted by the block that they name, so each key has one writer, which sums in a fixed order.
//
// A panel here is a few adjacent keys. Where blocks are long it lies within one, and is a tile
// whose columns are the rows that list that block.
#pragma once

#include "cpu/attention/indexed/round.h"
#include "cpu/support/counting_sort.h"

TORCHCSR_TARGET_BEGIN

// A round's listings, by item and block. Its queries are numbered through its items.
class SortedListings {
 public:
  SortedListings(const KeyLists& lists, int64_t most_items, RowCount most_queries)
      : lists_(lists),
        bins_(most_items * most_queries * lists.count),
        starts_(most_items * bins_of_item() + 1),
        listings_(most_items * most_queries * lists.count),
        queries_(most_items * most_queries * lists.count) {}

  [[gnu::noinline]] void sort(const Context& context, const Batch& batch, int64_t first_item,
                              int64_t items, RowIndex first_query, RowCount queries) const {
    const int32_t count = lists_.count, all_queries = items * queries;
    parallel_for(context, all_queries, count, [&](int32_t query, int32_t end) {
      for (; query < end; ++query) {
        const int32_t item = query / queries, first_bin = bin(item, 0);
        const KeyList list(lists_, batch, first_item + item, first_query + query % queries);
        int32_t* const bins = bins_.data() + query * count;
        for (int32_t listing = 0; listing < count; ++listing)
          bins[listing] = first_bin + list[listing];
      }
    });
    const CountingSort args{all_queries * count, static_cast<int32_t>(items * bins_of_item()),
                            bins_.data(),        starts_.data(),
                            listings_.data(),    queries_.data()};
    counting_sort(context, args,
                  [&](EntryIndex first, EntryIndex end, SpanBuffer<int32_t>& buffer) {
                    for (int32_t query = first / count, begin = first, stop; begin < end;
                         ++query, begin = stop) {
                      stop = std::min(end, (query + 1) * count);
                      std::fill(buffer.data + (begin - first), buffer.data + (stop - first), query);
                    }
                    return buffer.data;
                  });
  }

  // Calls body(query, the place of the block's first key) for each listing of a block.
  template <class Body>
  TORCHCSR_INLINE void for_each(int32_t item, int32_t block, const Body& body) const {
    const int32_t count = lists_.count, block_size = lists_.block_size;
    const int32_t *const listings = listings_.data(), *const queries = queries_.data();
    for (int32_t i = starts_[bin(item, block)], end = starts_[bin(item, block) + 1]; i < end; ++i) {
      body(queries[i], (listings[i] - queries[i] * count) * block_size);
    }
  }

 private:
  // An item's first bin is for kNoBlock.
  int64_t bins_of_item() const { return lists_.blocks + int64_t{1}; }
  int32_t bin(int32_t item, int32_t block) const { return item * bins_of_item() + 1 + block; }

  const KeyLists& lists_;
  Scratch<int32_t> bins_;       // Of each listing, before the sort.
  Scratch<EntryIndex> starts_;  // Where each bin starts in the next two.
  Scratch<EntryIndex> listings_;
  Scratch<int32_t> queries_;
};

// How an item's keys are cut into panels.
class KeyPanels {
 public:
  explicit KeyPanels(const KeyLists& lists)
      : are_tiles(lists.block_size >= kLeastTiledBlock),
        keys_(lists.keys),
        run_(std::max(are_tiles ? std::min(lists.block_size, keys_) : keys_, 1)),
        panels_of_run_(ceil_div(run_, kRows)) {}

  int64_t size() const {
    return int64_t{keys_ / run_} * panels_of_run_ + ceil_div(keys_ % run_, kRows);
  }

  // A panel's first key, and its number of keys.
  std::pair<ColumnIndex, ColumnCount> operator[](int64_t panel) const {
    const int32_t within = panel % panels_of_run_ * kRows;
    const ColumnIndex first = panel / panels_of_run_ * run_ + within;
    return {first, std::min({kRows, run_ - within, keys_ - first})};
  }

  const bool are_tiles;

 private:
  const ColumnCount keys_;
  const ColumnCount run_;  // The keys from one cut that no panel may cross to the next.
  const int32_t panels_of_run_;
};

// One thread's part of the pass.
template <class T>
class IndexedKeyGradients {
 public:
  using Scalar = Accumulator<T>;

  // `carried` holds the sums of an item's keys from one round to the next, if it takes several.
  [[gnu::noinline]] IndexedKeyGradients(const IndexedAttentionBackwardArgs& args,
                                        const ListedRound<T>& round, const SortedListings& listings,
                                        Scalar* carried)
      : args_(args.attention),
        in_(args_.in),
        lists_(args.lists),
        round_(round),
        listings_(listings),
        carried_(carried),
        gather_(0),
        tile_(0, std::max(in_.key_width, in_.value_width)),
        totals_(kRows * (in_.key_width + in_.value_width)),
        sums_(kRows * std::max(in_.key_width, in_.value_width)) {}

  // `item` counts from the round's first.
  [[gnu::noinline]] void run(int32_t item, ColumnIndex first_key, ColumnCount keys, bool as_tile) {
    item_ = item, first_key_ = first_key, keys_ = keys;
    mask_ = Head<T>(in_, (round_.first_item + item) * in_.group).key_mask(true);
    if (!as_tile || !add_tiles()) add_gathered();

    const int64_t key_size = keys * in_.key_width, value_size = keys * in_.value_width;
    if (round_.first_query + round_.queries < in_.csr.rows) {
      return void(std::copy_n(totals_.data(), key_size + value_size, carried()));
    }
    const int64_t row = (round_.first_item + item) * lists_.keys + first_key;
    convert_n(totals_.data(), key_size, static_cast<T*>(args_.grad_k) + row * in_.key_width);
    convert_n(totals_.data() + key_size, value_size,
              static_cast<T*>(args_.grad_v) + row * in_.value_width);
  }

 private:
  static constexpr int32_t kSlots = kKeyPanelSlots;

  Scalar* carried() const { return carried_ + first_key_ * (in_.key_width + in_.value_width); }

  void start_totals() const {
    const int64_t size = keys_ * (in_.key_width + in_.value_width);
    if (round_.first_query > 0) return void(std::copy_n(carried(), size, totals_.data()));
    std::fill_n(totals_.data(), size, 0);
  }

  // The first of the round's queries, in this item or a later one, that could see the key.
  int64_t first_to_see(ColumnIndex key) const {
    return key + 1 - lists_.reach - round_.first_query + item_ * round_.queries;
  }

  // Adds a block, whose weights are in `of_q_` and `of_grad_out_`, to the totals.
  [[gnu::noinline]] void add(Block<T>& block) const {
    const auto add_sums = [&](const Scalar* weights, const T* x, int64_t width, Scalar scale,
                              Scalar* totals) {
      block.weighted_sums(weights, {x, width, width}, scale, sums_.data());
      add_to(totals + block.first_row() * width, sums_.data(), block.rows() * width);
    };
    add_sums(of_q_, round_.q, in_.key_width, in_.scale, totals_.data());
    add_sums(of_grad_out_, round_.grad_out, in_.value_width, 1,
             totals_.data() + keys_ * in_.key_width);
  }

  // Adds the slots of some rows. Their weights are fetched in a loop of their own, since each is a
  // cache miss, and many should be under way at once.
  [[gnu::noinline]] void add_slots(int32_t first_row, RowCount rows, const int32_t* offsets) {
    const PlaceWeights<Scalar>* const weights = round_.weights;
    const int32_t size = offsets[rows];
    for (int32_t slot = 0; slot < size; ++slot) {
      const PlaceWeights<Scalar> found = weights[places_[slot]];
      of_grad_out_[slot] = found.of_grad_out;
      of_q_[slot] = found.of_q;
    }
    std::fill_n(columns_ + size, kEntriesAhead, 0);
    gather_.assign(first_row, rows, offsets, columns_, nullptr);
    add(gather_);
  }

  [[gnu::noinline]] void add_gathered() {
    start_totals();
    const int32_t group = in_.group, block_size = lists_.block_size, pitch = place_pitch(lists_);
    int32_t offsets[kRows + 1] = {}, first_row = 0, size = 0;
    const auto add_through = [&](int32_t row) __attribute__((always_inline)) {
      offsets[row + 1] = size;
      add_slots(first_row, row + 1 - first_row, offsets + first_row);
      offsets[first_row = row] = size = 0;
    };
    for (int32_t row = 0; row < keys_; offsets[++row] = size) {
      const ColumnIndex key = first_key_ + row;
      if (!mask_.keeps_row(key)) continue;
      const int32_t within_block = key % block_size;
      const int64_t first_query = first_to_see(key);
      listings_.for_each(item_, key / block_size, [&](int32_t query, int32_t place) {
        if (query < first_query) return;
        for (int32_t column = query * group, end = column + group; column < end; ++column) {
          if (size == kSlots) [[unlikely]] {
            add_through(row);
          }
          columns_[size] = column;
          places_[size++] = column * pitch + place + within_block;
        }
      });
    }
    if (size > 0) add_through(keys_ - 1);
  }

  // Returns whether the sums were finite. If not, a gap's weight of 0 may have met an inf or a NaN.
  [[gnu::noinline]] bool add_tiles() {
    start_totals();
    const int32_t group = in_.group, block_size = lists_.block_size;
    const int64_t pitch = place_pitch(lists_), first_query = first_to_see(first_key_);
    const PlaceWeights<Scalar>* const weights = round_.weights + first_key_ % block_size;
    int32_t kept = 0, size = 0;
    for (int32_t row = 0; row < keys_; ++row) kept |= mask_.keeps_row(first_key_ + row) << row;
    bool is_finite = true;
    const auto add_tile = [&] {
      tile_.assign(keys_, {tile_columns_, tile_columns_ + std::exchange(size, 0)}, nullptr);
      tile_.fill_gaps(of_grad_out_, 0);
      tile_.fill_gaps(of_q_, 0);
      add(tile_);
      is_finite &= tile_.is_finite();
    };
    listings_.for_each(item_, first_key_ / block_size, [&](int32_t query, int32_t place) {
      const int32_t rows =
          kept & ((1 << std::clamp<int64_t>(query + 1 - first_query, 0, kRows)) - 1);
      for (int32_t column = query * group, end = column + group; rows && column < end; ++column) {
        if (size == kSlots / kRows) add_tile();
        const PlaceWeights<Scalar>* const found = weights + column * pitch + place;
        for (int row = 0; row < kRows; ++row) {
          of_grad_out_[size * kRows + row] = found[row].of_grad_out;
          of_q_[size * kRows + row] = found[row].of_q;
        }
        tile_columns_[size++] = {column, rows};
      }
    });
    if (size > 0) add_tile();
    return is_finite;
  }

  const AttentionBackwardArgs& args_;
  const AttentionInputs& in_;
  const KeyLists& lists_;
  const ListedRound<T>& round_;
  const SortedListings& listings_;
  Scalar* const carried_;

  int32_t item_;
  ColumnIndex first_key_;
  ColumnCount keys_;
  KeyMask mask_;

  GatherBlock<T> gather_;
  TileBlock<T> tile_;
  Scratch<Scalar> totals_;  // The panel's rows of grad_k, and then those of grad_v.
  Scratch<Scalar> sums_;    // What one block adds to either.
  alignas(kCacheLine) Scalar of_grad_out_[kSlots], of_q_[kSlots];
  ColumnIndex columns_[kSlots + kEntriesAhead];
  EntryIndex places_[kSlots];  // Where each slot's weights are in the round.
  TileColumn tile_columns_[kSlots / kRows];
};

TORCHCSR_TARGET_END
