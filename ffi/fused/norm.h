// What a layer's two directions share, so that the backward one repeats the forward one to the bit.
#pragma once

#include "fused/column_sums.h"
#include "math/norm.h"

namespace jaxdense::cuda {

inline constexpr ActivationTag<kLayer.activation> kActivation;
// Then the stored sums include the bias.
inline constexpr bool kIsOnStream = kLayer.adds || kLayer.keeps;

struct alignas(8) RowStatistics {
  float mean = 0, inverse_deviation = 1;
};

// A thread's constants for its strip.
struct ColumnTerms {
  Strip bias, norm_w, norm_b;
  Strip inverse_deviation;  // BatchNorm's, whose mean is taken from the bias

  JAXDENSE_FORMULA ColumnTerms(const Tile& tile, bool loads_statistics)
      : bias(tile.LoadVector(kIsOnStream ? Slot{} : kLayer.bias, 0)),
        norm_w(tile.LoadVector(kLayer.norm_w, 1)),
        norm_b(tile.LoadVector(kLayer.norm_b, 0)) {
    if (loads_statistics)
      SetStatistics(tile.LoadVector(kLayer.mean, 0), tile.LoadVector(kLayer.var, 1));
  }

  JAXDENSE_FORMULA void SetStatistics(const Strip& mean, const Strip& variance) {
    JAXDENSE_FOR_STRIP(i) {
      bias[i] -= mean[i];
      inverse_deviation[i] = InverseDeviation(variance[i], kLayer.eps);
    }
  }

  JAXDENSE_FORMULA Strip Shifted(Strip z) const {
    JAXDENSE_FOR_STRIP(i) {
      if ((kLayer.bias && !kIsOnStream) || kLayer.norm == Norm::kColumns) z[i] += bias[i];
    }
    return z;
  }

  JAXDENSE_FORMULA Strip Normalized(Strip shifted, const RowStatistics& row) const {
    JAXDENSE_FOR_STRIP(i) {
      if (kLayer.norm == Norm::kLayer) shifted[i] -= row.mean;
      shifted[i] *= kLayer.norm == Norm::kColumns ? inverse_deviation[i] : row.inverse_deviation;
    }
    return shifted;
  }

  JAXDENSE_FORMULA Strip Scaled(Strip normalized) const {
    JAXDENSE_FOR_STRIP(i) {
      normalized[i] =
          kLayer.norm_b ? fmaf(normalized[i], norm_w[i], norm_b[i]) : normalized[i] * norm_w[i];
    }
    return normalized;
  }
};

// Dropout's mask for a thread's part of a tile, a bit for each element. It needs no sums, so it is
// drawn while they are on their way.
class Mask {
 public:
  JAXDENSE_FORMULA explicit Mask(const Buffers& buffers)
      : dropout_({buffers.AsBuffer(kLayer.seed), {}, kLayer.stream, kLayer.dropout}, 0,
                 [&](Seed key) { return AtStep(buffers, kLayer.step, key); }) {}

  JAXDENSE_FORMULA void Draw(const Tile& tile) {
    if (!kLayer.seed) return;
    tile.ForRows([&](const TileRow& row) {
      const auto key = dropout_.Row(row.index);
      uint32_t& bits = kept_[row.own] = 0;
      JAXDENSE_FOR_STRIP(i) bits |= dropout_.Keeps(key, uint32_t(tile.Column(i))) << i;
      Pin(bits);
    });
  }

  JAXDENSE_FORMULA Strip Apply(const TileRow& row, Strip values) const {
    if (!kLayer.seed) return values;
    JAXDENSE_FOR_STRIP(i) values[i] = kept_[row.own] >> i & 1 ? values[i] * dropout_.scale() : 0;
    return values;
  }

 private:
  const Dropout<float> dropout_;
  uint32_t kept_[kRowsEach];
};

}  // namespace jaxdense::cuda
