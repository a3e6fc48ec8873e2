// sddmm on tiles. A task takes a share of one tile's groups through every strip of the operands.
#include "cpu/sddmm/tiles.h"

#include <algorithm>
#include <numeric>

#include "cpu/tiles/packing.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN
namespace {

// The entries of a run whose lanes sum_four adds up together. In scratch memory, each run's dot
// products are padded to a multiple of this.
constexpr int kAtOnce = 4;
static_assert(kAtOnce <= kSpareSteps + 1, "a run's last entries would read too far");

// A share of a tile: consecutive groups, and the first of their steps.
struct Share {
  const Group* begin;
  const Group* end;
  const Step* steps;
};

// The part-th of `parts` shares that have about the same number of steps.
Share share_of(const Tiles& tiles, const Tile& tile, int64_t part, int64_t parts) {
  const Group* group = tiles.groups + tile.groups.begin;
  int64_t step = 0;
  const auto advance_to = [&](int64_t next) {
    const int64_t limit = share_begin(tile.steps.size(), next, parts);
    while (step < limit) step += group++->steps();
    return group;
  };
  const Group* begin = advance_to(part);
  const Step* steps = tiles.steps + tile.steps.begin + step;
  return {begin, advance_to(part + 1), steps};
}

// Adds one strip's terms to the share's dot products, which lie run after run. The first strip
// overwrites them instead. `a` holds that strip of the panel's rows, packed.
template <bool First, class Scalar, int Width>
void add_dots(const Share share, const Scalar* a, const PackedBlock<Scalar, Width>& block,
              Scalar* dots) {
  using V = Vec<Scalar>;
  constexpr int kVectors = Width / kLanes<Scalar>;
  const Step* steps = share.steps;
  for (const Group* group = share.begin; group < share.end; steps += group++->steps()) {
    for (int r = 0; r < kGroupRuns; ++r) {
      const Run run = group->runs[r];
      V row[kVectors];
      TORCHCSR_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = load<V>(a + run.row * Width + v * kLanes<Scalar>);
      for (const Step *step = steps, *end = steps + run.length; step < end; step += kAtOnce) {
        V terms[kAtOnce];
        TORCHCSR_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const Scalar* b = block.row(step[i].columns[r]);
          terms[i] = row[0] * load<V>(b);
          TORCHCSR_UNROLL
          for (int v = 1; v < kVectors; ++v) terms[i] += row[v] * load<V>(b + v * kLanes<Scalar>);
        }
        store(dots, First ? sum_four(terms) : sum_four(terms) + load<Vec<Scalar, kAtOnce>>(dots));
        dots += kAtOnce;
      }
    }
  }
}

// Rounds each run's dot products into its entries of the output.
template <class T>
void store_runs(const Share share, const Accumulator<T>* dots, T* out) {
  for (const Group* group = share.begin; group < share.end; ++group) {
    for (const Run run : group->runs) {
      convert_n(dots, run.length, out + run.first_entry);
      dots += ceil_div<int>(run.length, kAtOnce) * kAtOnce;
    }
  }
}

// Does one task. `packed_a` and `dots` are the worker's scratch memory.
template <class T, int Width>
void dot_share(const SddmmArgs& args, const Panel& panel, const Tile& tile, const Share& share,
               int64_t item, Accumulator<T>* packed_a, Accumulator<T>* dots) {
  const Strided<const T> a{args.a.item<T>(args.batch, item), args.a.stride, args.width,
                           args.column_major};
  const Strided<const T> b{args.b.item<T>(args.batch, item), args.b.stride, args.width,
                           args.column_major};
  const Range rows{panel.rows.begin + tile.rows.begin, panel.rows.begin + tile.rows.end};
  PackedBlock<Accumulator<T>, Width> block;
  int64_t column = 0;
  do {
    pack<Width>(a.strip(rows.begin, column, Width), rows.size(),
                packed_a + tile.rows.begin * Width);
    block.load(b, tile.columns, column);
    if (column == 0) {
      add_dots<true>(share, packed_a, block, dots);
    } else {
      add_dots<false>(share, packed_a, block, dots);
    }
  } while ((column += Width) < args.width);
  store_runs(share, dots, static_cast<T*>(args.out) + item * args.csr.nnz);
}

}  // namespace

void sddmm_on_tiles(const Context& context, const SddmmArgs& args) {
  const Tiles tiles(args.csr);
  const int64_t items = args.batch.items, whole_tiles = tiles.census.tiles * items;
  const int workers =
      workers_for(context, kSddmmStepCycles * tiles.census.steps * items * args.width);
  // Few tiles are cut into the fewest shares that the workers divide evenly.
  const int64_t parts =
      whole_tiles >= kLeastTilesPerWorker * workers ? 1 : workers / std::gcd(whole_tiles, workers);
  dispatch_float(args.dtype, [&]<class T>(T) {
    using Scalar = Accumulator<T>;
    constexpr int kWidth =
        std::min<int>(kPackedDotVectors * kLanes<T>, kMaxPackedBytes / sizeof(Scalar));
    const auto kernel = args.width <= kWidth / 2 ? dot_share<T, kWidth / 2> : dot_share<T, kWidth>;
    const int64_t a_size = tiles.census.max_panel_rows * kWidth;
    const int64_t dots_size = tiles.census.max_tile_entries + tiles.census.max_panel_rows * kAtOnce;
    const int64_t size = a_size + ceil_div<int64_t>(dots_size, kWidth) * kWidth;
    const Scratch<Scalar> scratch(workers * size);
    parallel_ranges(context, workers, whole_tiles * parts, [&](int64_t begin, int64_t end, int w) {
      for (int64_t task = begin; task < end; ++task) {
        const Tile& tile = tiles.tiles[task / parts / items];
        kernel(args, tiles.panels[tile.panel], tile, share_of(tiles, tile, task % parts, parts),
               task / parts % items, &scratch[w * size], &scratch[w * size + a_size]);
      }
    });
  });
}

TORCHCSR_TARGET_END
