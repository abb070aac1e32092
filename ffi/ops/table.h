// Every FFI target, as X(name, arguments). The modules and the kernel declarations expand this.
#pragma once

#include "ops/combine/op.h"
#include "ops/conv/op.h"
#include "ops/counters/op.h"
#include "ops/finite/op.h"
#include "ops/frequencies/op.h"
#include "ops/gate/op.h"
#include "ops/generated/idle.h"
#include "ops/generated/op.h"
#include "ops/hash_grid/op.h"
#include "ops/loss/op.h"
#include "ops/lrn/op.h"
#include "ops/network/op.h"
#include "ops/normalize/op.h"
#include "ops/pool/op.h"
#include "ops/product/op.h"
#include "ops/recurrence/op.h"
#include "ops/softmax/op.h"
#include "ops/statistics/op.h"
#include "ops/update/op.h"

#define JAXDENSE_TARGETS(X)                      \
  X(combine, CombineArgs)                        \
  X(conv, ConvArgs)                              \
  X(conv_data, ConvDataArgs)                     \
  X(conv_filter, ConvFilterArgs)                 \
  X(finite, FiniteArgs)                          \
  X(frequencies, FrequenciesArgs)                \
  X(gradient_norm, GradientNormArgs)             \
  X(hash_grid, HashGridArgs)                     \
  X(hash_grid_backward, HashGridBackwardArgs)    \
  X(loss, LossArgs)                              \
  X(lrn, LrnArgs)                                \
  X(lrn_backward, LrnBackwardArgs)               \
  X(statistics, StatisticsArgs)                  \
  X(statistics_backward, StatisticsBackwardArgs) \
  X(normalize, NormalizeArgs)                    \
  X(normalize_backward, NormalizeBackwardArgs)   \
  X(pool, PoolArgs)                              \
  X(pool_backward, PoolBackwardArgs)             \
  X(product, ProductArgs)                        \
  X(product_update, ProductUpdateArgs)           \
  X(recurrence, RecurrenceArgs)                  \
  X(recurrence_backward, RecurrenceBackwardArgs) \
  X(softmax, SoftmaxArgs)                        \
  X(softmax_backward, SoftmaxBackwardArgs)       \
  X(update, UpdateArgs)

#define JAXDENSE_CUDA_TARGETS(X) \
  JAXDENSE_TARGETS(X)            \
  X(generated, GeneratedArgs)    \
  X(idle, IdleArgs)

#define JAXDENSE_CPU_TARGETS(X)      \
  JAXDENSE_TARGETS(X)                \
  X(count, CountArgs)                \
  X(fold_in, FoldInArgs)             \
  X(gate, GateArgs)                  \
  X(gate_backward, GateBackwardArgs) \
  X(network, NetworkArgs)            \
  X(network_gradient, NetworkGradientArgs)
