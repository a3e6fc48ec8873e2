// Runs every check on fixed problems, on real threads.
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "checks.h"

namespace torchcsr::test {
namespace {

// The threads start together, or the first would often take all the work and so hide a race.
void run_on_threads(int workers, cpu::Context::Job job, const void* state) {
  std::atomic<int> waiting = workers;
  const auto work = [&](int worker) {
    for (--waiting; waiting > 0;) std::this_thread::yield();
    job(state, worker);
  };
  std::vector<std::thread> threads;
  for (int worker = 1; worker < workers; ++worker) threads.emplace_back(work, worker);
  work(0);
  for (std::thread& thread : threads) thread.join();
}

constexpr cpu::Context kThreads{3, run_on_threads};

// Rows of these lengths with random columns, so that they are unsorted and may have repeats.
Structure scattered(const std::vector<EntryCount>& lengths, ColumnCount columns) {
  Structure out{columns, {0}, {}};
  for (const EntryCount length : lengths) {
    for (int32_t i = 0; i < length; ++i) out.indices.push_back(random_below(columns));
    out.offsets.push_back(out.indices.size());
  }
  return out;
}

// The entries where `has` holds. Rows are sorted and free of repeats, as the products' tiles need.
Structure where(RowCount rows, ColumnCount columns, bool (*has)(RowIndex row, ColumnIndex column)) {
  Structure out{columns, {0}, {}};
  for (RowIndex row = 0; row < rows; ++row) {
    for (ColumnIndex column = 0; column < columns; ++column) {
      if (has(row, column)) out.indices.push_back(column);
    }
    out.offsets.push_back(out.indices.size());
  }
  return out;
}

struct Problem {
  const char* name;
  Structure structure;
  std::vector<int64_t> widths;
};

std::vector<Problem> problems() {
  const std::vector<int64_t> every_strip{0,  1,  2,  3,  4,  5,  6,  7,   8,   9,   15,
                                         16, 17, 31, 33, 64, 65, 90, 100, 128, 129, 260};
  return {
      {"no rows", scattered({}, 2), {3}},
      {"no columns", scattered({0, 0}, 0), {3}},
      {"no entries", scattered({0, 0, 0}, 2), {3}},
      {"one entry", scattered({1}, 1), {1, 3, 16}},
      {"uneven rows", scattered({0, 1, 2, 3, 0, 7, 8, 9, 15, 16, 17, 33, 70, 5}, 23), every_strip},
      {"a triangle", where(19, 21, [](int i, int j) { return j < i && !one_in(8); }), every_strip},
      {"long rows and columns", scattered({4096, 0, 3, 4097, 9001}, 3), {1, 5}},
      {"a wide row in pieces", scattered({2, 4097}, 300), {32}},
      {"a long sorted row", where(3, 4500, [](int i, int) { return i == 1 || one_in(9); }), {2}},
      {"a full block", where(35, 70, [](int, int) { return true; }), {7, 40}},
      {"pruned weights", where(50, 600, [](int, int) { return one_in(5); }), {35}},
      {"a block above scattered rows",
       where(2300, 300, [](int i, int j) { return i < 200 ? j < 40 : one_in(200); }),
       {5}},
      {"many rows and columns", scattered(std::vector(3000, 6), 10000), {1}},
      {"operands beyond the cache", scattered(std::vector(130, 32), 2050), {260}},
  };
}

struct Tally {
  int passed = 0, failed = 0;
};

void check_problem(const Problem& problem, Tally& tally) {
  const auto& [columns, offsets, indices, _] = problem.structure;
  current_case = problem.name;
  std::optional<Structure> valid;
  for (const Dtype dtype : {Dtype::Int32, Dtype::Int64}) {
    valid = validated(kThreads, dtype, {offsets.begin(), offsets.end()},
                      {indices.begin(), indices.end()}, columns);
  }
  const Pattern pattern{valid.value()};
  for (const int64_t width : problem.widths) {
    for (const Dtype dtype : {Dtype::Float32, Dtype::Float64, Dtype::BFloat16, Dtype::Float16}) {
      for (const Tiling tiling : {Tiling::None, Tiling::WhereFaster, Tiling::Everywhere}) {
        for (const Check& check : kChecks) {
          if (tiling != Tiling::None && !check.has_tiles) continue;
          Case c{kThreads, dtype, 2, width, tiling, one_in(2), one_in(4) ? 500 : 0};
          cpu::cache_bytes = one_in(2) ? 0 : cpu::kAssumedCacheBytes;
          if (c.strided) c.roundings = worst_roundings(pattern, width);  // Rows may be broadcast.
          current_case = std::string(check.name) + ", " + problem.name + ", " + describe(c);
          try {
            check.run(c, pattern);
            ++tally.passed;
          } catch (const std::runtime_error& error) {
            std::fprintf(stderr, "%s\n", error.what());
            ++tally.failed;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace torchcsr::test

int main() {
  using namespace torchcsr::test;
  constexpr int kSkipped = 77;
  if (!machine_runs_kernels()) return kSkipped;
  Tally tally;
  for (const Problem& problem : problems()) {
    std::fprintf(stderr, "%s\n", problem.name);
    check_problem(problem, tally);
  }
  std::printf("%d passed, %d failed\n", tally.passed, tally.failed);
  return tally.failed > 0;
}
