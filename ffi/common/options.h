// Options that several ops share. The order of each enumeration is that of its names in options.cc.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

class Call;

enum class Activation : int32_t {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kSigmoid,
  kTanh,
  kSilu,
  kMish,
  kGelu,
};

struct ActivationOptions {
  Activation kind;
  double negative_slope;

  static ActivationOptions Parse(Call& call, const char* suffix = "");
};

struct DropoutOptions {
  Buffer seed;       // two words; absent if nothing is dropped
  Buffer first_row;  // the number of the group's first row in the whole batch; 0 if absent
  uint32_t stream;   // the block's position
  double rate;

  static DropoutOptions Parse(Call& call, const char* suffix = "");
};

// The numeric settings are scalar operands, so that changing one compiles nothing.
struct OptimizerOptions {
  Buffer learning_rate, lr_scale;
  Buffer b1, b2, eps;  // Adam has all three, SGD with momentum only b1, plain SGD none
  Buffer l1, l2, weight_decay, clip_value;
  Buffer loss_scale;     // gradients are divided by it first
  Buffer clip_scale;     // and multiplied by this last
  Buffer step, skipped;  // their difference counts the steps applied so far
  Buffer finite;         // false leaves everything as it is
  bool nesterov;

  JAXDENSE_INLINE int moments() const { return b2 ? 2 : b1 ? 1 : 0; }
  // Only what shapes a gradient before the global clip.
  static OptimizerOptions ParseGradientTerms(Call& call);
  static OptimizerOptions Parse(Call& call);
};

}  // namespace jaxdense
