// Options that several ops share.
#pragma once

#include "common/buffer.h"
#include "common/kinds.h"

namespace jaxdense {

class Call;

struct ActivationOptions {
  Activation kind;
  double coefficient;

  static ActivationOptions Parse(Call& call, const char* suffix = "");
};

struct DropoutOptions {
  Buffer seed;       // two words; absent if nothing is dropped
  Buffer first_row;  // the number of the group's first row in the whole batch; 0 if absent
  uint32_t stream;   // the block's position
  double rate;

  static DropoutOptions Parse(Call& call, const char* suffix = "");
};

// The positions in the operand "settings". SGD's momentum is b1.
// A negative clip value is none.
enum Setting { kLearningRate, kL1, kL2, kWeightDecay, kClipValue, kB1, kB2, kEps, kSettings };

// The numbers are operands, so that changing one compiles nothing.
struct OptimizerOptions {
  Buffer settings;
  Buffer learning_rate;  // a schedule's value, which takes the place of the setting
  Buffer lr_scale;
  Buffer loss_scale;     // gradients are divided by it first
  Buffer clip_scale;     // and multiplied by this last
  Buffer step, skipped;  // their difference counts the steps applied so far
  Buffer finite;         // false leaves everything as it is
  int moments;           // 2 for Adam, 1 for SGD with momentum, else 0
  bool nesterov;
  Buffer ema;  // the decay of each parameter's running average, which follows its moments

  // Of a parameter's buffer `moments`.
  JAXDENSE_INLINE int rows() const { return moments + static_cast<bool>(ema); }

  template <class Real>
  JAXDENSE_INLINE Real Get(Setting setting, int64_t group) const {
    return ScalarAt<Real>(settings[group] + setting);
  }
  // Only what shapes a gradient before the global clip.
  static OptimizerOptions ParseGradientTerms(Call& call);
  // All but what belongs to the step.
  static OptimizerOptions ParseSettings(Call& call);
  static OptimizerOptions Parse(Call& call);
};

}  // namespace jaxdense
