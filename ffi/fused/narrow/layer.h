// One layer for one warp's rows, there and back.
#pragma once

#include "fused/narrow/products.h"
#include "math/dropout.h"
#include "math/norm.h"

namespace jaxdense::cuda {

// The next product rounds the value to 11 bits, and the general form would be a fifth of a small
// network's work.
JAXDENSE_FORMULA float Activate(ActivationTag<Activation::kTanh>, float x, float) {
  return QuickTanh(x);
}

JAXDENSE_FORMULA float ActivateBackward(ActivationTag<Activation::kTanh>, float x, float dy,
                                        float) {
  const float above_one = 1 + Abs(QuickTanh(x));  // 1 - tanh^2 would lose the tails
  return dy * Exp(-2 * Abs(x)) * (above_one * above_one);
}

// Adds a square's rows to the warp's sums for a vector's gradient, one number for each lane. Two
// exchanges each halve the columns that a lane holds.
JAXDENSE_FORMULA void AddRows(int sums_at, int n, const Square& square) {
  Quad<float> sums = square[0];
  sums.Merge(square[1]);
  JAXDENSE_FOR(round, 2) {
    const int half = 2 >> round, distance = 8 * half;
    JAXDENSE_FOR(i, half) {
      const bool is_upper = Lane() & distance;
      const float kept = is_upper ? sums[i + half] : sums[i];
      sums[i] = kept + __shfl_xor_sync(~0u, is_upper ? sums[i] : sums[i + half], distance);
    }
  }
  Shared(StripAt() + sums_at)[n * kWarp + Lane()] += sums[0];
}

// The block's total of those sums for one column.
JAXDENSE_FORMULA float TotalOfColumn(int sums_at, uint32_t column) {
  const int first = column / kSide * kWarp + column % 4 * 8 + column % kSide / 4;
  float total = 0;
  JAXDENSE_FOR(warp, kNarrow.row_warps) {
    const float* const sums = Shared(StripAt(warp) + sums_at);
    total += sums[first] + sums[first + 4];
  }
  return total;
}

constexpr bool IsInGate(int layer) {
  return kChain.layers[layer].gates || kChain.layers[layer + 1].gates;
}

// Whether a layer leaves its ReLU to the next, whose rounding to 16 bits can include it.
constexpr bool LeavesRelu(int layer) {
  return !kIsFloat32 && layer >= 0 && layer + 1 < kChain.layer_count && !IsInGate(layer) &&
         kChain.layers[layer].activation == Activation::kRelu;
}

template <int kIndex>
class NarrowLayer {
 public:
  static constexpr LayerSpec kLayer = kChain.layers[kIndex];
  static constexpr Places kAt = kNarrow.places[kIndex];
  static constexpr int kDepth = kLayer.depth, kColumns = kLayer.columns;
  static constexpr int kDown = CeilDiv(kDepth, kSide), kAcross = CeilDiv(kColumns, kSide);

  // The whole block copies the parameters to shared memory, with zeros for padding.
  static JAXDENSE_FORMULA void Stage(const Buffers& buffers) {
    JAXDENSE_FOR(round, CeilDiv(kDown * kAcross, kWarps)) {
      const uint32_t number = round * kWarps + Warp();
      Square square;
      JAXDENSE_FOR(h, 2) {
        const int row = RowOf(number / kAcross, h);
        square[h] = LoadQuad<kColumns, kColumns % kSide == 0>(
            buffers[kLayer.w] + Min(row, kDepth - 1) * kColumns, ColumnOf(number % kAcross));
        if (kDepth % kSide && row >= kDepth) square[h] = {};
      }
      if (number < kDown * kAcross) W::Store(number / kAcross, number % kAcross, Factor(square));
    }
    JAXDENSE_FOR(round, CeilDiv(kSide * kAcross, kThreads)) {
      const int column = round * kThreads + Thread();
      const auto of = [&](Slot vector) {
        return vector && column < kColumns ? buffers.As<float>(vector)[column] : 0;
      };
      const auto put = [&](int at, float value) {
        if (column < kSide * kAcross) Shared(at)[column] = value;
      };
      if (kLayer.bias) put(kAt.bias, of(kLayer.bias));
      if (kLayer.mean) put(kAt.mean, -of(kLayer.mean));
      if (kLayer.norm_w) put(kAt.norm_w, of(kLayer.norm_w));
      if (kLayer.norm_b) put(kAt.norm_b, of(kLayer.norm_b));
      if (kLayer.var)
        put(kAt.var, column < kColumns ? InverseDeviation(of(kLayer.var), kLayer.eps) : 0);
    }
  }

