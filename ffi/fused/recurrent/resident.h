// A block's share of w_hh, which stays in registers and shared memory for all time steps.
//
// A step has few rows, so the weights are the tensor cores' left factor, in tiles of 16 outputs,
// and the rows are the right one, in tiles of 8. Warps divide the outputs and the depth. A lane
// reads 16 bytes of a row at once, for two products, and the weights are ordered to match.
#pragma once

#include "fused/recurrent/cells.h"

namespace jaxdense::cuda {

// Sums lie as [row / 2][output][row % 2], so a lane's four are one vector. This many floats lie
// from one pair of rows to the next, which spreads a warp's vectors over the banks.
JAXDENSE_INLINE constexpr int PairPitch(int outputs) { return 2 * outputs + 8; }

template <int kOutputs>
JAXDENSE_FORMULA int PlaceOfSum(int part, int row, int output) {
  return (part * kOwnRows / 2 + row / 2) * PairPitch(kOutputs) + 2 * output + row % 2;
}

// sums[output, row] = sum over k of weight(output, k) * factor[row, k], in `warps_deep` parts.
template <int kOutputs, int kDepth>
class ResidentWeights {
  static constexpr int kWarpsDown = kThreads / kWarp / kNet.warps_deep;
  // Of a warp. A chunk is 16 words of the depth.
  static constexpr int kTiles = CeilDiv(kOutputs / 16, kWarpsDown);
  static constexpr int kChunks = CeilDiv(CeilDiv(kDepth, 16 * kPerWord), kNet.warps_deep);
  static constexpr int kFragments = 2 * kTiles * kChunks, kHeld = Min(kNet.held, kFragments);
  static_assert((kFragments - kHeld) * 16 * kThreads <= kNet.staging_at);

 public:
  // The words in a row of the factor, which must be zero past the depth. Two rows fill the banks.
  static constexpr int kPitch = 16 * (kChunks * kNet.warps_deep | 1);

  // index_of(output, k) is a weight's place in w, or negative for a zero.
  template <class IndexOf>
  JAXDENSE_FORMULA ResidentWeights(View w, const IndexOf& index_of) {
    const auto gathered = [&](int number) {
      const int tile = number / 2 % kTiles, chunk = number / 2 / kTiles;
      Fragment fragment;
      JAXDENSE_FOR(i, 4) {
        const int output = OutputOf(tile) + i % 2;
        const int word = WordOf(chunk) + number % 2 * 2 + i / 2;
        Units values;
        JAXDENSE_FOR(j, kPerWord) {
          const int k = word * kPerWord + j;
          const int index = output < kOutputs && k < kDepth ? index_of(output, k) : -1;
          values[j] = index < 0 ? 0 : LoadOne<float>(w, index);
        }
        fragment.words[i] = Rounded(values);
      }
      return fragment;
    };
#pragma unroll 4
    for (int number = kHeld; number < kFragments; ++number)
      gathered(number).Store(InMemory(number));
    JAXDENSE_FOR(number, kHeld) held_[number] = gathered(number);
  }

  // Calls emit(part, row, output, sums) with the sums of two rows and two outputs from there on.
  template <class Emit>
  JAXDENSE_FORMULA void Multiply(const void* factor, const Emit& emit) const {
    // A product takes a while, so few tiles get two chains each.
    constexpr int kChains = kTiles * kNet.row_tiles > 2 ? 1 : 2;
    float sums[kChains][kTiles][kNet.row_tiles][4] = {};
    JAXDENSE_FOR(chunk, kChunks) {
      Fragment rows[kNet.row_tiles];
      JAXDENSE_FOR(j, kNet.row_tiles) {
        const int word = (8 * j + Lane() / 4) * kPitch + WordOf(chunk);
        rows[j] = Fragment::Load(static_cast<const uint32_t*>(factor) + word);
      }
      JAXDENSE_FOR(half, 2)
        JAXDENSE_FOR(tile, kTiles) {
          const int number = (chunk * kTiles + tile) * 2 + half;
          const Fragment weights =
              number < kHeld ? held_[number] : Fragment::Load(InMemory(number));
          JAXDENSE_FOR(j, kNet.row_tiles) {
            MultiplyFragments<kType>(sums[half % kChains][tile][j], weights.words,
                                     rows[j].words[2 * half], rows[j].words[2 * half + 1]);
          }
        }
    }
    JAXDENSE_FOR(tile, kTiles)
      JAXDENSE_FOR(j, kNet.row_tiles) {
        if (kChains > 1)
          JAXDENSE_FOR(i, 4) sums[0][tile][j][i] += sums[kChains - 1][tile][j][i];
        if (OutputOf(tile) < kOutputs)
          emit(Part(), 8 * j + Lane() % 4 * 2, OutputOf(tile), sums[0][tile][j]);
      }
  }

 private:
  using Fragment = Packed<DType::kF32, 4>;

  static JAXDENSE_FORMULA int Part() { return Thread() / kWarp / kWarpsDown; }
  static JAXDENSE_FORMULA int OutputOf(int tile) {
    return (Thread() / kWarp % kWarpsDown * kTiles + tile) * 16 + Lane() / 4 * 2;
  }
  static JAXDENSE_FORMULA int WordOf(int chunk) {
    return (Part() * kChunks + chunk) * 16 + Lane() % 4 * 4;
  }
  static JAXDENSE_FORMULA Fragment* InMemory(int number) {
    return Shared<Fragment>(0) + (number - kHeld) * kThreads + Thread();
  }

  Fragment held_[Max(kHeld, 1)];
};

}  // namespace jaxdense::cuda
