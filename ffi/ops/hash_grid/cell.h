// The cell of one level that holds one point, for a CPU's core and a CUDA thread alike.
#pragma once

#include <type_traits>

#include "math/platform.h"
#include "ops/hash_grid/op.h"

namespace jaxdense::JAXDENSE_TARGET {

template <class Real, int kDimensions>
class GridCell {
 public:
  // Bit d of a corner's number says on which side of the cell it lies along axis d.
  static constexpr int kCorners = 1 << kDimensions;

  JAXDENSE_FORMULA GridCell(const GridLevel& level, bool smoothstep, const Real* x)
      : level_(level) {
    constexpr uint32_t kPrimes[] = {1, 2654435761, 805459861, 3674653429};
    uint32_t stride = 1;
    JAXDENSE_UNROLL
    for (int d = 0; d < kDimensions; ++d, stride *= level.side) {
      // The fraction comes from the unrounded product, so a fine level loses none of its digits.
      const Real scale = level.scale, nearby = Floor(Fma(scale, x[d], Real(0.5)));
      const Real rest = Fma(scale, x[d], -nearby) + Real(0.5), shift = Floor(rest),
                 f = rest - shift;
      const int32_t cell = Abs(nearby) < Real(0x1p30) ? int32_t(nearby) + int32_t(shift) : 0;
      uppers_[d] = smoothstep ? f * f * (3 - 2 * f) : f;
      slopes_[d] = smoothstep ? 6 * f * (1 - f) * scale : scale;
      steps_[d] = level.side ? stride : kPrimes[d];
      terms_[d] = uint32_t(cell) * steps_[d];
    }
  }

  // Its row of the table.
  JAXDENSE_FORMULA int64_t Entry(int corner) const {
    uint32_t sum = 0, hash = 0;
    JAXDENSE_UNROLL
    for (int d = 0; d < kDimensions; ++d) {
      const uint32_t term = terms_[d] + (corner >> d & 1 ? steps_[d] : 0);
      sum += term, hash ^= term;
    }
    // A hashed level's size is a power of two.
    if (!level_.side) return level_.first + (hash & (level_.size - 1));
    return level_.first + (__builtin_expect(sum < level_.size, 1) ? sum : sum % level_.size);
  }

  // With an `axis`, the weight's derivative along that.
  JAXDENSE_FORMULA Real Weight(int corner, int axis = -1) const {
    Real weight = 1;
    JAXDENSE_UNROLL
    for (int d = 0; d < kDimensions; ++d) {
      const Real upper = d == axis ? slopes_[d] : uppers_[d];
      weight *= corner >> d & 1 ? upper : (d != axis) - upper;
    }
    return weight;
  }

 private:
  const GridLevel level_;
  Real uppers_[kDimensions], slopes_[kDimensions];
  uint32_t terms_[kDimensions], steps_[kDimensions];
};

// One row's `dx`. dy(column) reads that row's gradient.
template <class Real, int kDimensions, class Dy>
JAXDENSE_FORMULA void BackToPoint(const HashGridBackwardArgs& args, int64_t group, int64_t row,
                                  const Dy& dy) {
  const HashGrid& grid = args.grid;
  const Real *const x = grid.x[group].as<Real>(), *const table = args.table[group].as<Real>();
  Real sums[kDimensions] = {};
  for (int level = 0; level < grid.count; ++level) {
    const GridCell<Real, kDimensions> cell(grid.levels[level], grid.smoothstep,
                                           x + row * kDimensions);
    JAXDENSE_UNROLL
    for (int corner = 0; corner < cell.kCorners; ++corner) {
      const Real* const entry = table + cell.Entry(corner) * grid.features;
      Real along = 0;
      for (int f = 0; f < grid.features; ++f) along += entry[f] * dy(level * grid.features + f);
      JAXDENSE_UNROLL
      for (int d = 0; d < kDimensions; ++d) sums[d] += along * cell.Weight(corner, d);
    }
  }
  JAXDENSE_UNROLL
  for (int d = 0; d < kDimensions; ++d) args.dx[group].as<Real>()[row * kDimensions + d] = sums[d];
}

// Calls body(a zero of the arithmetic type, the dimensions as a constant).
template <int kDimensions = kMaxDimensions, class Body>
void WithGrid(const HashGrid& grid, const Body& body) {
  if constexpr (kDimensions > 1) {
    if (grid.dimensions < kDimensions) return WithGrid<kDimensions - 1>(grid, body);
  }
  WithReal(grid.x.dtype,
           [&](auto zero) { body(zero, std::integral_constant<int, kDimensions>{}); });
}

}  // namespace jaxdense::JAXDENSE_TARGET
