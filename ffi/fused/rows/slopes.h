// What both passes of a loss need: a row's statistics, and the gradient at one output.
#pragma once

#include "fused/loss_operands.h"
#include "fused/rows/vector.h"

namespace jaxdense::cuda {

inline constexpr bool kHasTargets = static_cast<bool>(kRows.inputs[1]);
inline constexpr bool kIsCategorical = kLayer.loss == LossKind::kCrossEntropy;

JAXDENSE_FORMULA float* StatisticsOf(const Buffers& buffers, uint32_t row) {
  return buffers.As<float>(kRows.statistics) + int64_t{row} * LossStatisticsFor(kHasTargets);
}

// Times the row's factor. An ignored row gives 0, whatever it holds.
JAXDENSE_FORMULA float Scaled(float value, float factor) {
  const float scaled = factor * value;
  return (kLayer.weights || kLayer.dtotal) && factor == 0 ? 0 : scaled;
}

JAXDENSE_FORMULA Curve<float> ElementTerm(const RowLoss<float>& row, float output, float target) {
  const Curve<float> term =
      ElementLoss(kLayer.loss, float(kLayer.delta), output, row.Smooth(target));
  return {term.value, Scaled(term.slope, row.factor)};
}

// The gradient of a row's cross-entropy. `top` is its largest output.
class EntropySlopes {
 public:
  JAXDENSE_FORMULA EntropySlopes(const RowLoss<float>& row, float top,
                                 const Categorical<float>& all)
      : all_(all),
        top_(top),
        factor_(row.factor),
        of_exponential_(Scaled(all.Slope(1.0f, 0.0f), factor_)),
        of_lift_(Scaled(all.Slope(0.0f, row.lift), factor_)) {}

  JAXDENSE_FORMULA float At(float output, float smooth_target) const {
    return Scaled(all_.Slope(Exp(output - top_), smooth_target), factor_);
  }

  // The same for a class that is not the label, in fewer instructions.
  JAXDENSE_FORMULA float AtOther(float output) const {
    // The bound drops a NaN, which an ignored row may hold. In any other, the factor has it too.
    const float slope = fminf(Exp(output - top_), 1) * of_exponential_;
    return kLayer.label_smoothing != 0 ? slope + of_lift_ : slope;
  }

 private:
  Categorical<float> all_;
  float top_, factor_, of_exponential_, of_lift_;
};

}  // namespace jaxdense::cuda
