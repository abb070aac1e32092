// A chain of narrow layers in one call: the forward pass, or both passes.
// Operands and attributes carry their layer's number: w0, bias0, activation0, w1, ...
#pragma once

#include "ops/loss/op.h"
#include "ops/normalize/op.h"

namespace jaxdense {

inline constexpr int kMaxLayers = 16;

struct NetworkLayer {
  int64_t inputs, outputs;
  Buffer w;
  NormalizeOptions after;
  bool measures;  // BatchNorm by the batch's own statistics, which are then results
  // `Link` in jaxdense/_kernels/layers.py has these terms. `adds` is the layer that has kept, or
  // -1.
  int adds;
  bool keeps, gates;

  JAXDENSE_INLINE bool is_on_stream() const { return adds >= 0 || keeps; }
};

struct Network {
  int64_t groups, rows;
  DType real;  // of every floating operand but the targets
  int count;
  NetworkLayer layers[kMaxLayers];
  Buffer x;
  Buffer dx;      // a result of both passes, if it is asked for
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
  Buffer dy;  // the outputs' gradient, or else it comes from the loss, whose sum is `value`
  LossOptions loss;
  Buffer value;
  LayerGradients gradients[kMaxLayers];
  int64_t parts;
  Buffer scratch;  // the loss and the gradients, for each part of the batch but the first

  static NetworkGradientArgs Parse(Call& call);
};

}  // namespace jaxdense