  // On a residual stream they include the bias, and any `skip`.
  template <class Skip = int>
  static JAXDENSE_FORMULA Strip<kColumns> Sums(const Strip<kDepth>& inputs, const Skip& skip = {}) {
    Factors<kDepth> a;
    JAXDENSE_FOR(k, kDown) {
      a[k] = kRectifiesInputs ? Factor::Rectified(inputs[k]) : Factor(inputs[k]);
      if (kGoesBack && !kLayer.gates)
        a[k].template Store</*kIsInput=*/true>(StripAt() + kAt.a + k * kSquareBytes);
    }
    Strip<kColumns> z;
    W::template Multiply</*kTransposed=*/false, /*kAdds=*/false>(a, z);
    JAXDENSE_FOR(n, kAcross) {
      if (kIsOnStream && kLayer.bias) z[n] = Plus(kAt.bias, n, z[n]);
      if constexpr (kLayer.adds) {
        JAXDENSE_FOR(h, 2) z[n][h].Merge(skip[n][h]);
      }
      const Factor sums(z[n], /*rounds=*/false);
      if (kStoresSums) sums.Store(SumsAt(n));
      if (kIsOnStream || kLayer.norm != Norm::kNone || kLayer.seed) z[n] = sums.Widened();
    }
    return z;
  }

  JAXDENSE_FORMULA Strip<kColumns> Finish(const Buffers& buffers, Strip<kColumns> z, Rows rows,
                                          Seed seed) {
    JAXDENSE_FOR(n, kAcross) z[n] = Shifted(n, z[n]);
    if (kCouplesRows) Measure(z);
    if (kLayer.seed) Draw(buffers, rows, seed);
    JAXDENSE_FOR(n, kAcross) {
      if (kStoresSlope) Factor(Slope(z[n]), /*rounds=*/false).Store(SumsAt(n));
      z[n] = Result(n, Normalized(n, z[n]));
    }
    return z;
  }

  // What Finish gave, until Backward is called.
  JAXDENSE_FORMULA Square RecalledResult(int n) const { return Result(n, Recalled(n)); }

  // From the gradient of the result to that of the sums, which takes their place in shared memory.
  // Kept sums have a `direct` gradient too, and an added residual gets its own as `dskip`.
  template <class Direct = int, class Skip = int>
  JAXDENSE_FORMULA Factors<kColumns> Backward(Strip<kColumns> g, const Direct& direct = {},
                                              Skip&& dskip = {}) const {
    JAXDENSE_FOR(n, kAcross) g[n] = Masked(n, g[n]);
    if (kStoresSlope) {
      JAXDENSE_FOR(n, kAcross) g[n] = Times(g[n], Stored(n));
    }
    if (kStoresSums) ThroughActivationAndNorm(g);
    if constexpr (kLayer.keeps) {
      JAXDENSE_FOR(n, kAcross)
        JAXDENSE_FOR(h, 2) g[n][h].Merge(direct[n][h]);
    }
    if constexpr (kLayer.adds) dskip = g;
    Factors<kColumns> dz;
    JAXDENSE_FOR(n, kAcross) {
      dz[n] = Factor(g[n], /*rounds=*/false);
      if constexpr (kResultTellsSlope && kLayer.activation == Activation::kRelu) {
        constexpr int kResultAt = kNarrow.places[kIndex + 1].a;
        dz[n].PassWherePositive(
            Factor::Load<false, /*kIsInput=*/true>(StripAt() + kResultAt + n * kSquareBytes));
      }
      if constexpr (kIsFloat32) {  // a bias's gradient is summed before TF32 takes its digits
        if (kLayer.dbias) AddRows(kAt.dbias, n, dz[n].Widened());
        dz[n] = Factor(dz[n].Widened());
      }
    }
    __syncwarp();
    JAXDENSE_FOR(n, kAcross) dz[n].Store(SumsAt(n));
    return dz;
  }

