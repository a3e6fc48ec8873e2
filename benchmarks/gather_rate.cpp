// How fast this machine gathers random rows of 512 bytes, which is the floor of spmm on a graph
// with no locality. It only adds the rows up: there are no values, no output and no ends of rows.
//
//   c++ -std=c++20 -O3 -march=native -fopenmp benchmarks/gather_rate.cpp -o build/gather_rate
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr int kLines = 8, kEntries = 1 << 20, kRepeats = 15;

using Line = float __attribute__((vector_size(64)));
struct Row {
  Line lines[kLines];
};

volatile float sink;

// Prefetches each Step-th line of a row that is Ahead entries away, with this Locality.
template <int Ahead, int Step, int Locality>
double gigabytes_per_second(const std::vector<Row>& rows, const std::vector<int>& columns) {
  double least = 1e9;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const double start = omp_get_wtime();
    float total = 0;
#pragma omp parallel reduction(+ : total)
    {
      Line sums[kLines] = {};
#pragma omp for schedule(static)
      for (int e = 0; e < kEntries - Ahead; ++e) {
        for (int i = 0; Ahead > 0 && i < kLines; i += Step) {
          __builtin_prefetch(&rows[columns[e + Ahead]].lines[i], 0, Locality);
        }
        for (int i = 0; i < kLines; ++i) sums[i] += rows[columns[e]].lines[i];
      }
      for (int i = 1; i < kLines; ++i) sums[0] += sums[i];
      for (int lane = 0; lane < 16; ++lane) total += sums[0][lane];
    }
    sink = total;
    least = std::min(least, omp_get_wtime() - start);
  }
  return sizeof(Row) * double(kEntries) / least / 1e9;
}

}  // namespace

int main() {
  std::puts("| Operand, MiB | No prefetch, GB/s | Into the first level | Into the second |");
  for (const double mebibytes : {0.5, 4.0, 16.0, 96.0}) {
    const std::vector<Row> rows(mebibytes * (1 << 20) / sizeof(Row));
    std::vector<int> columns(kEntries);
    std::mt19937 random;
    for (int& column : columns) column = random() % rows.size();
    std::printf("| %g | %.0f | %.0f | %.0f |\n", mebibytes,
                gigabytes_per_second<0, 1, 3>(rows, columns),
                gigabytes_per_second<12, 2, 3>(rows, columns),
                gigabytes_per_second<32, 1, 2>(rows, columns));
  }
}
