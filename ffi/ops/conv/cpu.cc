// implicit_gemm is the product kernel with a loader that gathers one strip of windows at a time.
#include "cpu/epilogues.h"
#include "cpu/product.h"
#include "ops/conv/cpu_windows.h"
#include "ops/conv/kernel.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// A is the windows: one for each row, or for the filter gradient one for each k.
template <class Real>
struct Gathering : MatrixFactors<Real>, ActivationEpilogue<Real> {
  const Conv& conv;
  View x;
  bool transposed;

  Region RegionOfA(Range, Range, bool) const { return {}; }

  Rows<Real> LoadA(Range rows, Range depth, Real* buffer) const {
    const int64_t stride = transposed ? kStripRows : StripStride<Real>(depth.size());
    Gather<Real>(conv, x, transposed ? depth : rows, transposed ? rows : depth, ViewOf(buffer),
                 stride);
    return transposed ? Rows<Real>{buffer, 1, stride, kTileRows} : RowsAt<Real>(buffer, stride);
  }
};

}  // namespace

void Unfold(const Conv& c, View x, Range points, View to, Context threads) {
  WithReal(c.real, [&](auto zero) {
    using Real = decltype(zero);
    const Patches patches{1, points.size(), c.depth(), CeilDiv(points.size(), 2 * kStripRows),
                          c.depth()};
    patches.ForEach<Real>(threads, 6, [&](const Patch& patch) {
      Gather<Real>(c, x, {points.begin + patch.rows.begin, points.begin + patch.rows.end},
                   patch.columns, to + patch.rows.begin * c.depth(), c.depth());
    });
  });
}

// Each task owns a band of dx's lines, and passes over the windows' pieces that lie elsewhere.
void Fold(const Conv& c, View unfolded, Range points, View dx, Context threads) {
  Range reach = Reach(c.windows, points);
  if (reach.size() <= 0) return;
  reach.begin -= reach.begin % c.windows.axes[kAxes - 1].source;
  WithReal(c.real, [&](auto zero) {
    using Real = decltype(zero);
    const double cost = 8.0 * points.size() * (c.windows.taps() + c.depth() / kLanes<Real>);
    const int64_t bands = threads.For(cost);
    ParallelFor(threads, bands, cost, [&](int64_t band) {
      Scatter(c, unfolded.as<Real>(), points, Slice(reach, CeilDiv(reach.size(), bands), band),
              dx.as<Real>());
    });
  });
}

void ImplicitGemm(const ConvArgs& args, Context threads) {
  const Conv& c = args.conv;
  WithReal(c.real, [&](auto zero) {
    using Real = decltype(zero);
    ProductShape shape{c.groups, c.windows.points(), c.outputs, c.depth()};
    shape.a_is_costly = true;
    Multiply<Real>(threads, shape, [&](int64_t group) {
      return Gathering<Real>{
          {{}, {args.w[group], c.outputs, false}, c.depth()},
          {args.y[group], args.z[group], c.outputs, args.bias[group].as<Real>(), args.activation},
          c,
          args.x[group],
          false};
    });
  });
}

void ImplicitGemmFilter(const ConvFilterArgs& args, Context threads) {
  const Conv& c = args.conv;
  WithReal(c.real, [&](auto zero) {
    using Real = decltype(zero);
    ProductShape shape{c.groups, c.depth(), c.outputs, c.windows.points(), c.splits, c.scratch};
    shape.a_is_costly = true;
    Multiply<Real>(threads, shape, [&](int64_t group) {
      return Gathering<Real>{{{}, {args.dy[group], c.outputs, false}, shape.k},
                             {args.dw[group], {}, c.outputs, nullptr, {}},
                             c,
                             args.x[group],
                             true};
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
