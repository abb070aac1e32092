// What the kernels that hold a loss share. `kSpec.layer` describes it.
#pragma once

#include "fused/kernel.h"
#include "math/loss.h"

namespace jaxdense::cuda {

inline constexpr LayerSpec kLoss = kSpec.layer;

// A row's largest output, the sums of its `ExpTerms`, and the sum of its targets.
struct Softmax {
  float top = kLowest;
  Pair<float> exp_sums{};
  float total_target = kLoss.labels ? 1 : 0;

  JAXDENSE_FORMULA void Include(bool is_live, float output, float target) {
    const float shifted = is_live ? output - top : -kInfinity<float>;
    exp_sums = exp_sums + ExpTerms(shifted, Exp(shifted));
    if (!kLoss.labels && is_live) total_target += target;
  }

  // Adds up what runs of kLanes have included.
  template <int kLanes>
  JAXDENSE_FORMULA void Gather() {
    exp_sums = {AcrossLanes<1, kLanes>(exp_sums.first), AcrossLanes<1, kLanes>(exp_sums.second)};
    if (!kLoss.labels) total_target = AcrossLanes<1, kLanes>(total_target);
  }
};

JAXDENSE_FORMULA LossOptions LossOptionsFrom(const Buffers& buffers) {
  return {kLoss.loss,
          kLoss.label_smoothing,
          kLoss.delta,
          kLoss.loss_factor,
          buffers.AsBuffer(kLoss.labels),
          buffers.AsBuffer(kLoss.targets),
          buffers.AsBuffer(kLoss.weights),
          buffers.AsBuffer(kLoss.dtotal)};
}

JAXDENSE_FORMULA float LossScaleFrom(const Buffers& buffers) {
  return ScalarOr<float>(buffers.AsBuffer(kLoss.loss_scale), 0, 1);
}

JAXDENSE_FORMULA void CopyCounters(const Buffers& buffers) {
  if (Block() != 0 || Thread() != kThreads - 1) return;
  const int32_t step = *buffers.As<int32_t>(kLoss.step),
                skipped = *buffers.As<int32_t>(kLoss.skipped),
                loss_scale = BitCast<int32_t>(LossScaleFrom(buffers));
  int32_t* const counters = buffers.As<int32_t>(kLoss.counters);
  counters[0] = step, counters[1] = skipped, counters[2] = loss_scale;
}

}  // namespace jaxdense::cuda
