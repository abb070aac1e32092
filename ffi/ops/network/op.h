// A chain of narrow layers in one call: the forward pass, or the loss and all its gradients.
// Operands and attributes carry their layer's number: w0, shift0, activation0, w1, ...
#pragma once

#include "ops/loss/op.h"
#include "ops/normalize/op.h"

namespace jaxdense {

inline constexpr int kMaxLayers = 16;

struct NetworkLayer {
  int64_t inputs, outputs;
  Buffer w;
  NormalizeOptions after;  // its shift is the product's bias
  bool measures;           // BatchNorm by the batch's own moments, which are then results
};

struct Network {
  int64_t groups, rows;
  DType real;  // of every floating operand but the targets
  int count;
  NetworkLayer layers[kMaxLayers];
  Buffer x;
  bool measures;  // in any layer, so that the whole batch must be one tile
};

struct NetworkArgs {
  Network network;
  Buffer y;

  static NetworkArgs Parse(Call& call);
};

struct LayerGradients {
  Buffer w, columns[kColumnSums];
};

struct NetworkGradientArgs {
  Network network;
  LossOptions loss;
  Buffer value;
  LayerGradients gradients[kMaxLayers];
  int64_t parts;
  Buffer scratch;  // all results one after another, for each part of the batch but the first

  static NetworkGradientArgs Parse(Call& call);
};

}  // namespace jaxdense
