// What the whole step decides: whether it is finite, and the global clip. Every block works that
// out for itself, so that none waits for another.
#pragma once

#include "fused/kernel.h"
#include "math/counters.h"
#include "math/optimizer.h"

namespace jaxdense::cuda {

inline constexpr int kMoments = kUpdate.moment_count;
inline constexpr bool kHasEma = static_cast<bool>(kUpdate.ema);
// What a parameter keeps beside itself: its moments, and then its running average.
inline constexpr int kKept = kMoments + kHasEma;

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

// On the gradient of a matrix, and on those of its layer's vectors.
JAXDENSE_FORMULA float BoundOf(float largest_a, float largest_dz) {
  return MaxOrNan(largest_a, 1) * largest_dz * kUpdate.batch;
}

// For the rare step in which the largest magnitude of all is too large to decide by.
JAXDENSE_FORMULA bool IsEachPairBelow(const Buffers& buffers, float limit) {
  bool is_below = true;
  ForBounds(buffers, [&](float a, float dz) {
    __syncthreads();
    BeginReduction<0>(a, Largest{});
    BeginReduction<1>(dz, Largest{});
    __syncthreads();
    is_below &= BoundOf(EndReduction<0>(Largest{}), EndReduction<1>(Largest{})) < limit;
  });
  return is_below;
}

// The twin of `_counted` in jaxdense/_train/update.py.
JAXDENSE_FORMULA void Count(const Buffers& buffers, bool is_finite) {
  const int32_t* const before = buffers.As<int32_t>(kUpdate.counters);
  const int32_t step = NextStep(before[0]);
  *buffers.As<int32_t>(kUpdate.step) = step;
  *buffers.As<int32_t>(kUpdate.skipped) = NextSkipped(before[1], step, is_finite);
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
  options.ema = buffers.AsBuffer(kUpdate.ema);
  options.step = counter(0, DType::kS32);
  options.skipped = counter(1, DType::kS32);
  options.loss_scale = counter(2, DType::kF32);
  options.moments = kMoments;
  options.nesterov = kUpdate.nesterov;
  return options;
}

JAXDENSE_FORMULA float GradientLimit(const Buffers& buffers) {
  if (kUpdate.limit) return ScalarAt<float>(buffers[kUpdate.limit]);
  return GradientLimit(OptionsFrom(buffers), 0);
}

// The optimiser's constants wait in shared memory, which leaves the registers to the product.
JAXDENSE_FORMULA OptimizerStep<float>& SharedStep() {
  static_assert(kSpec.mail_at + sizeof(OptimizerStep<float>) <= kSpec.of_warps_at);
  return *Shared<OptimizerStep<float>>(kSpec.mail_at);
}

// Ends the reduction of the gradients' squares. It is NaN if they overflow.
JAXDENSE_FORMULA float ClipScale(const Buffers& buffers) {
  const float limit = ScalarAt<float>(buffers[kUpdate.clip_norm]),
              norm = Sqrt(EndReduction<2>(Add{}));
  return (norm <= limit ? 1 : limit / norm) + norm * 0;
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
  // Few steps come near either threshold, so one thread works the limit out, and one barrier does.
  constexpr float kUsual = 0x1p56f;
  const bool is_unusual = !(BoundOf(largest, largest) < kUsual) ||
                          (Thread() == kThreads - 1 - kWarp && GradientLimit(buffers) < kUsual);
  bool is_finite =
      !__syncthreads_or(is_unusual) || IsEachPairBelow(buffers, GradientLimit(buffers));
  if (kUpdate.clip_norm) {
    const float scale = ClipScale(buffers);
    is_finite &= scale == scale;
    if (is_keeper) SharedStep().ClipBy(scale);
  }
  if (kUpdate.step && Block() == 0 && Thread() == 0) Count(buffers, is_finite);
  return is_finite;
}

}  // namespace jaxdense::cuda
