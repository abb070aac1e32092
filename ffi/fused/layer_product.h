// A layer's product, and where in it a block lies.
#pragma once

#include "fused/tile_product.h"

namespace jaxdense::cuda {

inline constexpr LayerSpec kLayer = kSpec.layer;
inline constexpr Cover kCover = kLayer.cover;
inline constexpr int kPitch = PitchOf(kLayer.columns);
inline constexpr int kBlocksDown = CeilDiv(kLayer.rows, kCover.rows* kCover.repeats);
// They cover the padding too, which they must fill with zeros.
inline constexpr int kBlocksAcross = CeilDiv(kPitch, kCover.columns);
inline constexpr bool kIsWhole = kBlocksAcross * kCover.columns == kLayer.columns;
inline constexpr Twin kTwin = !kLayer.twin_w        ? Twin::kNone
                              : kLayer.transposes_w ? Twin::kBehind
                                                    : Twin::kBeside;

// The blocks of a cluster have consecutive numbers.
struct BlockPlace {
  static constexpr bool kDownFirst = kCover.coupling == Coupling::kColumns;

  int down = Block() / (kDownFirst ? 1 : kBlocksAcross) % kBlocksDown;
  int across = Block() / (kDownFirst ? kBlocksDown : 1) % kBlocksAcross;
  int split = kTiling.splits > 1 ? Block() / (kBlocksDown * kBlocksAcross) : 0;
};

// A template, so that a kernel without a product need not compile one.
template <bool kPresent = static_cast<bool>(kLayer.a)>
struct LayerProduct {
  JAXDENSE_FORMULA LayerProduct(const Buffers& buffers, const BlockPlace& at)
      : product(buffers, kLayer.a, kLayer.w, at.down * kTiling.rows, at.across * kCover.columns,
                at.split, kLayer.twin_a, kLayer.twin_w) {
    product.Begin();
  }

  JAXDENSE_FORMULA void Finish(const Buffers& buffers) const {
    const float largest =
        product.template Finish<kLayer.largest_a ? kBlocksAcross : 0>(BlockPlace().across);
    if (!kLayer.largest_a) return;
    BeginReduction<2>(largest, Largest{});
    __syncthreads();
    Report<2>(buffers[kLayer.largest_a], Largest{});
  }

  TileProduct<kLayer.transposes_w ? Direction::kBackward : Direction::kForward, kLayer.rows,
              kLayer.columns, kLayer.depth, kPresent && kLayer.a_is_raw,
              kLayer.w.dtype == DType::kF32, kTwin>
      product;
};

template <>
struct LayerProduct<false> {
  JAXDENSE_FORMULA LayerProduct(const Buffers&, const BlockPlace&) {}
  JAXDENSE_FORMULA void Finish(const Buffers&) const {}
};

}  // namespace jaxdense::cuda
