// One optimiser step for one element. The formulas are Optax's sgd and adamw.
#pragma once

#include "common/options.h"
#include "math/platform.h"

namespace jaxdense::JAXDENSE_TARGET {

JAXDENSE_FORMULA bool IsSkipped(const OptimizerOptions& options, int64_t group) {
  return !*options.finite[group].as<bool>();
}

// From one of a parameter's moments to the next.
JAXDENSE_FORMULA int64_t MomentGap(const Buffer& moments, const OptimizerOptions& options) {
  const int rows = options.rows();
  return rows == 3 ? moments.size / 3 : rows == 2 ? moments.size / 2 : 0;
}

template <class Real>
JAXDENSE_FORMULA Real ClipValue(const OptimizerOptions& options, int64_t group) {
  const Real value = options.Get<Real>(kClipValue, group);
  return value < 0 ? kInfinity<Real> : value;
}

// For float32 parameters. The twin of `Limit.value` in jaxdense/_kernels/update.py.
JAXDENSE_FORMULA float GradientLimit(const OptimizerOptions& options, int64_t group) {
  const auto get = [&](Setting setting) { return options.Get<float>(setting, group); };
  const float rate = Abs(ScalarOr(options.learning_rate, group, get(kLearningRate)) *
                         ScalarOr<float>(options.lr_scale, group, 1));
  const float room =
      options.moments == 2 ? 0x1p63f : Max(1 - get(kB1), 0x1p-24f) * Min(0x1p127f, 0x1p112f / rate);
  const float others =
      rate * (1 + get(kWeightDecay)) + get(kL1) + get(kL2) + get(kB1) + get(kB2) + get(kEps);
  const float scale = ScalarOr<float>(options.loss_scale, group, 1),
              clamp = ClipValue<float>(options, group);
  if (!(Abs(others) < 0x1p32f && clamp > 0 && scale > 0)) return 0;
  return clamp < room ? kInfinity<float> : room * scale;
}

// What shapes a gradient before the global clip: the loss scale, L1, L2 and the clamp.
template <class Real>
class GradientTerms {
 public:
  JAXDENSE_FORMULA GradientTerms(const OptimizerOptions& options, int64_t group, bool decayed)
      : unscale_(1 / ScalarOr<Real>(options.loss_scale, group, 1)),
        l1_(decayed ? options.Get<Real>(kL1, group) : 0),
        twice_l2_(decayed ? 2 * options.Get<Real>(kL2, group) : 0),
        limit_(ClipValue<Real>(options, group)),
        plain_(l1_ == 0 && twice_l2_ == 0 && limit_ == kInfinity<Real>) {}

  JAXDENSE_FORMULA bool only_unscales() const { return plain_; }

  template <bool kOnlyUnscales = false, class V>
  JAXDENSE_FORMULA V Apply(V gradient, V w) const {
    gradient *= unscale_;
    if (kOnlyUnscales || plain_) return gradient;
    gradient += (w > 0 ? Splat<V>(l1_) : w < 0 ? Splat<V>(-l1_) : V{}) + twice_l2_ * w;
    return gradient > limit_ ? Splat<V>(limit_) : gradient < -limit_ ? Splat<V>(-limit_) : gradient;
  }

 private:
  Real unscale_, l1_, twice_l2_, limit_;
  bool plain_;
};

template <class Real>
class OptimizerStep {
 public:
  JAXDENSE_FORMULA OptimizerStep(const OptimizerOptions& options, int64_t group, bool decayed)
      : terms_(options, group, decayed),
        moments_(options.moments),
        nesterov_(options.nesterov),
        has_ema_(options.ema),
        ema_(ScalarOr<Real>(options.ema, group, 0)),
        rate_(ScalarOr(options.learning_rate, group, options.Get<Real>(kLearningRate, group)) *
              ScalarOr<Real>(options.lr_scale, group, 1)),
        decay_(decayed ? options.Get<Real>(kWeightDecay, group) : 0),
        clip_scale_(ScalarOr<Real>(options.clip_scale, group, 1)),
        b1_(options.Get<Real>(kB1, group)),
        b2_(options.Get<Real>(kB2, group)),
        eps_(options.Get<Real>(kEps, group)) {
    if (moments_ < 2) return;
    // A decay that has been rounded to 1 would divide by 0. Below this eps, a gradient whose square
    // underflows would make a huge step.
    constexpr bool kIsWide = sizeof(Real) == 8;
    constexpr Real kBelowOne = 1 - (kIsWide ? 0x1p-53 : 0x1p-24),
                   kLeastEps = kIsWide ? 0x1p-506 : 0x1p-58;
    b1_ = Min(b1_, kBelowOne), b2_ = Min(b2_, kBelowOne), eps_ = Max(eps_, kLeastEps);
    const int32_t applied =
        *options.step[group].as<int32_t>() - *options.skipped[group].as<int32_t>();
    const Real count = Real(Max(applied, 0)) + 1;
    // 1 - b^count, without the cancellation that costs float32 three digits in the first steps.
    debias1_ = -1 / Expm1(count * Log(b1_));
    debias2_ = -1 / Expm1(count * Log(b2_));
  }

  // For a copy from memory, whose kind the compiler cannot see.
  JAXDENSE_FORMULA void SetKind(int moments, bool nesterov) {
    moments_ = moments, nesterov_ = nesterov;
  }
  JAXDENSE_FORMULA void ClipBy(Real scale) { clip_scale_ = scale; }
  JAXDENSE_FORMULA const GradientTerms<Real>& terms() const { return terms_; }
  JAXDENSE_FORMULA int moments() const { return moments_; }
  JAXDENSE_FORMULA bool has_ema() const { return has_ema_; }
  JAXDENSE_FORMULA bool IsPlainAdam() const { return moments_ == 2 && terms_.only_unscales(); }

  // `first` is Adam's first moment or SGD's velocity. Moments that do not exist are left alone.
  // A caller that knows IsPlainAdam() says so, and gets code without branches.
  template <bool kPlainAdam = false, class V>
  JAXDENSE_FORMULA void Apply(V gradient, V& w, V& first, V& second) const {
    ApplyShaped<kPlainAdam>(terms_.template Apply<kPlainAdam>(gradient, w), w, first, second);
  }

  // The same for a gradient that has been through terms().
  template <bool kPlainAdam = false, class V>
  JAXDENSE_FORMULA void ApplyShaped(V gradient, V& w, V& first, V& second) const {
    gradient *= clip_scale_;
    V direction = gradient;
    if (kPlainAdam || moments_ == 2) {
      first = b1_ * first + (1 - b1_) * gradient;
      second = b2_ * second + (1 - b2_) * (gradient * gradient);
      direction = Quotient(first * debias1_, Sqrt(second * debias2_) + eps_);
    } else if (moments_ == 1) {
      first = gradient + b1_ * first;
      direction = nesterov_ ? gradient + b1_ * first : first;
    }
    w -= rate_ * (direction + decay_ * w);
  }

  // The running average after a step to `w`.
  template <class V>
  JAXDENSE_FORMULA V Averaged(V average, V w) const {
    return w + ema_ * (average - w);
  }

 private:
  GradientTerms<Real> terms_;
  int moments_;
  bool nesterov_, has_ema_;
  Real ema_, rate_, decay_, clip_scale_, b1_, b2_, eps_;
  Real debias1_ = 1, debias2_ = 1;
};

}  // namespace jaxdense::JAXDENSE_TARGET
