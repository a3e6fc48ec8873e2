// spmm on tiles. A task sums one strip of a panel's rows, through all of the panel's tiles.
#include "cpu/spmm/tiles.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/tiles/packing.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN
namespace {

// Copies the groups' values to `weights` in the order of their steps, with zeros for padding.
// `values` starts at `first_entry`. Reads and writes up to kGroupRuns steps too far.
template <class Scalar>
void interleave(std::span<const Group> groups, const Scalar* values, EntryIndex first_entry,
                Scalar* weights) {
  using V = Vec<Scalar, kGroupRuns>;
  for (const Group group : groups) {
    const int steps = group.steps(), shortest = group.runs[kGroupRuns - 1].length;
    for (int i = 0; i < steps; i += kGroupRuns) {
      V square[kGroupRuns];
      TORCHCSR_UNROLL
      for (int r = 0; r < kGroupRuns; ++r) {
        square[r] = load<V>(values + (group.runs[r].first_entry - first_entry) + i);
      }
      if (i + kGroupRuns > shortest) {
        TORCHCSR_UNROLL
        for (int r = 0; r < kGroupRuns; ++r) {
          square[r] = first_lanes<V>(group.runs[r].length - i) ? square[r] : V{};
        }
      }
      transpose_square(square);
      TORCHCSR_UNROLL
      for (int k = 0; k < kGroupRuns; ++k) store(weights + (i + k) * kGroupRuns, square[k]);
    }
    weights += steps * kGroupRuns;
  }
}

static_assert(std::endian::native == std::endian::little, "a Step is read as one integer");

// Multiplies a tile by a packed strip of its columns' dense rows, and adds that to the panel's
// sums.
template <class Scalar, int Width>
void multiply_tile(const Tiles& tiles, const Tile& tile, const Scalar* weights,
                   const PackedBlock<Scalar, Width>& block, Scalar* sums) {
  using V = Vec<Scalar>;
  constexpr int kVectors = Width / kLanes<Scalar>;
  const Step* step = tiles.steps + tile.steps.begin;
  for (const Group& group : tiles.groups_of(tile)) {
    Scalar* rows[kGroupRuns];
    V sum[kGroupRuns][kVectors];
    TORCHCSR_UNROLL
    for (int r = 0; r < kGroupRuns; ++r) {
      rows[r] = sums + size_t{group.runs[r].row} * Width;
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[r][v] = load<V>(rows[r] + v * kLanes<Scalar>);
    }
    const Step* const last = step + group.steps();
    // Where the runs share a column, as in bands and blocks, one load serves them all.
    for (const Step* end = step + group.shared_steps; step != end; ++step, weights += kGroupRuns) {
      V x[kVectors];
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        x[v] = load<V>(block.row(step->columns[0]) + v * kLanes<Scalar>);
      }
      TORCHCSR_UNROLL
      for (int r = 0; r < kGroupRuns; ++r) {
        TORCHCSR_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[r][v] += weights[r] * x[v];
      }
    }
    for (; step != last; ++step, weights += kGroupRuns) {
      V weight[kGroupRuns];
      splat_four(weights, weight);
      const auto columns = load_bits<uint64_t>(step);  // One load, as loads are the limit here.
      TORCHCSR_UNROLL
      for (int r = 0; r < kGroupRuns; ++r) {
        const Scalar* x = block.row(uint16_t(columns >> 16 * r));
        TORCHCSR_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[r][v] += weight[r] * load<V>(x + v * kLanes<Scalar>);
      }
    }
    // Backwards, because an empty run has the first run's row, and must not overwrite its sums.
    TORCHCSR_UNROLL
    for (int r = kGroupRuns - 1; r >= 0; --r) {
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) store(rows[r] + v * kLanes<Scalar>, sum[r][v]);
    }
  }
}

// One thread's scratch memory. It keeps a panel's weights from one strip to the next, so that they
// are interleaved only once.
template <class T>
class Worker {
 public:
  using Scalar = Accumulator<T>;
  static constexpr int kWidth = kStripWidth<T>;

  Worker(const SpmmArgs& args, const Tiles& tiles)
      : args_(args),
        tiles_(tiles),
        values_(tiles.census.max_panel_entries + kMaxBlockColumns + kGroupRuns),
        weights_((tiles.census.max_panel_steps + kGroupRuns) * kGroupRuns),
        sums_(tiles.census.max_panel_rows * kWidth) {}

