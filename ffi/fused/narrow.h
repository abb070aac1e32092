// A whole narrow network: the forward pass, or both passes.
//
// A block keeps all weights in shared memory, and takes tiles of the batch in turn. Each of its
// first warps carries sixteen rows through every layer in its registers, and back again, without
// waiting for another. On the way it leaves each layer's input and dz in shared memory. Then all
// warps form the weights' gradients from those. A later launch adds up the blocks' parts.
#pragma once

#include "fused/narrow/gradients.h"
#include "fused/narrow/head.h"
#include "fused/narrow/step.h"

namespace jaxdense::cuda {

// What a residual has kept: its values on the way there, and their gradient on the way back.
template <class Values, class Enclosing>
struct Stream {
  Values values;
  Enclosing enclosing;

  template <bool kIsClosed>
  JAXDENSE_FORMULA auto& Outer() {
    if constexpr (kIsClosed) {
      return enclosing;
    } else {
      return *this;
    }
  }
};

// One warp's way through the layers.
class Journey {
 public:
  JAXDENSE_FORMULA explicit Journey(const Buffers& buffers)
      : buffers_(buffers), loss_scale_(LossScaleFrom(buffers)) {
    ForNumbers<kChain.layer_count>([&](auto index) {
      constexpr LayerSpec kLayer = kChain.layers[index.kValue];
      if (kLayer.seed) seed_ = AtStep(buffers, kLayer.step, *buffers.As<Seed>(kLayer.seed));
    });
  }

  JAXDENSE_FORMULA void Take(const Strip<kInputs>& x, Rows rows) {
    Stream<int, int> none{};
    From<0>(x, none, rows, Head(buffers_, rows));
  }

  JAXDENSE_FORMULA float loss() const { return loss_; }

 private:
  // Returns the gradient of the inputs, if there is a backward pass and a use for it. `stream` is
  // the innermost open residual's.
  template <int kIndex, class Inputs, class Open>
  JAXDENSE_FORMULA Inputs From(Inputs inputs, Open& stream, Rows rows, const Head& head) {
    if constexpr (kChain.layers[Min(kIndex + 1, kChain.layer_count)].gates) {
      NarrowLayer<kIndex> side;
      NarrowLayer<kIndex + 1> gate;
      const auto factors = side.Finish(buffers_, side.Sums(inputs), rows, seed_);
      auto y = gate.Finish(buffers_, gate.Sums(inputs), rows, seed_);
      JAXDENSE_FOR(n, y.kSquares) y[n] = Times(y[n], factors[n]);
      auto g = From<kIndex + 2>(y, stream, rows, head);
      if constexpr (kGoesBack) {
        JAXDENSE_FOR(n, g.kSquares) {
          y[n] = Times(g[n], gate.RecalledResult(n));
          g[n] = Times(g[n], side.RecalledResult(n));
        }
        Back<kIndex>(side, side.Backward(y), inputs);
        Back<kIndex>(gate, gate.Backward(g), inputs);
      }
    } else if constexpr (kIndex < kChain.layer_count) {
      constexpr LayerSpec kLayer = kChain.layers[kIndex];
      NarrowLayer<kIndex> layer;
      auto z = layer.Sums(inputs, stream.values);
      auto& outer = stream.template Outer<kLayer.adds>();
      Stream<decltype(z), decltype(outer)> kept{z, outer};
      auto g = layer.Finish(buffers_, z, rows, seed_);
      if constexpr (kLayer.keeps) {
        g = From<kIndex + 1>(g, kept, rows, head);
      } else {
        g = From<kIndex + 1>(g, outer, rows, head);
      }
      if constexpr (kGoesBack) {
        const auto dz = layer.Backward(g, kept.values, stream.values);
        Back<kIndex>(layer, dz, inputs);
      }
    } else if constexpr (kGoesBack) {
      loss_ += head.Turn(inputs, loss_scale_);
      __syncwarp();  // the lanes read each other's stores from here on
    } else {
      rows.Store(buffers_[kChain.y], inputs);
    }
    if (kIndex == 0 && kNarrow.dx) rows.Store(buffers_[kNarrow.dx], inputs);
    return inputs;
  }

  template <int kIndex, class Layer, class Dz, class Inputs>
  static JAXDENSE_FORMULA void Back(const Layer&, const Dz& dz, Inputs& gradient) {
    if (kIndex > 0 || kNarrow.dx) Layer::InputsGradient(dz, gradient);
  }

  const Buffers& buffers_;
  const float loss_scale_;
  Seed seed_{};
  float loss_ = 0;
};

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  constexpr int kTiles = CeilDiv(kNarrow.rows, kSide * kNarrow.row_warps);
  const bool has_rows = kNarrow.row_warps == kWarps || Uniform(Warp()) < kNarrow.row_warps;
  const auto rows_of = [](int tile) { return Rows{tile * kNarrow.row_warps + int(Warp())}; };
  Strip<kInputs> x{};
  const auto fetch = [&](int tile) {
    x = rows_of(tile).Load<kInputs>(buffers[kChain.x]);
    Head::Prefetch(buffers, rows_of(tile));
  };
  if (has_rows) fetch(Block());
  Journey journey(buffers);
  ForNumbers<kChain.layer_count>([&](auto index) { NarrowLayer<index.kValue>::Stage(buffers); });
  if (kLoss.counters) CopyCounters(buffers);
  PrefetchMoments(buffers);
  if (kGoesBack && has_rows) {
    JAXDENSE_FOR(i, (kNarrow.strip_bytes - kNarrow.sums_at) / (4 * kWarp))
      Shared(StripAt() + kNarrow.sums_at)[i * kWarp + Lane()] = 0;
  }
  Gradients gradients(buffers);
  ShareFactors();

#pragma unroll 1
  for (int tile = Block(); tile < kTiles; tile += kSpec.blocks) {
    if (has_rows) {
      if (!kGoesBack) rows_of(tile + kSpec.blocks).Prefetch<kInputs>(buffers, kChain.x);
      journey.Take(x, rows_of(tile));
    }
    if constexpr (kGoesBack) ShareFactors();
    // They arrive while the gradients are formed.
    if (has_rows && kSpec.blocks < kTiles && tile + kSpec.blocks < kTiles)
      fetch(tile + kSpec.blocks);
    if constexpr (kGoesBack) {
      gradients.AddTile(kSpec.blocks == kTiles || tile == Block());
      __syncthreads();
    }
  }
  if constexpr (kGoesBack) {
    const float magnitudes = gradients.Finish();
    if (kNarrow.dy) return;
    BeginReduction<0>(magnitudes, Largest{});
    BeginReduction<1>(journey.loss(), Add{});
    __syncthreads();
    Report<1>(buffers[kLoss.losses], Add{});
    if constexpr (kUpdate.member_count > 0) {
      StepAll(buffers, EndReduction<0>(Largest{}));
    } else {
      Report<0>(buffers[kLoss.largest], Largest{});
    }
  }
}

}  // namespace jaxdense::cuda
