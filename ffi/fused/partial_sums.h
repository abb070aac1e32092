// A layer's product alone, in parts that a later kernel adds and finishes. This serves where a norm
// is too wide for a cluster, or where there are too few tiles to keep the GPU busy.
#pragma once

#include "fused/layer_product.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  const BlockPlace at;
  LayerProduct<>(buffers, at).Finish(buffers);
  const TileQuads<kLayer.rows, kPitch> quads{at.down * kTiling.rows, at.across * kTiling.columns};
  quads.StoreSums(buffers[kLayer.sums] + int64_t{at.split} * kLayer.rows * kPitch);
}

}  // namespace jaxdense::cuda
