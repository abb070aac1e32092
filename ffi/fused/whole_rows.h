// Inference for a few rows. Such a call is all latency, so it needs no tensor cores.
//
// A block takes one row through several layers, and keeps it in shared memory. If the last of them
// is large, each block forms only a slice of its columns, and repeats the small layers before it.
// A norm over those columns is then left to the next launch, as a first layer without weights.
#pragma once

#include "fused/kernel.h"
#include "math/norm.h"

namespace jaxdense::cuda {

inline constexpr ChainSpec kChain = kSpec.chain;

JAXDENSE_INLINE constexpr int PowerOfTwo(int at_least) {
  return at_least <= 1 ? 1 : 2 * PowerOfTwo((at_least + 1) / 2);
}

JAXDENSE_FORMULA int64_t Row() { return Block() / kChain.slices; }

// This block's columns of a layer. Once they are summed, a thread owns every so-manyth.
template <int kIndex>
struct Slice {
  static constexpr LayerSpec kLayer = kChain.layers[kIndex];
  static constexpr bool kIsLast = kIndex + 1 == kChain.layer_count;
  static constexpr int kWidth = kIsLast ? kChain.slice_columns : kLayer.columns;
  static constexpr int kEach = CeilDiv(kWidth, kThreads);

  static JAXDENSE_FORMULA int First() { return kIsLast ? Block() % kChain.slices * kWidth : 0; }

  // Calls visit(its number in this thread, column).
  template <class Visit>
  static JAXDENSE_FORMULA void ForColumns(const Visit& visit) {
    JAXDENSE_FOR(i, kEach) {
      const int own = Thread() + i * kThreads;
      if (own < kWidth && First() + own < kLayer.columns) visit(i, First() + own);
    }
  }
};

// The sum of this thread's column, if it has one. On the way a thread owns four columns and every
// so-manyth row of the weights. The first of those arrive while write_row() makes the input.
template <int kDepth, int kColumns, int kWidth, class WriteRow>
JAXDENSE_FORMULA float RowTimes(const float* w, int first_column, const WriteRow& write_row) {
  constexpr int kAcross = PowerOfTwo(CeilDiv(kWidth, 4)), kTeams = kThreads / kAcross;
  constexpr int kLanes = Min(kAcross, kWarp), kParts = kThreads / Max(kAcross, kWarp);
  constexpr int kSteps = CeilDiv(kDepth, kTeams), kEarly = Min(kSteps, 16);
  const int column = Thread() % kAcross * 4, team = Thread() / kAcross;
  const auto weights_of = [&](int step) {
    const int depth =
        kDepth % kTeams ? Min(step * kTeams + team, kDepth - 1) : step * kTeams + team;
    return LoadQuad<kColumns, kColumns % (4 * kAcross) == 0>(ViewOf(w + depth * kColumns),
                                                             first_column + column);
  };
  Quad<float> early[kEarly], sums{};
  const auto add = [&](int step, const Quad<float>& weights) {
    if (kDepth % kTeams && step * kTeams + team >= kDepth) return;
    const float input = Shared(0)[step * kTeams + team];
    JAXDENSE_FOR(i, 4) sums[i] += input * RoundedTo(kType, weights[i]);
  };
  JAXDENSE_FOR(step, kEarly) early[step] = weights_of(step);
  write_row();
  __syncthreads();
  JAXDENSE_FOR(step, kEarly) add(step, early[step]);
#pragma unroll 16
  for (int step = kEarly; step < kSteps; ++step) add(step, weights_of(step));

  JAXDENSE_FOR(i, 4) sums[i] = AcrossLanes<kLanes, kWarp>(sums[i]);
  float* const parts = Shared(kSpec.column_sums_at);
  if (Lane() < kLanes)
    StoreWhole(ViewOf(parts + Thread() / Max(kAcross, kWarp) * 4 * kAcross + column), sums);
  __syncthreads();
  float sum = 0;
  JAXDENSE_FOR(part, kParts) sum += Thread() < kWidth ? parts[part * 4 * kAcross + Thread()] : 0;
  return sum;
}

template <int kReduction, class Columns, class Term>
JAXDENSE_FORMULA float MeanOfRow(const Term& term) {
  float sum = 0;
  Columns::ForColumns([&](int i, int) { sum += term(i); });
  BeginReduction<kReduction>(sum, Add{});
  __syncthreads();
  return EndReduction<kReduction>(Add{}) * float(1.0 / Columns::kLayer.columns);
}

// A thread's constants for its columns, and what they make of the sums.
template <class Columns>
class RowFinish {
 public:
  JAXDENSE_FORMULA explicit RowFinish(const Buffers& buffers) {
    Columns::ForColumns([&](int i, int column) {
      const auto own = [&](Slot vector, float otherwise) {
        return vector ? buffers.As<float>(vector)[column] : otherwise;
      };
      bias_[i] = own(kLayer.bias, 0) - own(kLayer.mean, 0);
      norm_w_[i] = own(kLayer.norm_w, 1), norm_b_[i] = own(kLayer.norm_b, 0);
      if (kLayer.var) norm_w_[i] *= InverseDeviation(own(kLayer.var, 1), kLayer.eps);
    });
  }