  // Does one task: the strip of the panel's output that starts at `column`.
  void multiply(const Panel& panel, int64_t item, int64_t column) {
    load_weights(panel, args_.values.item<T>(args_.batch, item));
    args_.width - column <= kWidth / 2 ? multiply_strip<kWidth / 2>(panel, item, column)
                                       : multiply_strip<kWidth>(panel, item, column);
  }

 private:
  template <int Width>
  void multiply_strip(const Panel& panel, int64_t item, int64_t column) {
    std::fill_n(sums_.data(), panel.rows.size() * Width, Scalar{});
    const Strided<const T> x{args_.x.item<T>(args_.batch, item), args_.x.stride, args_.width,
                             args_.column_major};
    PackedBlock<Scalar, Width> block;
    for (int32_t t = panel.tiles.begin; t < panel.tiles.end; ++t) {
      const Tile& tile = tiles_.tiles[t];
      block.load(x, tile.columns, column);
      multiply_tile(tiles_, tile, weights_of(panel, tile), block, sums_.data());
    }
    if (args_.reduction == Reduction::Mean) divide_by_lengths(panel.rows, Width);
    const Strided<T> out{static_cast<T*>(args_.out) + item * args_.csr.rows * args_.width,
                         args_.column_major ? args_.csr.rows : args_.width, args_.width,
                         args_.column_major};
    unpack<Width>(sums_.data(), panel.rows.size(), out.strip(panel.rows.begin, column, Width));
  }

  Scalar* weights_of(const Panel& panel, const Tile& tile) const {
    return &weights_[int64_t{tile.steps.begin - panel.steps.begin} * kGroupRuns];
  }

  void load_weights(const Panel& panel, const T* values) {
    if (loaded_panel_ == &panel && loaded_values_ == values) return;
    loaded_panel_ = &panel;
    loaded_values_ = values;
    const Csr& csr = args_.csr;
    const Range entries{csr.offsets[panel.rows.begin], csr.offsets[panel.rows.end]};
    widen_values(csr, values, args_.values.stride, entries.begin, entries.size(), values_.data());
    for (int32_t t = panel.tiles.begin; t < panel.tiles.end; ++t) {
      const Tile& tile = tiles_.tiles[t];
      interleave(tiles_.groups_of(tile), values_.data(), entries.begin, weights_of(panel, tile));
    }
  }

  void divide_by_lengths(Range rows, int width) {
    const EntryIndex* offsets = args_.csr.offsets + rows.begin;
    for (int32_t r = 0; r < rows.size(); ++r) {
      const Scalar length = std::max(offsets[r + 1] - offsets[r], 1);
      for (int k = 0; k < width; ++k) sums_[r * width + k] /= length;
    }
  }

  const SpmmArgs& args_;
  const Tiles& tiles_;
  Scratch<Scalar> values_;   // The panel's values, in the order of its entries.
  Scratch<Scalar> weights_;  // The same values, in the order of its steps.
  Scratch<Scalar> sums_;     // [the panel's rows, the strip's width]
  // What `weights_` was last made from.
  const Panel* loaded_panel_ = nullptr;
  const T* loaded_values_ = nullptr;
};

}  // namespace

void spmm_on_tiles(const Context& context, const SpmmArgs& args) {
  dispatch_float(args.dtype, [&]<class T>(T) {
    const Tiles tiles(args.csr);
    const int64_t items = args.batch.items;
    const int64_t strips = ceil_div<int64_t>(args.width, kStripWidth<T>);
    const int64_t tasks = tiles.census.panels * items * strips;
    const int count = std::min<int64_t>(
        tasks, workers_for(context, kSpmmStepCycles * tiles.census.steps * items * strips));
    std::vector<Worker<T>> workers;
    for (int w = 0; w < count; ++w) workers.emplace_back(args, tiles);
    parallel_ranges(context, count, tasks, [&](int64_t begin, int64_t end, int w) {
      for (int64_t task = begin; task < end; ++task) {
        workers[w].multiply(tiles.panels[task / strips / items], task / strips % items,
                            task % strips * kStripWidth<T>);
      }
    });
  });
}

TORCHCSR_TARGET_END
