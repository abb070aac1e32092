// The weights' gradients of a large batch. They have too few tiles to keep a GPU busy, so the batch
// is split too. Each member's `parts` is the result, and the update adds them.
#pragma once

#include "fused/members.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  WithOwnKind([&](auto index) {
    using Tile = GradientTile<index.kValue>;
    const Tile tile(buffers);
    tile.product.Begin();
    tile.product.Finish();
    const int64_t size = int64_t{Tile::kMember.rows} * Tile::kMember.columns;
    tile.quads.StoreSums(buffers[tile.member.parts] + tile.split * size);
  });
}

}  // namespace jaxdense::cuda
