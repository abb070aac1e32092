#include "cpu/product.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// The size, a multiple of `granule`, that cuts `total` into the fewest equal blocks within `limit`.
int64_t EvenBlock(int64_t total, int64_t limit, int64_t granule) {
  limit = Max(granule, limit / granule * granule);
  return RoundUp(CeilDiv(total, CeilDiv(total, limit)), granule);
}

}  // namespace

Blocking ChooseBlocking(const ProductShape& shape, int64_t element_bytes, int threads) {
  const int64_t tile_columns = kTileVectors * kVectorBytes / element_bytes;
  const int64_t depth = CeilDiv(shape.k, shape.splits);
  // Packed B takes half of the second-level cache, and the unfinished sums may take as much.
  // A costly A is loaded again for each block of columns, so its B may outgrow a small cache.
  const int64_t budget =
      Max<int64_t>(SecondLevelCacheBytes() / 2, shape.a_is_costly ? 512 << 10 : 0) / element_bytes;

  Blocking blocking{};
  // Packing repays itself over a few rows of tiles. With fewer, B streams from where it lies.
  blocking.b_in_place = shape.stream_b && shape.m <= 2 * kTileRows;
  // Nor does it change much for a small B.
  blocking.b_in_place |=
      shape.stream_b && shape.m <= 4 * kStripRows && shape.n * element_bytes <= 512 && depth <= 256;
  if (blocking.b_in_place) {
    // The hardware prefetches about 16 long rows at a time.
    blocking.depth = Min<int64_t>(depth, shape.n * element_bytes <= 1024 ? 256 : 16);
    blocking.columns = EvenBlock(shape.n, 4096 / element_bytes, tile_columns);
  } else {
    // A tile's six rows of A then fill a third of the first-level cache.
    blocking.depth = EvenBlock(depth, 2048 / element_bytes, 16);
    // A shallow product is bound by its epilogue's memory traffic, which likes long rows.
    const int64_t row_bytes = depth < kShallowDepth ? 16384 : 4096;
    blocking.columns =
        EvenBlock(shape.n, Min(row_bytes / element_bytes, budget / blocking.depth), tile_columns);
  }
  const bool carried = blocking.depth < depth;
  blocking.rows =
      EvenBlock(shape.m, carried ? budget / blocking.columns : shape.m + kTileRows, kTileRows);

  // Several tasks for each thread even out a slow one, but would cut a streamed row short. Tasks
  // that lie one below the other may share their packed B, and then can be smaller still.
  const bool shares_b = !carried && !blocking.b_in_place && shape.m > 2 * blocking.columns;
  const int64_t wanted =
      threads == 1 || blocking.b_in_place ? threads : (shares_b ? 8 : 4) * threads;
  const bool prefers_long_rows = depth < kShallowDepth || shape.a_is_costly || shares_b;
  for (;;) {
    const int64_t across = CeilDiv(shape.n, blocking.columns);
    const int64_t down = CeilDiv(shape.m, blocking.rows);
    if (shape.groups * shape.splits * across * down >= wanted) return blocking;
    if (blocking.columns > tile_columns && blocking.columns * 2 >= blocking.rows &&
        (!prefers_long_rows || blocking.rows <= (carried ? 4 : 1) * kStripRows)) {
      blocking.columns = RoundUp(blocking.columns / 2, tile_columns);
    } else if (blocking.rows > kStripRows) {
      blocking.rows = RoundUp(blocking.rows / 2, kStripRows);
    } else {
      return blocking;
    }
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