  // A gate adds its share to that of its side.
  static JAXDENSE_FORMULA void InputsGradient(const Factors<kColumns>& dz, Strip<kDepth>& g) {
    W::template Multiply</*kTransposed=*/true, /*kAdds=*/kLayer.gates>(dz, g);
  }

 private:
  using W = Weights<kAt.w, kDown, kAcross>;
  static constexpr ActivationTag<kLayer.activation> kActivation{};
  static constexpr float kCoefficient = kLayer.coefficient, kShare = 1.0 / kColumns;
  static constexpr bool kIsOnStream = kLayer.adds || kLayer.keeps;
  static constexpr bool kLeavesRelu = LeavesRelu(kIndex);
  static constexpr bool kRectifiesInputs = LeavesRelu(kIndex - 1 - kLayer.gates);
  static constexpr bool kCouplesRows = kLayer.norm == Norm::kLayer || kLayer.norm == Norm::kRms;
  // The backward pass gets the activation's slope in one of three ways. It reads the next layer's
  // input, if anything; or the slope itself, which costs little beside the value; or the sums.
  static constexpr bool kIsPlain = kLayer.norm == Norm::kNone && !IsInGate(kIndex);
  static constexpr bool kResultTellsSlope =
      kIsPlain &&
      (kLayer.activation == Activation::kIdentity ||
       (kLayer.activation == Activation::kRelu && !kIsOnStream && kIndex + 1 < kChain.layer_count));
  static constexpr bool kStoresSlope = kGoesBack && kIsPlain && !kResultTellsSlope;
  static constexpr bool kStoresSums = kGoesBack && !kIsPlain;

  static JAXDENSE_FORMULA int SumsAt(int n) { return StripAt() + kAt.z + n * kSquareBytes; }

  static JAXDENSE_FORMULA Quad<float> Vector(int at, int n) {
    return LoadWhole<float>(ViewOf(Shared(at) + ColumnOf(n)));
  }

  static JAXDENSE_FORMULA Square Plus(int vector_at, int n, Square z) {
    JAXDENSE_FOR(h, 2) z[h].Merge(Vector(vector_at, n));
    return z;
  }

  static JAXDENSE_FORMULA Square Shifted(int n, Square z) {
    if (kLayer.bias && !kIsOnStream) z = Plus(kAt.bias, n, z);
    return kLayer.mean ? Plus(kAt.mean, n, z) : z;
  }

  JAXDENSE_FORMULA void Measure(const Strip<kColumns>& z) {
    JAXDENSE_FOR(h, 2) {
      float sum = 0, squares = 0;
      if (kLayer.norm == Norm::kLayer) {
        const float pivot = Pivot<4>(z[0][h][0]);
        JAXDENSE_FOR(n, kAcross)
          JAXDENSE_FOR(i, 4) sum += z.IsLive(n, i) ? z[n][h][i] - pivot : 0;
        mean_[h] = pivot + AlongRow(sum) * kShare;
      }
      JAXDENSE_FOR(n, kAcross) {
        JAXDENSE_FOR(i, 4) {
          const float gap = z.IsLive(n, i) ? z[n][h][i] - mean_[h] : 0;
          squares += gap * gap;
        }
      }
      inverse_deviation_[h] = InverseDeviation(AlongRow(squares) * kShare, kLayer.eps);
    }
  }

  JAXDENSE_FORMULA Square Normalized(int n, Square z) const {
    JAXDENSE_FOR_SQUARE(h, i) {
      if (kLayer.var) z[h][i] *= Vector(kAt.var, n)[i];
      if (kCouplesRows)
        z[h][i] = Strip<kColumns>::IsLive(n, i) ? (z[h][i] - mean_[h]) * inverse_deviation_[h] : 0;
    }
    return z;
  }

  static JAXDENSE_FORMULA Square Scaled(int n, Square z) {
    JAXDENSE_FOR_SQUARE(h, i) {
      const float norm_w = kLayer.norm_w ? Vector(kAt.norm_w, n)[i] : 1;
      z[h][i] = kLayer.norm_b ? fmaf(z[h][i], norm_w, Vector(kAt.norm_b, n)[i]) : z[h][i] * norm_w;
    }
    return z;
  }

