// Inference through a whole small network in one launch, for a few rows. Such a call is all
// latency, so it needs no tensor cores.
//
// A block takes one row through every layer, and keeps it in shared memory. In a layer's product a
// thread owns four columns and every so-manyth row of the weights. Afterwards it owns one column.
#pragma once

#include "fused/kernel.h"
#include "math/norm.h"

namespace jaxdense::cuda {

inline constexpr ChainSpec kChain = kSpec.chain;

JAXDENSE_INLINE constexpr int PowerOfTwo(int at_least) {
  return at_least <= 1 ? 1 : 2 * PowerOfTwo((at_least + 1) / 2);
}

// The sum of this thread's column, if it has one.
template <int kDepth, int kColumns>
JAXDENSE_FORMULA float RowTimes(View w) {
  constexpr int kAcross = PowerOfTwo(CeilDiv(kColumns, 4)), kTeams = kThreads / kAcross;
  constexpr int kLanes = Min(kAcross, kWarp), kParts = kThreads / Max(kAcross, kWarp);
  const int column = Thread() % kAcross * 4, team = Thread() / kAcross;
  Quad<float> sums{};
#pragma unroll 16
  for (int first = 0; first < kDepth; first += kTeams) {
    const int depth = first + team;
    const bool is_inside = kDepth % kTeams == 0 || depth < kDepth;
    const auto weights =
        LoadQuad<kColumns, 4 * kAcross == kColumns>(w + (is_inside ? depth : 0) * kColumns, column);
    const float input = Shared(0)[is_inside ? depth : 0];
    JAXDENSE_FOR(i, 4) sums[i] += is_inside ? input * RoundedTo(kType, weights[i]) : 0;
  }
  JAXDENSE_FOR(i, 4) sums[i] = AcrossLanes<kLanes, kWarp>(sums[i]);
  float* const parts = Shared(kSpec.column_sums_at);
  if (Lane() < kLanes)
    StoreWhole(ViewOf(parts + Thread() / Max(kAcross, kWarp) * 4 * kAcross + column), sums);
  __syncthreads();
  float sum = 0;
  JAXDENSE_FOR(part, kParts) sum += Thread() < kColumns ? parts[part * 4 * kAcross + Thread()] : 0;
  return sum;
}

template <int kReduction, int kColumns>
JAXDENSE_FORMULA float MeanOfRow(float value) {
  BeginReduction<kReduction>(Thread() < kColumns ? value : 0, Add{});
  __syncthreads();
  return EndReduction<kReduction>(Add{}) * float(1.0 / kColumns);
}

template <int kIndex>
JAXDENSE_FORMULA void RunFrom(const Buffers& buffers) {
  constexpr LayerSpec kLayer = kChain.layers[kIndex];
  const bool has_column = Thread() < kLayer.columns;
  const auto own = [&](Slot vector, float otherwise) {
    return vector && has_column ? buffers.As<float>(vector)[Thread()] : otherwise;
  };
  const float shift = own(kLayer.shift, 0), scale = own(kLayer.scale, 1),
              bias = own(kLayer.bias, 0);
  const float mean = own(kLayer.mean, 0), variance = own(kLayer.var, 1);
  __syncthreads();  // the row is in shared memory

  float h = RowTimes<kLayer.depth, kLayer.columns>(buffers[kLayer.w]);
  h = (kLayer.norm == Norm::kNone ? h : RoundedTo(kType, h)) + shift;
  if (kLayer.norm == Norm::kColumns) {
    h = (h - mean) * InverseDeviation(variance, kLayer.eps);
  } else if (kLayer.norm != Norm::kNone) {
    if (kLayer.norm == Norm::kLayer) h -= MeanOfRow<0, kLayer.columns>(h);
    h *= InverseDeviation(MeanOfRow<1, kLayer.columns>(h * h), kLayer.eps);
  }
  h = Activate(ActivationTag<kLayer.activation>{}, h * scale + bias, float(kLayer.negative_slope));

  if constexpr (kIndex + 1 < kChain.layer_count) {
    if (has_column) Shared(0)[Thread()] = RoundedTo(kType, h);
    RunFrom<kIndex + 1>(buffers);
  } else if (has_column) {
    StoreOne(buffers[kChain.y], int64_t{Block()} * kLayer.columns + Thread(), h);
  }
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  constexpr int kInputs = kChain.layers[0].depth;
  for (int i = Thread(); i < kInputs; i += kThreads)
    Shared(0)[i] = LoadOne<float>(buffers[kChain.x], int64_t{Block()} * kInputs + i);
  RunFrom<0>(buffers);
}

}  // namespace jaxdense::cuda
