#include "cpu/product.h"
#include <stdlib.h>

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// The size, a multiple of `granule`, that cuts `total` into the fewest equal blocks within `limit`.
int64_t EvenBlock(int64_t total, int64_t limit, int64_t granule) {
  limit = Max(granule, limit / granule * granule);
  return RoundUp(CeilDiv(total, CeilDiv(total, limit)), granule);
}
int64_t Knob(const char* name, int64_t d) { const char* v = getenv(name); return v ? atoi(v) : d; }

}  // namespace

Blocking ChooseBlocking(const ProductShape& shape, int64_t element_bytes, int threads) {
  const int64_t tile_columns = kTileVectors * kVectorBytes / element_bytes;
  const int64_t depth = CeilDiv(shape.k, shape.splits);
  const int64_t budget = SecondLevelCacheBytes() / element_bytes * Knob("BUD", 50) / 100;

  Blocking blocking{};
  blocking.b_in_place = shape.stream_b && shape.m <= 2 * kTileRows;
  if (blocking.b_in_place) {
    blocking.depth = Min<int64_t>(depth, shape.n * element_bytes <= 1024 ? 256 : Knob("SD", 16));
    blocking.columns = EvenBlock(shape.n, 4096 / element_bytes, tile_columns);
  } else {
    blocking.depth = EvenBlock(depth, Knob("KC", 512), 16);
    blocking.columns = EvenBlock(shape.n, Min(Knob("NC", 1024), budget / blocking.depth), tile_columns);
  }
  const bool carried = blocking.depth < depth;
  blocking.rows = EvenBlock(shape.m, carried ? budget * Knob("MC", 100) / 100 / blocking.columns : shape.m + kTileRows, kTileRows);

  const int64_t wanted = threads == 1 ? 1 : Knob("TPT", 4) * threads;
  for (;;) {
    const int64_t across = CeilDiv(shape.n, blocking.columns);
    const int64_t down = CeilDiv(shape.m, blocking.rows);
    if (shape.groups * shape.splits * across * down >= wanted) return blocking;
    if (blocking.columns > tile_columns && blocking.columns * Knob("ASP", 2) >= blocking.rows) {
      blocking.columns = RoundUp(blocking.columns / 2, tile_columns);
    } else if (blocking.rows > kStripRows) {
      blocking.rows = RoundUp(blocking.rows / 2, kTileRows);
    } else {
      return blocking;
    }
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
