// implicit_gemm is the product kernel with a loader that gathers one strip of windows at a time.
#include "cpu/epilogues.h"
#include "cpu/product.h"
#include "ops/conv/kernel.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// Features of a window that lie side by side in the image.
struct Piece {
  int32_t taps[kAxes];
  int64_t channel, offset, to, size;  // `offset` counts from the window's origin, in elements
};

// Copies some features of windows, as rows. The offsets of their pieces are computed once.
template <class Real>
class Gatherer {
 public:
  Gatherer(const Conv& conv, View x, Range features)
      : windows_(conv.windows), channels_(conv.inputs), x_(x) {
    const int64_t most = features.size() / channels_ + 2;
    pieces_ = Workspace<Piece>(WorkspaceUse::kRow, 2 * most);
    joined_ = pieces_ + most;
    const WindowAxis* axes = windows_.axes;
    for (int64_t feature = features.begin; feature < features.end;) {
      const uint32_t tap = uint32_t(feature) / uint32_t(channels_), line = tap / axes[2].taps;
      Piece piece{
          {int32_t(line / axes[1].taps), int32_t(line % axes[1].taps), int32_t(tap % axes[2].taps)},
          feature - tap * channels_};
      piece.offset =
          piece.channel + channels_ * windows_.SourcePoint(0, piece.taps[0] * axes[0].tap_step,
                                                           piece.taps[1] * axes[1].tap_step,
                                                           piece.taps[2] * axes[2].tap_step);
      piece.to = feature - features.begin;
      piece.size = Min(channels_ - piece.channel, features.end - feature);
      feature += piece.size;
      pieces_[count_++] = piece;
      Piece* const last = joined_count_ ? &joined_[joined_count_ - 1] : nullptr;
      if (last && last->offset + last->size == piece.offset) {
        last->size += piece.size;
      } else {
        joined_[joined_count_++] = piece;
      }
    }
  }

  void Copy(Range points, View to, int64_t stride) const {
    const WindowAxis* axes = windows_.axes;
    Window window = windows_.At(points.begin);
    for (int64_t point = points.begin; point < points.end; ++point, to = to + stride) {
      int32_t origin[kAxes];
      bool is_inside = true;
      for (int i = 0; i < kAxes; ++i) {
        origin[i] = window.at[i] * axes[i].step + axes[i].origin;
        const int32_t other_end = origin[i] + (axes[i].taps - 1) * axes[i].tap_step;
        is_inside &= axes[i].divisor == 1 && Min(origin[i], other_end) >= 0 &&
                     Max(origin[i], other_end) < axes[i].source;
      }
      if (is_inside) {
        const View first =
            x_ + windows_.SourcePoint(window.image, origin[0], origin[1], origin[2]) * channels_;
        for (const Piece* p = joined_; p < joined_ + joined_count_; ++p)
          CopyRun(first + p->offset, to + p->to, p->size);
      } else {
        CopyChecked(window, to);
      }
      int axis = kAxes - 1;
      for (; axis >= 0 && ++window.at[axis] == axes[axis].positions; --axis) window.at[axis] = 0;
      window.image += axis < 0;
    }
  }

 private:
  static JAXDENSE_INLINE void CopyRun(View from, View to, int64_t size) {
    constexpr DType kPlain = kTypeOf<Real>;
    if (from.dtype != kPlain || to.dtype != kPlain || size < kLanes<Real>)
      return Convert<Real>(from, to, size);
    // The last vector overlaps the one before it, which is quicker than a mask.
    for (int64_t i = 0; i < size - kLanes<Real>; i += kLanes<Real>)
      Store(to.as<Real>() + i, Load(from.as<Real>() + i));
    Store(to.as<Real>() + size - kLanes<Real>, Load(from.as<Real>() + size - kLanes<Real>));
  }

  void CopyChecked(const Window& window, View to) const {
    for (const Piece* p = pieces_; p < pieces_ + count_; ++p) {
      int32_t at[kAxes];
      for (int i = 0; i < kAxes; ++i) at[i] = windows_.SourceAlong(i, window.at[i], p->taps[i]);
      if ((at[0] | at[1] | at[2]) < 0) {
        __builtin_memset((to + p->to).data, 0, p->size * ByteWidth(to.dtype));
      } else {
        CopyRun(
            x_ + (windows_.SourcePoint(window.image, at[0], at[1], at[2]) * channels_ + p->channel),
            to + p->to, p->size);
      }
    }
  }

  const Windows windows_;
  const int64_t channels_;
  const View x_;
  Piece *pieces_, *joined_;  // for windows that meet the padding, and for those that do not
  int64_t count_ = 0, joined_count_ = 0;
};

// A is the windows: one for each row, or for the filter gradient one for each k.
template <class Real>
struct Gathering : MatrixFactors<Real>, ActivationEpilogue<Real> {
  const Conv& conv;
  View x;
  bool transposed;

  Rows<Real> LoadA(Range rows, Range depth, Real* buffer) const {
    const int64_t stride = transposed ? kStripRows : StripStride<Real>(depth.size());
    Gatherer<Real>(conv, x, transposed ? rows : depth)
        .Copy(transposed ? depth : rows, ViewOf(buffer), stride);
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
      Gatherer<Real>(c, x, patch.columns)
          .Copy({points.begin + patch.rows.begin, points.begin + patch.rows.end},
                to + patch.rows.begin * c.depth(), c.depth());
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
