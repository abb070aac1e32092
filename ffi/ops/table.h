// Every FFI target, as X(name, arguments). The modules and the kernel declarations expand this.
#pragma once

#include "ops/combine/op.h"
#include "ops/finite/op.h"
#include "ops/loss/op.h"
#include "ops/moments/op.h"
#include "ops/network/op.h"
#include "ops/normalize/op.h"
#include "ops/product/op.h"
#include "ops/softmax/op.h"
#include "ops/update/op.h"

#define JAXDENSE_TARGETS(X)                     \
  X(combine, CombineArgs)                       \
  X(finite, FiniteArgs)                         \
  X(gradient_norm, GradientNormArgs)            \
  X(loss, LossArgs)                             \
  X(moments, MomentsArgs)                       \
  X(moments_backward, MomentsBackwardArgs)      \
  X(normalize, NormalizeArgs)                   \
  X(normalize_backward, NormalizeBackwardArgs)  \
  X(product, ProductArgs)                       \
  X(product_update, ProductUpdateArgs)          \
  X(softmax, SoftmaxArgs)                       \
  X(softmax_backward, SoftmaxBackwardArgs)      \
  X(update, UpdateArgs)

#define JAXDENSE_CPU_TARGETS(X) \
 JAXDENSE_TARGETS(X) \
 X(network, NetworkArgs) \
 X(network_gradient, NetworkGradientArgs)
