// Every number that decides how the CPU kernels divide their work. None of them affects what is
// computed, beyond how sums of floats round. The constants of a format or of a formula
// stay beside it.
//
// A "vector" is one register of the instruction set being compiled. These numbers are the same for
// every instruction set, and are chosen for the sixteen registers of AVX2.
#pragma once

#include <cstdint>

#include "common/index_types.h"

namespace torchcsr::cpu {

// ---- Caches ----

// About a core's own second-level cache. Scratch memory that is revisited is kept within it.
inline constexpr int64_t kCachedBytes = 512 << 10;

// The size of the last-level cache where the system does not say. support/cache_size.h reads it.
inline constexpr int64_t kAssumedCacheBytes = 16 << 20;

// Rows that are gathered from a range of more than this share of that cache often come from memory,
// since other data and other programs have the rest.
inline constexpr double kNearCacheShare = 0.2;

// An output is streamed once it and the gathered operand exceed this share. A smaller one is better
// left in the cache for the next op.
inline constexpr double kStreamedCacheShare = 1.0 / 3;

// ---- Threads ----

// The work that repays waking one more thread.
inline constexpr double kCyclesPerWorker = 16'000;

// The ranges that a worker's share of a loop is cut into. An idle worker takes over one at a time,
// so more of them balance better, and each costs an atomic addition.
inline constexpr int kRangesPerWorker = 32;

// The estimates below decide only how many threads are woken, so they can be rough. `vectors` and
// `bytes` measure one dense row.

// For each element of a vectorised loop that only copies, compares or adds.
inline constexpr double kStreamingCycles = 0.5;
// For each row whose first entry is_canonical looks up.
inline constexpr double kRowStartCycles = 4;

// For each entry of a pattern.
inline constexpr double kTransposeCycles = 4;
inline constexpr double kPermuteCycles = 2;
inline constexpr double kSddmmAddCycles = 2;
inline constexpr double kSoftmaxCycles = 4;
inline constexpr double kCoalesceCycles = 12;
inline constexpr double kMergeCycles = 8;
inline constexpr double kSelectCycles = 3;
inline constexpr double kSampleCycles = 40;
constexpr double gathered_product_cycles(double vectors) { return 4 + vectors; }
constexpr double message_cycles(double vectors) { return 10 + 4 * vectors; }
constexpr double attention_cycles(double vectors) { return 10 + 2 * vectors; }

// For each place that is looked up, and for each multiplication of a sparse product.
inline constexpr double kLocateCycles = 30;
inline constexpr double kSpgemmTermCycles = 4;

// For each row of a running selection.
constexpr double keep_largest_cycles(double columns, double k) { return columns / 4 + 100 * k; }

// For each step of a tile: spmm's for one strip, and sddmm's for one dense column.
inline constexpr double kSpmmStepCycles = 6;
inline constexpr double kSddmmStepCycles = 0.5;

// For each dense row that is read or written.
constexpr double scatter_add_cycles(double vectors) { return 2 + vectors; }
constexpr double gather_cycles(double bytes) { return 2 + bytes / 16; }
constexpr double mark_row_cycles(double bytes) { return 8 + bytes / 16; }
constexpr double from_two_hot_cycles(double vectors) { return 8 + vectors; }
constexpr double query_totals_cycles(double width) { return 4 + width / 2; }

// ---- Spans ----

// No span has more entries, so that its values fit on the stack. A longer row is cut into pieces.
inline constexpr EntryCount kMaxSpanEntries = 4096;

// A pattern is cut into kLeastSpans spans or more, enough to balance a large machine, unless each
// would then have fewer than kLeastSpanCost entries and rows, too few to hide its own overhead.
inline constexpr int kLeastSpans = 64;
inline constexpr int kLeastSpanCost = 512;

// The entries of a row that are handled without a branch. Most rows of a graph are no longer.
inline constexpr EntryCount kShortRow = 16;

// The vectors whose exponentials are found in step, to hide the latency of the polynomial.
inline constexpr int kExpVectors = 4;

// ---- Gathering dense rows ----

// How many entries ahead a gathered row is prefetched into the first-level cache, and one that may
// come from memory into the second. The first level can wait for only a few lines at a time.
inline constexpr EntryCount kNearEntriesAhead = 12;
inline constexpr EntryCount kEntriesAhead = 32;

// The entries by whose columns a span judges how widely it gathers.
inline constexpr EntryCount kSampledEntries = 8;

// The most that is prefetched of a row that is read whole. The hardware follows on from there.
inline constexpr int kMaxPrefetchBytes = 512;

// How many rows ahead a kernel prefetches what goes by in row order, such as its output.
inline constexpr RowCount kOwnRowsAhead = 4;

// ---- spmm by gathering ----

// The vectors of a strip, as many as leave its sums in registers. A maximum also holds its winners,
// and a selected sum its masks, so their strips are narrower.
inline constexpr int kSumVectors = 8;
inline constexpr int kExtremumVectors = 4;
inline constexpr int kSelectedSumVectors = 4;

// A float32 row of up to this many vectors is one strip, since one pass over the entries beats two.
// So is a bfloat16 row, in pairs of vectors. The other dtypes do not repay the extra variants.
inline constexpr int kOnePassVectors = 13;

// The vectors of a strip when one pass gives both gradients, or twice as many if the width allows.
// The width must be a multiple of it, since a ragged end would count some terms twice.
inline constexpr int kDotVectors = 4;

// Batch items that share their values go by kBundleItems at a time, if a row has at most
// kBundleVectors. Each index and value is then loaded once for all of them.
inline constexpr int kBundleItems = 4;
inline constexpr int kBundleVectors = 2;

// ---- sddmm by gathering ----

// The strip of a row that stays in registers has kMaxHeldVectors, but no more than kMaxHeldFloats:
// only multiples of the strip take this path, and 64 is a common width.
inline constexpr int kMaxHeldVectors = 8;
inline constexpr int kMaxHeldFloats = 64;

// The entries whose products wait on the stack, a vector each, for their lanes to be summed.
inline constexpr EntryCount kWaitingEntries = 128;

// The dot products that go by together at other widths: enough independent sums to hide the latency
// of a multiply-add, and few enough for their pointers to stay in registers.
inline constexpr int kDotsAtOnce = 4;

// ---- The tiles of spmm and sddmm ----

// The largest tile. A packed strip of its columns' dense rows must fit the first-level cache, and
// the sums of its panel the second.
inline constexpr RowCount kMaxPanelRows = 1024;
inline constexpr ColumnCount kMaxBlockColumns = 256;

// The vectors of a packed strip in spmm. sddmm's are wider, since each ends with a sum across lanes
// for every entry, but a block of them must fit in 32 KiB.
inline constexpr int kPackedVectors = 2;
inline constexpr int kPackedDotVectors = 4;
inline constexpr int kMaxPackedBytes = (32 << 10) / kMaxBlockColumns;

// A panel ends once each packed column serves kAmpleReuse entries, since a taller one would save
// little. It makes do with kScantReuse once it has kCachedEntries, because its values and steps
// then outgrow the second-level cache. kMaxPanelEntries bounds each thread's scratch memory.
inline constexpr int kAmpleReuse = 128;
inline constexpr int kScantReuse = kAmpleReuse / 4;
inline constexpr EntryCount kCachedEntries = kCachedBytes / (sizeof(float) + sizeof(uint16_t));
inline constexpr EntryCount kMaxPanelEntries = 1 << 19;

// What tiling a panel saves over gathering it, in cycles for a strip of kFittedWidth floats: a gain
// on each entry, less a cost for each run, row and packed column. Fitted on a Zen 3.
inline constexpr int kFittedWidth = 16;
inline constexpr double kCyclesSavedPerEntry = 1.5;
inline constexpr double kCyclesPerRun = 7;
inline constexpr double kCyclesPerPanelRow = 3;
inline constexpr double kCyclesPerPackedColumn = 8;

// What laying tiles out costs, once, and the calls within which they must earn that back.
inline constexpr double kLayoutCyclesPerEntry = 8;
inline constexpr double kLayoutCyclesPerRun = 40;
inline constexpr int kCallsToRepayTiles = 8;

// Narrower operands stay cached, and do not repay even the packing of the values.
inline constexpr double kLeastTiledWidth = 4 * kFittedWidth;

// The cycles, for each entry of the pattern, that may be lost on panels that would be faster
// gathered. It is worth a little, because only a pattern that is all tiles can take column-major
// operands.
inline constexpr double kToleratedLossPerEntry = 0.05;

// How many rows ahead packing prefetches. The hardware would not: a strip's rows are far apart.
inline constexpr int kPackedRowsAhead = 16;

// The packed rows that stay cached while a column-major strip is transposed into or out of them.
inline constexpr int64_t kTransposedRows = 64;

// With fewer tiles than this for each worker, sddmm cuts them into shares. Each share packs the
// whole tile again, so that pays only where threads would idle.
inline constexpr int kLeastTilesPerWorker = 4;

// ---- Attention ----

// The most rows of a gathered block, and the entries that it aims for: few enough that the dense
// rows which they gather are still in cache for a second product.
inline constexpr RowCount kMaxBlockRows = 64;
inline constexpr EntryCount kBlockEntries = 256;

// The vectors of a gathered block's strip.
inline constexpr int kAttentionStripVectors = 8;

// A long row's terms are small beside their sum, so they are added this many at a time to round
// less.
inline constexpr int64_t kTermsPerPartialSum = 128;

// The forward pass reads k and v in separate sweeps if k outgrows this share of the last-level
// cache, provided that the average key is used this often. A key that is used once gains nothing
// from staying cached.
inline constexpr double kOneSweepCacheShare = 0.25;
inline constexpr int kLeastKeyReuse = 2;

// The entries, over all heads, that go through both passes of the backward together. Their scores'
// gradients wait in cache from the first pass to the second.
inline constexpr int64_t kRoundEntries = 1 << 21;

// A tile's product keeps kTileSums vectors of sums, up to kTileSumsDown of them down a column. With
// their factors, those fill sixteen registers.
inline constexpr int kTileSums = 12;
inline constexpr int kTileSumsDown = 2;

// The columns of a tile whose dense rows stay in the first-level cache together. A multiple of
// kTileSums wastes no sums.
inline constexpr ColumnCount kChunkColumns = 60;

// What a tile costs, forward and backward together: kSlotsPerGatheredEntry of its slots as much as
// one gathered entry, and transposing its operands as much as kTileOverheadColumns more columns.
inline constexpr int kSlotsPerGatheredEntry = 2;
inline constexpr ColumnCount kTileOverheadColumns = 12;

// The most columns for which a tile of this height beats gathering so many entries.
constexpr int64_t affordable_columns(int64_t entries, RowCount height) {
  return entries * kSlotsPerGatheredEntry / height - kTileOverheadColumns;
}

// Most panels of a scattered pattern show early that no tile will pay. One is given up once it has
// more columns than this, given how many the entries merged so far could afford.
constexpr int64_t hopeless_columns(int64_t affordable) { return 64 + 2 * affordable; }

// The panels that are tried, evenly spaced among the entries, to judge whether any tile would pay.
inline constexpr int kSampledPanels = 16;

// ---- Attention over lists of keys ----

// The widest tile, whose slots then fill the second-level cache.
inline constexpr ColumnCount kMaxListedTileColumns = 8192;

// The size of the table in which a panel's lists meet. Two blocks with one hash only share less.
inline constexpr int kHashesPerSharedBlock = 8;

// Rows of this many places or more are padded by a cache line.
inline constexpr EntryCount kLeastPaddedPlaces = 128;

// The shortest block of keys that fills enough of a tile, in the pass over keys.
inline constexpr int kLeastTiledBlock = 8;

// The slots that the pass over keys sums at a time.
inline constexpr int32_t kKeyPanelSlots = 2048;

// The size of a round of the backward pass, which should stay in the last-level cache. It must also
// repay a visit to every key, and have panels for many threads.
inline constexpr int64_t kLeastRoundPlaces = 1 << 19;
inline constexpr int64_t kLeastRoundPlacesPerKey = 16;
inline constexpr int64_t kLeastRoundRows = 1024;

// ---- Packed matrices ----

// The cycles for a row of so many vectors.
constexpr double packed_cycles(double vectors, int64_t tokens) {
  return 20 + vectors * (3 + tokens);
}

// The least distance at which values are prefetched. They are read once, in order, from memory.
inline constexpr int64_t kPackedBytesAhead = 2048;

// ---- messages ----

// A block's terms, and as many gates, stay in the first-level cache while the passes go over them.
inline constexpr int64_t kMessageBlockBytes = 12 << 10;
inline constexpr EntryCount kMaxMessageEntries = 64;

// The vectors of a line that a pass takes at a time.
inline constexpr int kMessageVectors = 4;

// Narrow batch items, such as heads, go by together until they have this many channels.
inline constexpr int64_t kMessageLine = 256;

// ---- scatter_add ----

// Scalars go to this many copies of the bins in turn, where those stay in cache. The updates of a
// popular bin would otherwise each wait for the last to be stored.
inline constexpr int kBinCopies = 4;

// How many updates ahead a row and its bin are prefetched.
inline constexpr int kUpdatesAhead = 16;

// The updates that a worker sifts at a time, on the stack, for those that fall in its own bins.
inline constexpr int kSiftedUpdates = 2048;

// The first of those, by which it guesses whether they need sifting at all.
inline constexpr int kSampledUpdates = 16;

// A bin with more updates is summed in float64: near 2^24 of them, a float32 sum loses each new
// one.
inline constexpr int64_t kLongestFloatSum = 1 << 22;

// The counters, a power of two, by which a long call finds whether it has such a bin.
inline constexpr int kBinCounters = 2048;

// ---- Counting sorts: transpose, sort_edges and diffsort ----

// The cursors that are advanced at a time. A processor is slow to load past a store whose address
// it has yet to find, so the loads of several entries go before their stores.
inline constexpr int kCursorsAtOnce = 8;

// Each share of the entries needs cursors for every key. Two are always allowed, and a further one
// takes this many more entries for the average key. That keeps scratch memory within O(nnz).
inline constexpr int kEntriesPerKeyAndShare = 4;

// The entries whose places are found together, so that those can be prefetched kPlacesAhead before
// they are written. With up to kCachedKeys, the line that each key is filling stays cached anyway.
inline constexpr EntryCount kSortedEntries = 2048;
inline constexpr int kPlacesAhead = 32;
inline constexpr int32_t kCachedKeys = kCachedBytes / 64;
static_assert(kSortedEntries <= kMaxSpanEntries, "what they carry must fit a SpanBuffer");

// diffsort has a bucket for each length below this, and compares the few rows that are longer.
inline constexpr EntryCount kLongestCountedRow = 1 << 16;

// ---- Building patterns, and spgemm ----

// An array with an element for each column saves searching. It is used for kFewColumns, and for
// kColumnsPerEntry more for each entry that is worked on. That keeps scratch memory within O(nnz).
inline constexpr int64_t kFewColumns = 4096;
inline constexpr int64_t kColumnsPerEntry = 4;

// A set of bits reads a word for every 4,096 columns, however few it holds. So a row is sorted
// instead if the matrix has this many columns for each that the row puts in.
inline constexpr int64_t kColumnsPerListedTerm = 64 << 10;

// The bits of a word of that set that are listed without a branch.
inline constexpr int kBitsAtOnce = 4;

// How many rows ahead the entries of a listed row are prefetched, and in a product, how many
// entries of a ahead the rows of b are.
inline constexpr int kListedRowsAhead = 8;

// Sampling k entries by insertion takes about k^2 steps, and this many of those cost as much as one
// random draw, of which the other way takes one for each entry of the row.
inline constexpr int64_t kInsertionsPerDraw = 8;

// A row that is this many times as long as the one that it meets is searched, and not read through.
inline constexpr int64_t kSearchedLengths = 16;

// ---- one_hot and two_hot ----

// The output that is cleared at a time, and then marked while it is still in the first-level cache.
inline constexpr int kClearedBytes = 16 << 10;

}  // namespace torchcsr::cpu
