// What the whole step decides: whether it is finite, and the global clip. Every block works that
// out for itself, so that none waits for another.
#pragma once

#include "fused/kernel.h"
#include "math/optimizer.h"

namespace jaxdense::cuda {

// This thread's share of an array, combined.
template <int kCount, class Combine>
JAXDENSE_FORMULA float ShareOf(const float* values, const Combine& combine) {
  float share = 0;
#pragma unroll 8
  for (int first = 0; first < kCount; first += kThreads) {
    if (first + int(Thread()) < kCount) share = combine(share, values[first + Thread()]);
  }
  return share;
}

template <class Visit>
JAXDENSE_FORMULA void ForBounds(const Buffers& buffers, const Visit& visit) {
  ForNumbers<kUpdate.bound_count>([&](auto index) {
    constexpr Bound kBound = kUpdate.bounds[index.kValue];
    visit(kBound.of_a ? ShareOf<kBound.count_a>(buffers.As<float>(kBound.of_a), Largest{}) : 1,
          ShareOf<kBound.count_dz>(buffers.As<float>(kBound.of_dz), Largest{}));
  });
}

JAXDENSE_FORMULA bool IsBounded(float largest_a, float largest_dz) {
  return largest_a * largest_dz * kUpdate.batch < kInfinity<float>;
}

// For the rare step in which the largest magnitude of all is too large to decide by.
JAXDENSE_FORMULA bool IsEachPairBounded(const Buffers& buffers) {
  bool is_bounded = true;
  ForBounds(buffers, [&](float a, float dz) {
    __syncthreads();
    BeginReduction<0>(a, Largest{});
    BeginReduction<1>(dz, Largest{});
    __syncthreads();
    is_bounded &= IsBounded(EndReduction<0>(Largest{}), EndReduction<1>(Largest{}));
  });
  return is_bounded;
}

// The twin of `_counted` in jaxdense/_train/update.py.
JAXDENSE_FORMULA void Count(const Buffers& buffers, bool is_finite) {
  const uint32_t* const before = buffers.As<uint32_t>(kUpdate.counters);
  *buffers.As<uint32_t>(kUpdate.step) = before[0] + 1;
  *buffers.As<uint32_t>(kUpdate.skipped) = before[1] + !is_finite;
  if (!kUpdate.progress) return;
  float& good_steps = *buffers.As<float>(kUpdate.progress);
  const bool doubles = good_steps + 1 >= kUpdate.good_steps_to_double;
  const float scale = BitCast<float>(before[2]) * (!is_finite ? 0.5f : doubles ? 2 : 1);
  *buffers.As<float>(kUpdate.loss_scale) = Min(Max(scale, 1.0f), kUpdate.largest_loss_scale);
  good_steps = is_finite && !doubles ? good_steps + 1 : 0;
}

JAXDENSE_FORMULA OptimizerOptions OptionsFrom(const Buffers& buffers) {
  const auto counter = [&](int position, DType dtype) {
    return Buffer{buffers.As<int32_t>(kUpdate.counters) + position, 0, 1, 1, dtype};
  };
  OptimizerOptions options{};
  options.settings = buffers.AsBuffer(kUpdate.settings);
  options.learning_rate = buffers.AsBuffer(kUpdate.learning_rate);
  options.lr_scale = buffers.AsBuffer(kUpdate.lr_scale);
  options.step = counter(0, DType::kS32);
  options.skipped = counter(1, DType::kS32);
  options.loss_scale = counter(2, DType::kF32);
  options.moments = kUpdate.moment_count;
  return options;
}

// The optimiser's constants wait in shared memory, which leaves the registers to the product.
JAXDENSE_FORMULA OptimizerStep<float>& SharedStep() {
  static_assert(kSpec.mail_at + sizeof(OptimizerStep<float>) <= kSpec.of_warps_at);
  return *Shared<OptimizerStep<float>>(kSpec.mail_at);
}

// Ends the reduction of the gradients' squares.
JAXDENSE_FORMULA float ClipScale(const Buffers& buffers) {
  const float limit = ScalarAt<float>(buffers[kUpdate.clip_norm]);
  return limit / MaxOrNan(Sqrt(EndReduction<2>(Add{})), limit);
}

// Returns whether the step is finite. SharedStep() is ready after the block's next barrier.
JAXDENSE_FORMULA bool ReachVerdict(const Buffers& buffers, bool is_decayed) {
  if (!kUpdate.settings) return true;  // the launch only adds up parts
  float largest = 0;
  ForBounds(buffers, [&](float a, float dz) { largest = MaxOrNan(largest, MaxOrNan(a, dz)); });
  const bool is_keeper = Thread() == kThreads - 1;
  if (is_keeper) SharedStep() = OptimizerStep<float>(OptionsFrom(buffers), 0, is_decayed);
  if (kUpdate.only_measures) return true;
  if (kUpdate.clip_norm)
    BeginReduction<2>(ShareOf<kUpdate.square_count>(buffers.As<float>(kUpdate.squares), Add{}),
                      Add{});
  const bool is_finite =
      !__syncthreads_or(!IsBounded(largest, largest)) || IsEachPairBounded(buffers);
  if (kUpdate.clip_norm && is_keeper) SharedStep().ClipBy(ClipScale(buffers));
  if (kUpdate.step && Block() == 0 && Thread() == 0) Count(buffers, is_finite);
  return is_finite;
}

}  // namespace jaxdense::cuda
