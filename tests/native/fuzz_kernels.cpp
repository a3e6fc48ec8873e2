// A libFuzzer target. An input describes two index arrays, which may hold anything, and one check.
// Validation must judge the arrays rightly, and if it accepts them, the check must pass.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <bit>

#include "checks.h"

namespace torchcsr::test {
namespace {

// These limits are past the sizes at which rows are cut into pieces, and patterns into panels and
// blocks.
constexpr int64_t kMaxRows = 5000, kMaxColumns = 10000, kMaxEntries = 20000, kMaxWidth = 300;
// A limit on the width times the pattern's size, which keeps an input to milliseconds.
constexpr int64_t kMaxTerms = 60000;

class Input : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  int64_t up_to(int64_t limit) { return ConsumeIntegralInRange<int64_t>(0, limit); }

  // A size up to `limit`. Each order of magnitude is as likely as the next.
  int64_t size(int64_t limit) {
    const int bits = up_to(std::bit_width(static_cast<uint64_t>(limit)));
    return ConsumeIntegral<uint16_t>() % std::min(limit + 1, int64_t{1} << bits);
  }
};

struct Arrays {
  ColumnCount columns;
  bool sorted;
  int64_t max_rows, max_entries;
  std::vector<int64_t> offsets = {0}, indices = {};

  // Adds rows of evenly spaced columns, each shifted from the one before, less some entries at
  // random.
  void add_band(Input& input) {
    const int64_t rows = 1 + input.size(kMaxRows), length = input.size(kMaxColumns);
    const int64_t first = input.size(columns), shift = input.size(columns);
    const int64_t step = sorted + input.size(columns), dropped_eighths = input.up_to(7);
    for (int64_t row = 0; row < rows && std::ssize(offsets) <= max_rows; ++row) {
      for (int64_t i = 0; i < length && columns > 0 && std::ssize(indices) < max_entries; ++i) {
        const int64_t column = (first + row * shift) % columns + i * step;
        if (sorted && column >= columns) break;
        if (random_below(8) >= dropped_eighths) indices.push_back(column % columns);
      }
      offsets.push_back(indices.size());
    }
  }

  // Moves one number a little, or replaces it with any other.
  void edit(Input& input) {
    std::vector<int64_t>& array = input.ConsumeBool() && !indices.empty() ? indices : offsets;
    int64_t& number = array[input.up_to(array.size() - 1)];
    number = input.ConsumeBool() ? input.ConsumeIntegral<int64_t>()
                                 : static_cast<uint64_t>(number) + input.up_to(4) - 2;
  }
};

// One thread keeps an input's coverage the same on every run. The last worker goes first, and so
// takes all that can be shared, because its scratch memory is where an overrun shows.
void run_in_turn(int workers, cpu::Context::Job job, const void* state) {
  while (workers > 0) job(state, --workers);
}

void fuzz(Input input) {
  const Check& check = kChecks[input.up_to(std::size(kChecks) - 1)];
  random_state = input.ConsumeIntegral<uint16_t>();
  Case c{
      .context = {1 + static_cast<int>(input.up_to(7)), run_in_turn},
      .dtype =
          input.PickValueInArray({Dtype::Float32, Dtype::Float64, Dtype::BFloat16, Dtype::Float16}),
      .items = 1 + input.up_to(2),
      .width = input.size(kMaxWidth),
      .tiling = input.PickValueInArray({Tiling::None, Tiling::WhereFaster, Tiling::Everywhere}),
      .strided = input.ConsumeBool(),
      .special_every = input.PickValueInArray({0, 0, 0, 0, 1000, 100, 10, 1}),
  };
  cpu::cache_bytes = input.ConsumeBool() ? 0 : cpu::kAssumedCacheBytes;
  const Dtype index_dtype = input.PickValueInArray({Dtype::Int32, Dtype::Int64});
  Arrays arrays{static_cast<int32_t>(input.size(kMaxColumns)), input.ConsumeBool(),
                32 + input.size(kMaxRows), 256 + input.size(kMaxEntries)};
  while (input.remaining_bytes() > 0) {
    input.up_to(7) == 7 ? arrays.edit(input) : arrays.add_band(input);
  }

  current_case = "validation";
  const auto structure =
      validated(c.context, index_dtype, arrays.offsets, arrays.indices, arrays.columns);
  if (!structure) return;
  const Pattern pattern{*structure};
  const Csr csr = structure->csr();
  c.width %= 2 + kMaxTerms / (c.items * (1 + csr.nnz + csr.rows + csr.columns));
  c.roundings = worst_roundings(pattern, c.width);  // A search will find the worst.
  current_case = std::string(check.name) + ", " + std::to_string(csr.rows) + " by " +
                 std::to_string(csr.columns) + " with " + std::to_string(csr.nnz) + " entries, " +
                 describe(c);
  check.run(c, pattern);
}

}  // namespace
}  // namespace torchcsr::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  torchcsr::test::fuzz({data, size});
  return 0;
}
