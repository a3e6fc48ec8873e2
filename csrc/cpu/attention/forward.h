// The forward pass of fused attention.
#pragma once

#include <cmath>

#include "cpu/attention/head.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/tile_format.h"
#include "cpu/attention/walk.h"
#include "cpu/tuning.h"

TORCHCSR_TARGET_BEGIN

// A pass that only finds one head's scaled q . k, and saves it in the order of the entries.
template <class T>
class Dots final : public Pass<T> {
 public:
  using Scalar = Accumulator<T>;

  Dots(const AttentionInputs& in, int64_t head, Scalar* out)
      : Pass<T>(1), head_(in, head), scale_(in.scale), out_(out) {}

  KeyMask mask(int64_t) const override { return head_.key_mask(false); }

  void compute(Block<T>& block, int64_t, const Buffers<Scalar>& buffers,
               typename Pass<T>::Results) const override {
    block.dots(head_.q(), head_.k(), scale_, buffers.weights.data());
    block.save(buffers.weights.data(), out_);
  }

 private:
  Head<T> head_;
  Scalar scale_;
  Scalar* out_;
};

// The forward pass. A unit is a query head, and the two results are the output and the log-sum.
template <class T>
class Forward final : public Pass<T> {
 public:
  using Scalar = Accumulator<T>;
  using Results = typename Pass<T>::Results;

  // `dots` is what a Dots pass found, and `heads` is then 1. If it is null, this pass finds them.
  Forward(const AttentionArgs& args, int64_t first_head, int64_t heads, const Scalar* dots)
      : Pass<T>(heads,
                {static_cast<T*>(args.out) + first_head * args.in.csr.rows * args.in.value_width,
                 args.in.value_width},
                {static_cast<Scalar*>(args.log_sum) + first_head * args.in.csr.rows, 1, true}),
        in_(args.in),
        first_head_(first_head),
        dots_(dots) {}

  KeyMask mask(int64_t unit) const override {
    return Head<T>(in_, first_head_ + unit).key_mask(false);
  }

  void compute(Block<T>& block, int64_t unit, const Buffers<Scalar>& buffers,
               Results results) const override {
    const auto [out, log_sums] = results;
    const Head<T> head(in_, first_head_ + unit);
    Scalar* const weights = buffers.weights.data();
    if (dots_) {
      block.restore(dots_, weights);
    } else {
      block.dots(head.q(), head.k(), in_.scale, weights);
    }
    weigh(block, head, buffers, log_sums);
    block.weighted_sums(weights, head.v(), 1, out);
  }

  // The pieces' outputs are weighted by the softmax of their log-sums.
  [[gnu::cold]] void merge(Results pieces, int64_t count) const override {
    const auto [out, log_sums] = pieces;
    const Scalar shift = finite_shift(*std::max_element(log_sums, log_sums + count));
    Scalar sum = 0;
    for (Scalar& power : std::span(log_sums, count)) sum += power = std::exp(power - shift);
    for (int64_t k = 0, width = in_.value_width; k < width; ++k) {
      Scalar total = 0;
      for (int64_t i = 0; i < count; ++i) total += log_sums[i] / sum * out[i * width + k];
      out[k] = total;
    }
    log_sums[0] = shift + std::log(sum);
  }

  // A row with no score above -inf gives 0, whatever v holds.
  void finish(Results results, RowCount rows) const override {
    const auto [out, log_sums] = results;
    for (int32_t row = 0; row < rows; ++row) {
      if (log_sums[row] == -kInfinity<Scalar>) [[unlikely]] {
        std::fill_n(out + row * in_.value_width, in_.value_width, 0);
      }
    }
  }

 private:
  const AttentionInputs& in_;
  int64_t first_head_;
  const Scalar* dots_;
};

// Whether k is gathered from all over, and would not stay in the last-level cache beside v.
template <class T>
bool is_scattered(const AttentionInputs& in) {
  return outgrows_cache(double(in.csr.columns) * in.key_width * sizeof(T), kOneSweepCacheShare) &&
         in.csr.nnz >= kLeastKeyReuse * int64_t{in.csr.columns} &&
         AttentionTiles(in.csr).max_columns == 0;
}

template <class T>
void forward(const Context& context, const AttentionArgs& args) {
  const AttentionInputs& in = args.in;
  const int64_t heads = in.batch.items * in.group, width = std::max(in.key_width, in.value_width);
  if (!is_scattered<T>(in))
    return walk(context, in.csr, Forward<T>(args, 0, heads, nullptr), width);
  // One sweep would have k and v evict each other, so a head's dot products go first.
  const Scratch<Accumulator<T>> dots(in.csr.nnz);
  for (int64_t head = 0; head < heads; ++head) {
    walk(context, in.csr, Dots<T>(in, head, dots.data()), width);
    walk(context, in.csr, Forward<T>(args, head, 1, dots.data()), width);
  }
}

TORCHCSR_TARGET_END