  JAXDENSE_FORMULA void Apply(float (&h)[Columns::kEach]) const {
    JAXDENSE_FOR(i, Columns::kEach)
      h[i] = (kLayer.norm == Norm::kNone ? h[i] : RoundedTo(kType, h[i])) + bias_[i];
    float mean = 0, factor = 1;
    if (kLayer.norm == Norm::kLayer) {
      // The second mean is the first one's rounding error, which the norm would magnify.
      mean = MeanOfRow<0, Columns>([&](int i) { return h[i]; });
      mean += MeanOfRow<2, Columns>([&](int i) { return h[i] - mean; });
    }
    if (kLayer.norm == Norm::kLayer || kLayer.norm == Norm::kRms) {
      const auto square = [&](int i) { return (h[i] - mean) * (h[i] - mean); };
      factor = InverseDeviation(MeanOfRow<1, Columns>(square), kLayer.eps);
    }
    JAXDENSE_FOR(i, Columns::kEach) {
      h[i] = Activate(ActivationTag<kLayer.activation>{},
                      (h[i] - mean) * factor * norm_w_[i] + norm_b_[i], float(kLayer.coefficient));
    }
  }

 private:
  static constexpr LayerSpec kLayer = Columns::kLayer;
  float bias_[Columns::kEach] = {}, norm_w_[Columns::kEach] = {}, norm_b_[Columns::kEach] = {};
};

template <int kIndex, class WriteRow>
JAXDENSE_FORMULA void RunFrom(const Buffers& buffers, const WriteRow& write_row) {
  using Columns = Slice<kIndex>;
  constexpr LayerSpec kLayer = Columns::kLayer;
  const RowFinish<Columns> finish(buffers);
  float h[Columns::kEach] = {};
  if constexpr (static_cast<bool>(kLayer.w)) {
    h[0] = RowTimes<kLayer.depth, kLayer.columns, Columns::kWidth>(buffers.As<float>(kLayer.w),
                                                                   Columns::First(), write_row);
  } else {
    const float* const sums = buffers.As<float>(kChain.x) + Row() * kLayer.columns;
    Columns::ForColumns([&](int i, int column) { h[i] = sums[column]; });
  }
  if constexpr (Columns::kIsLast) {
    if (!kChain.leaves_sums) finish.Apply(h);
    const View y = buffers[kChain.y] + Row() * kLayer.columns;
    Columns::ForColumns([&](int i, int column) { StoreOne(y, column, h[i]); });
  } else {
    RunFrom<kIndex + 1>(buffers, [&] {
      finish.Apply(h);
      Columns::ForColumns([&](int i, int column) { Shared(0)[column] = RoundedTo(kType, h[i]); });
    });
  }
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  RunFrom<0>(buffers, [&] {
    constexpr int kInputs = kChain.layers[0].depth;
    for (int i = Thread(); i < kInputs; i += kThreads)
      Shared(0)[i] = LoadOne<float>(buffers[kChain.x], Row() * kInputs + i);
  });
}

}  // namespace jaxdense::cuda
