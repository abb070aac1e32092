// A block that has had the whole batch has the whole gradient, and so steps the parameters itself.
#pragma once

#include "fused/verdict.h"

namespace jaxdense::cuda {

// Sets the moments on their way to the second-level cache.
JAXDENSE_FORMULA void PrefetchMoments(const Buffers& buffers) {
  ForNumbers<kUpdate.member_count>([&](auto index) {
    constexpr Member kMember = kUpdate.members[index.kValue];
    if (!kMember.moments) return;
    const float* const moments = buffers.As<float>(kMember.moments) + kMember.first_moment;
    for (int i = 32 * Thread(); i < kMember.rows * kMember.columns; i += 32 * kThreads) {
      JAXDENSE_FOR(k, kUpdate.moment_count) PrefetchLine(moments + k * kMember.moment_gap + i);
    }
  });
}

// Calls visit(step, gradient, {w and its moments}) for this thread's elements of every
// parameter, and with kStores writes those back. It loads a batch before it visits any.
template <bool kStores, class Visit>
JAXDENSE_FORMULA void ForElements(const Buffers& buffers, const OptimizerStep<float> (&steps)[2],
                                  const Visit& visit) {
  ForNumbers<kUpdate.member_count>([&](auto index) {
    constexpr Member kMember = kUpdate.members[index.kValue];
    constexpr int kSize = kMember.rows * kMember.columns, kArrays = 1 + kUpdate.moment_count;
    constexpr int kBatch = Min<int>(CeilDiv(kSize, kThreads), 16);
    float* const moments = buffers.As<float>(kMember.moments) + kMember.first_moment;
    float* const arrays[3] = {buffers.As<float>(kMember.w), moments, moments + kMember.moment_gap};
#pragma unroll 1
    for (int first = Thread(); first < kSize; first += kBatch * kThreads) {
      float gradients[kBatch] = {}, values[kBatch][3] = {};
      JAXDENSE_FOR(i, kBatch) {
        const int at = first + i * kThreads;
        if (at >= kSize) continue;
        gradients[i] = buffers.As<float>(kMember.parts)[at];
        JAXDENSE_FOR(k, kArrays) values[i][k] = arrays[k][at];
      }
      JAXDENSE_FOR(i, kBatch) {
        if (first + i * kThreads >= kSize) continue;
        visit(steps[kMember.action == Action::kDecayedStep], gradients[i], values[i]);
        JAXDENSE_FOR(k, kStores ? kArrays : 0) arrays[k][first + i * kThreads] = values[i][k];
      }
    }
  });
}

// Follows a barrier, behind which the gradients and the counters' copy are in global memory. No
// gradient is above `bound`.
JAXDENSE_FORMULA void StepAll(const Buffers& buffers, float bound) {
  OptimizerStep<float> steps[2] = {{OptionsFrom(buffers), 0, false},
                                   {OptionsFrom(buffers), 0, true}};
  bool is_finite = bound < GradientLimit(buffers);
  if (kUpdate.clip_norm) {
    float squares = 0;
    ForElements<false>(buffers, steps, [&](const auto& step, float gradient, float (&values)[3]) {
      gradient = step.terms().Apply(gradient, values[0]);
      squares += gradient * gradient;
    });
    BeginReduction<2>(squares, Add{});
    __syncthreads();
    const float scale = ClipScale(buffers);
    is_finite &= scale == scale;
    JAXDENSE_FOR(i, 2) steps[i].ClipBy(scale);
  }
  if (Thread() == 0) Count(buffers, is_finite);
  if (!is_finite) return;
  ForElements<true>(buffers, steps, [](const auto& step, float gradient, float (&values)[3]) {
    step.Apply(gradient, values[0], values[1], values[2]);
  });
}

}  // namespace jaxdense::cuda
