#include "ops/hash_grid/op.h"

#include <cstring>

#include "common/call.h"

namespace jaxdense {
namespace {

HashGrid ParseGrid(Call& call) {
  const Shape x = call.ShapeOf("x");
  if (x.columns < 1 || x.columns > kMaxDimensions) Refuse("'x' must have 1 to 4 columns");
  HashGrid grid{call.groups(), x.rows, static_cast<int>(x.columns)};
  grid.x = call.Input("x", x.rows * x.columns, kWideFloating);
  grid.features = call.Integer("features", 1, 1 << 16);
  grid.smoothstep = call.Flag("smoothstep");
  // Three numbers for each level: the bits of its scale, its side and its size.
  const std::vector<int64_t> levels = call.Integers("levels");
  if (levels.empty() || levels.size() % 3 || levels.size() > 3 * kMaxLevels)
    Refuse("'levels' must describe 1 to 128 levels");
  grid.count = levels.size() / 3;
  int64_t first = 0;
  for (int i = 0; i < grid.count; ++i) {
    const uint32_t bits = levels[3 * i];
    const int64_t size = levels[3 * i + 2];
    if (size < 1 || size > INT32_MAX - first) Refuse("'levels' has a size that is out of range");
    grid.levels[i] = {0, uint32_t(levels[3 * i + 1]), uint32_t(first), uint32_t(size)};
    std::memcpy(&grid.levels[i].scale, &bits, sizeof(bits));
    first += size;
  }
  return grid;
}

}  // namespace

HashGridArgs HashGridArgs::Parse(Call& call) {
  const HashGrid grid = ParseGrid(call);
  return {grid, call.Input("table", grid.Start(grid.count), grid.x.dtype),
          call.Output("y", grid.rows * grid.columns(), kFloating)};
}

HashGridBackwardArgs HashGridBackwardArgs::Parse(Call& call) {
  HashGridBackwardArgs args{ParseGrid(call)};
  const HashGrid& grid = args.grid;
  const DType real = grid.x.dtype;
  args.dy = call.Input("dy", grid.rows * grid.columns(), kFloating);
  if (call.Has("table")) {
    args.table = call.Input("table", grid.Start(grid.count), real);
    args.dx = call.Output("dx", grid.x.size, real);
    return args;
  }
  args.dtable = call.Output("dtable", grid.Start(grid.count), real);
  if (!call.Has("largest")) return args;
  args.largest = call.Input("largest", 1, real);
  args.scratch = call.Output("scratch", call.SizeOf("scratch") / 4 * 4, DType::kU32);
  for (int level = 0; level < grid.count; ++level) {
    if (grid.Start(level + 1) - grid.Start(level) > args.scratch.size / 4)
      Refuse("'scratch' is too small for a level");
  }
  return args;
}

}  // namespace jaxdense
