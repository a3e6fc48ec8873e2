#include "harness.h"

#include <algorithm>
#include <cfloat>
#include <cstdio>
#include <stdexcept>

namespace torchcsr::test {
namespace {

struct Format {
  const char* name;
  double summed;     // The epsilon of the accumulator.
  double stored;     // The relative error of rounding that to the type.
  double underflow;  // The absolute error of the same.
  double largest;
};

const Format& format_of(Dtype dtype) {
  static constexpr Format kFormats[] = {{"float32", FLT_EPSILON, 0, 0, FLT_MAX},
                                        {"float64", DBL_EPSILON, 0, 0, DBL_MAX},
                                        {"bfloat16", FLT_EPSILON, 0x1p-8, 0, FLT_MAX},
                                        {"float16", FLT_EPSILON, 0x1p-11, 0x1p-24, 65504},
                                        {"int32", 0, 0, 0, DBL_MAX},
                                        {"int64", 0, 0, 0, DBL_MAX}};
  return kFormats[static_cast<int>(dtype)];
}

// SplitMix64.
uint64_t random_bits() {
  uint64_t bits = random_state += 0x9e3779b97f4a7c15u;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebu;
  return bits ^ (bits >> 31);
}

double random_number(const Case& c, Specials specials) {
  if (c.special_every > 0 && !specials.empty() && one_in(c.special_every)) {
    return specials[random_below(specials.size())];
  }
  return static_cast<int64_t>(random_bits()) * 0x1p-62;
}

// Converts to T. An integer type wraps around, and gets the least int32 for what is not finite.
template <class T>
T encode(double value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(std::isfinite(value) ? static_cast<int64_t>(value) : INT32_MIN);
  } else {
    return narrow<T>(value);
  }
}

EntryCount longest_row(const Structure& structure) {
  EntryCount longest = 0;
  for (size_t i = 1; i < structure.offsets.size(); ++i) {
    longest = std::max(longest, structure.offsets[i] - structure.offsets[i - 1]);
  }
  return longest;
}

}  // namespace

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what + (" is wrong: " + current_case));
}

int64_t random_below(int64_t bound) { return random_bits() % bound; }

std::string describe(const Case& c) {
  using std::to_string;
  return format_of(c.dtype).name + (", items " + to_string(c.items)) + ", width " +
         to_string(c.width) + ", tiling " + to_string(static_cast<int>(c.tiling)) + ", strided " +
         to_string(c.strided) + ", special every " + to_string(c.special_every) + ", threads " +
         to_string(c.context.threads) + ", cache " + to_string(cpu::cache_bytes);
}

Numbers::Numbers(Dtype dtype, const std::vector<double>& values) : dtype_(dtype) {
  dispatch_number(dtype, [&]<class T>(T) {
    element_size_ = sizeof(T);
    bytes_.resize(values.size() * sizeof(T));
    std::transform(values.begin(), values.end(), static_cast<T*>(data()), encode<T>);
  });
}

std::vector<double> Numbers::values() const {
  std::vector<double> values(array().size);
  dispatch_number(dtype_, [&]<class T>(T) {
    const T* next = static_cast<const T*>(data());
    for (double& value : values) value = widen(*next++);
  });
  return values;
}

Numbers random_numbers(const Case& c, int64_t size, Specials specials) {
  std::vector<double> values(size);
  for (double& value : values) value = random_number(c, specials);
  return {c.dtype, values};
}

Dense::Dense(const Case& c, int64_t rows, int64_t width, Specials specials)
    : row_stride_(width), item_stride_(rows * width), numbers_(c.dtype, {}) {
  if (rows * width == 0) return;
  if (c.strided) {
    first_ = random_below(2);
    row_stride_ = one_in(8) ? 0 : width + random_below(4);
    item_stride_ = one_in(4) ? 0 : (rows - 1) * row_stride_ + width + random_below(4);
  }
  values_.assign(place(c.items - 1, rows - 1, width), NAN);
  for (int64_t item = 0; item < c.items; ++item) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < width; ++k) values_[place(item, row, k)] = random_number(c, specials);
    }
  }
  numbers_ = {c.dtype, values_};
  values_ = numbers_.values();
}

Operand Dense::operand() const {
  if (values_.empty()) return {};
  const auto* bytes = static_cast<const std::byte*>(numbers_.data());
  return {bytes + first_ * numbers_.element_size(), row_stride_, {item_stride_}};
}

void require_close(const Case& c, const Numbers& actual, const std::vector<Sum>& expected,
                   const char* what) {
  const Format& format = format_of(actual.array().dtype);
  const auto saturated = [&](double x) { return std::clamp(x, -format.largest, format.largest); };
  const std::vector<double> values = actual.values();
  require(values.size() == expected.size(), what);
  for (size_t i = 0; i < values.size(); ++i) {
    const double got = values[i], want = expected[i].value;
    const double bound = c.roundings * format.summed * expected[i].magnitude +
                         format.stored * std::fabs(want) + format.underflow;
    if (std::isfinite(want) ? std::fabs(saturated(got) - saturated(want)) <= bound
                            : got == want || (std::isnan(got) && std::isnan(want))) {
      continue;
    }
    std::fprintf(stderr, "element %zu is %.17g, not within %.3g of %.17g\n", i, got, bound, want);
    require(false, what);
  }
}

Csr Structure::csr() const {
  return {static_cast<int32_t>(offsets.size() - 1),
          columns,
          static_cast<int32_t>(indices.size()),
          offsets.data(),
          indices.data(),
          permutation.empty() ? nullptr : permutation.data(),
          {}};
}

Structure Structure::transposed() const {
  using Indices = std::vector<int32_t>;
  Structure out{csr().rows, Indices(columns + 1), Indices(indices.size()), Indices(indices.size())};
  for (const ColumnIndex column : indices) ++out.offsets[column + 1];
  for (ColumnIndex column = 0; column < columns; ++column) {
    out.offsets[column + 1] += out.offsets[column];
  }
  Indices cursors = out.offsets;
  for_each_entry(1, csr(), [&](int64_t, RowIndex row, EntryIndex e) {
    const int32_t place = cursors[indices[e]]++;
    out.indices[place] = row;
    out.permutation[place] = e;
  });
  return out;
}

double worst_roundings(const Pattern& pattern, int64_t width) {
  const int64_t terms = width + longest_row(pattern.structure) + longest_row(pattern.transpose);
  return Case{}.roundings + terms / 2.0;
}

Scheduled::Scheduled(const Case& c, const Structure& structure, TileUse use)
    : Csr(structure.csr()) {
  schedule = kernels.schedule(c.context, *this, c.tiling, use, [&](int64_t size) {
    data_.assign(size, INT32_MIN);
    return data_.data();
  });
}

}  // namespace torchcsr::test