  JAXDENSE_FORMULA Square Result(int n, const Square& normalized) const {
    Square y = Scaled(n, normalized);
    if (!kLeavesRelu) {
      JAXDENSE_FOR_SQUARE(h, i) y[h][i] = Activate(kActivation, y[h][i], kCoefficient);
    }
    return Masked(n, y);
  }

  static JAXDENSE_FORMULA Square Slope(Square z) {
    JAXDENSE_FOR_SQUARE(h, i) z[h][i] = ActivateBackward(kActivation, z[h][i], 1.0f, kCoefficient);
    return z;
  }

  static JAXDENSE_FORMULA Square Stored(int n) { return Factor::Load<false>(SumsAt(n)).Widened(); }

  // What Normalized gave on the way there.
  JAXDENSE_FORMULA Square Recalled(int n) const { return Normalized(n, Shifted(n, Stored(n))); }

  JAXDENSE_FORMULA void ThroughActivationAndNorm(Strip<kColumns>& g) const {
    RowCorrection<float> corrections[2] = {};
    JAXDENSE_FOR(n, kAcross) {
      const Square normalized = Recalled(n), before = Scaled(n, normalized);
      Square &own = g[n], weighted;
      JAXDENSE_FOR_SQUARE(h, i) {
        own[h][i] = ActivateBackward(kActivation, before[h][i], own[h][i], kCoefficient);
        weighted[h][i] = own[h][i] * normalized[h][i];
      }
      if (kLayer.dnorm_w) AddRows(kAt.dnorm_w, n, weighted);
      if (kLayer.dnorm_b) AddRows(kAt.dnorm_b, n, own);
      JAXDENSE_FOR_SQUARE(h, i) {
        if (kLayer.norm_w) own[h][i] *= Vector(kAt.norm_w, n)[i];
        if (kLayer.var) own[h][i] *= Vector(kAt.var, n)[i];
        corrections[h].mean_g += own[h][i];
        corrections[h].mean_g_normalized += own[h][i] * normalized[h][i];
      }
    }
    if (!kCouplesRows) return;
    JAXDENSE_FOR(h, 2) {
      auto& [mean_g, mean_g_normalized] = corrections[h];
      mean_g = kLayer.norm == Norm::kLayer ? AlongRow(mean_g) * kShare : 0;
      mean_g_normalized = AlongRow(mean_g_normalized) * kShare;
    }
    JAXDENSE_FOR(n, kAcross) {
      const Square normalized = Recalled(n);  // reading it again saves registers
      JAXDENSE_FOR_SQUARE(h, i)
      g[n][h][i] = corrections[h].Apply(g[n][h][i], normalized[h][i], inverse_deviation_[h]);
    }
  }

  JAXDENSE_FORMULA void Draw(const Buffers& buffers, Rows rows, Seed seed) {
    const Dropout<float> dropout({buffers.AsBuffer(kLayer.seed), {}, kLayer.stream, kLayer.dropout},
                                 0, [&](Seed) { return seed; });
    scale_ = dropout.scale();
    JAXDENSE_FOR(h, 2) {
      const auto key = dropout.Row(rows.Index(h));
      JAXDENSE_FOR(n, kAcross) {
        JAXDENSE_FOR(i, 4)
          kept_[n / 4] |= uint32_t{dropout.Keeps(key, ColumnOf(n) + i)} << Bit(n, h, i);
      }
    }
    JAXDENSE_FOR(word, CeilDiv(kAcross, 4)) Pin(kept_[word]);
  }

  static JAXDENSE_FORMULA int Bit(int n, int h, int i) { return n % 4 * 8 + 4 * h + i; }

  JAXDENSE_FORMULA Square Masked(int n, Square values) const {
    if (!kLayer.seed) return values;
    JAXDENSE_FOR_SQUARE(h, i)
    values[h][i] = kept_[n / 4] >> Bit(n, h, i) & 1 ? values[h][i] * scale_ : 0;
    return values;
  }

  float mean_[2] = {}, inverse_deviation_[2] = {};
  uint32_t kept_[CeilDiv(kAcross, 4)] = {};
  float scale_ = 1;
};

}  // namespace jaxdense::cuda
