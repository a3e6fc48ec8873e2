// Random operands, and a comparison with sums in long double. Every array is allocated at its exact
// size, so that the address sanitizer sees a step past its end.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/kernels.h"
#include "cpu/context.h"
#include "cpu/support/cache_size.h"

namespace torchcsr::test {

// The kernels that this program is linked with.
extern const Kernels<cpu::Context>& kernels;
bool machine_runs_kernels();

// Unless `holds`, throws std::runtime_error with `what` and `current_case`.
void require(bool holds, const char* what);
inline std::string current_case;

// A generator of our own gives the same numbers with every standard library, so that a failure can
// be repeated anywhere.
inline uint64_t random_state = 0;
int64_t random_below(int64_t bound);
inline bool one_in(int64_t count) { return random_below(count) == 0; }

// All that a check is told, apart from the pattern.
struct Case {
  cpu::Context context;
  Dtype dtype;
  int64_t items;
  int64_t width;
  Tiling tiling;
  bool strided;           // Operands may be padded, misaligned or broadcast.
  int64_t special_every;  // About one number in this many is special, or with 0 none.
  double roundings = 8;   // A sum may be off by this many epsilons of its terms' magnitude.

  Batch batch() const { return {items, 1, {items}}; }
};

std::string describe(const Case&);

// Starts arrays on a cache line, as torch does. Only such an output can be streamed.
template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kLine{64};

  LineAllocator() = default;
  template <class Other>
  LineAllocator(const LineAllocator<Other>&) {}

  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), kLine)); }
  void deallocate(T* data, size_t) { ::operator delete(data, kLine); }
  bool operator==(const LineAllocator&) const = default;
};

// An array of any Dtype.
class Numbers {
 public:
  Numbers(Dtype, const std::vector<double>& values);

  std::vector<double> values() const;
  int element_size() const { return element_size_; }
  void* data() { return bytes_.data(); }
  const void* data() const { return bytes_.data(); }
  Array array() const { return {dtype_, data(), std::ssize(bytes_) / element_size_}; }

 private:
  Dtype dtype_;
  int element_size_;
  std::vector<std::byte, LineAllocator<std::byte>> bytes_;
};

inline Dtype accumulator_of(Dtype dtype) {
  return dtype == Dtype::Float64 ? Dtype::Float64 : Dtype::Float32;
}

// An output that shows any element which a kernel leaves unwritten.
inline Numbers poisoned(Dtype dtype, int64_t size) {
  return {dtype, std::vector<double>(size, NAN)};
}

using Specials = std::span<const double>;
inline constexpr double kNonFiniteOrZero[] = {NAN, INFINITY, -INFINITY, 0}, kNan[] = {NAN};

// Numbers between -2 and 2, among which some of `specials` appear as often as the case says.
Numbers random_numbers(const Case&, int64_t size, Specials specials = kNonFiniteOrZero);

// A random [items, rows, width] operand. Any gaps in it hold NaN.
class Dense {
 public:
  Dense(const Case&, int64_t rows, int64_t width = 1, Specials specials = kNonFiniteOrZero);

  double operator()(int64_t item, int64_t row, int64_t k = 0) const {
    return values_[place(item, row, k)];
  }
  Operand operand() const;
  void repeat_first_item() { item_stride_ = 0; }

 private:
  int64_t place(int64_t item, int64_t row, int64_t k) const {
    return first_ + item * item_stride_ + row * row_stride_ + k;
  }

  int64_t first_ = 0, row_stride_, item_stride_;
  Numbers numbers_;
  std::vector<double> values_;
};

// A sum, with the size of its terms, which its rounding error is in proportion to.
struct Sum {
  long double value = 0;
  double magnitude = 0;

  void add(double term) { add({term, std::fabs(term)}, 1); }
  void add(const Sum& terms, double factor) {
    value += terms.value * factor;
    magnitude += terms.magnitude * std::fabs(factor);
  }
};

// Requires each element to be within the case's roundings of its sum. NaN and the infinities must
// be in just the expected places.
void require_close(const Case&, const Numbers& actual, const std::vector<Sum>& expected,
                   const char* what);

// The arrays that a Csr points to.
struct Structure {
  ColumnCount columns;
  std::vector<EntryIndex> offsets;
  std::vector<ColumnIndex> indices;
  std::vector<EntryIndex> permutation = {};

  Csr csr() const;
  Structure transposed() const;
};

// What a check runs on: a pattern, and its transpose made by naive loops.
struct Pattern {
  Structure structure;
  Structure transpose = structure.transposed();
};

// Case::roundings for sums of equal terms, whose errors may all have one sign.
double worst_roundings(const Pattern&, int64_t width);

// A Csr with a schedule, which it owns.
class Scheduled : public Csr {
 public:
  Scheduled(const Case&, const Structure&, TileUse = TileUse::Product);
  Scheduled(const Scheduled&) = delete;

 private:
  std::vector<int32_t> data_;
};

// Calls body(item, row, entry) for every entry of every batch item, in order.
template <class Body>
void for_each_entry(int64_t items, const Csr& csr, const Body& body) {
  for (int64_t item = 0; item < items; ++item) {
    for (RowIndex row = 0; row < csr.rows; ++row) {
      for (EntryIndex e = csr.offsets[row]; e < csr.offsets[row + 1]; ++e) body(item, row, e);
    }
  }
}

}  // namespace torchcsr::test
