// Moves values between an image and the matrix [windows, features], on the CPU.
#pragma once

#include "cpu/memory.h"
#include "cpu/simd.h"
#include "ops/conv/op.h"

namespace jaxdense::JAXDENSE_TARGET {

// `count` runs of `size` elements, in the image and in the matrix.
struct Runs {
  int64_t count, size;
  int64_t source_line;  // the first point of the image's line that they lie in; -1 in the padding
  int64_t in_image, image_stride, in_matrix;
};

// Some features of the windows, cut once into pieces that lie side by side in the image.
class WindowPieces {
 public:
  WindowPieces(const Conv& conv, Range features) : windows_(conv.windows), channels_(conv.inputs) {
    const int64_t most = features.size() / channels_ + 2;
    taps_ = Workspace<Piece>(WorkspaceUse::kRow, 2 * most);
    joined_ = taps_ + most;
    const WindowAxis &middle = windows_.axes[1], &last = windows_.axes[2];
    for (int64_t feature = features.begin; feature < features.end;) {
      const uint32_t tap = uint32_t(feature) / uint32_t(channels_), line = tap / last.taps;
      const int64_t channel = feature - tap * channels_;
      const Piece piece{
          {int32_t(line / middle.taps), int32_t(line % middle.taps), int32_t(tap % last.taps)},
          channel,
          feature - features.begin,
          Min(channels_ - channel, features.end - feature)};
      feature += piece.size;
      if (tap_count_ > 0 && piece.taps[2] > 0 && last.tap_step == 1) {
        joined_[joined_count_ - 1].size += piece.size;
      } else {
        joined_[joined_count_++] = piece;
      }
      taps_[tap_count_++] = piece;
    }
    if (last.divisor > 1) return;
    const int64_t span = (last.taps - 1) * last.tap_step;
    const auto first_reaching = [&](int64_t place) {
      return CeilDiv(Max<int64_t>(0, place - last.origin), last.step);
    };
    inner_ = {first_reaching(-Min<int64_t>(0, span)),
              first_reaching(last.source - Max<int64_t>(0, span))};
  }

  // Calls move(runs) for all values of the windows at `points`, which are rows `stride` apart.
  template <class Move>
  JAXDENSE_INLINE void ForEach(Range points, int64_t stride, const Move& move) const {
    const WindowAxis& last = windows_.axes[2];
    for (int64_t point = points.begin; point < points.end;) {
      const Window window = windows_.At(point);
      const int64_t first = window.at[2];
      const int64_t end = Min<int64_t>(last.positions, first + points.end - point);
      const auto move_piece = [&](const Piece& piece, int64_t line, int64_t position, int64_t count,
                                  int64_t place) JAXDENSE_INLINE_LAMBDA {
        move(Runs{count, piece.size, line, (line + place) * channels_ + piece.channel,
                  last.step * channels_,
                  (point - points.begin + position - first) * stride + piece.feature});
      };
      Range inner{Min(end, Max(first, inner_.begin)), Min(end, inner_.end)};
      inner.end = Max(inner.begin, inner.end);
      for (const Piece* p = joined_; inner.size() > 0 && p < joined_ + joined_count_; ++p) {
        move_piece(*p, LineOf(window, *p), inner.begin, inner.size(),
                   inner.begin * last.step + last.origin + p->taps[2] * last.tap_step);
      }
      for (const Piece* p = taps_; inner.size() < end - first && p < taps_ + tap_count_; ++p) {
        const int64_t line = LineOf(window, *p);
        for (int64_t position = first;; ++position) {
          if (position == inner.begin) position = inner.end;
          if (position == end) break;
          const int32_t place = windows_.SourceAlong(2, position, p->taps[2]);
          move_piece(*p, place < 0 ? -1 : line, position, 1, place);
        }
      }
      point += end - first;
    }
  }

 private:
  struct Piece {
    int32_t taps[kAxes];
    int64_t channel, feature, size;
  };

  JAXDENSE_INLINE int64_t LineOf(const Window& window, const Piece& piece) const {
    const int32_t i = windows_.SourceAlong(0, window.at[0], piece.taps[0]);
    const int32_t j = windows_.SourceAlong(1, window.at[1], piece.taps[1]);
    return (i | j) < 0 ? -1 : windows_.SourcePoint(window.image, i, j, 0);
  }

  const Windows windows_;
  const int64_t channels_;
  // The windows at `inner_` along a line meet no padding there, so their taps can be joined.
  Range inner_{0, 0};
  Piece *taps_, *joined_;
  int64_t tap_count_ = 0, joined_count_ = 0;
};

// Copies those features of the windows at `points` to the rows of `to`.
template <class Real>
void Gather(const Conv& conv, View x, Range points, Range features, View to, int64_t stride) {
  const bool plain = x.dtype == kTypeOf<Real> && to.dtype == kTypeOf<Real>;
  WindowPieces(conv, features).ForEach(points, stride, [=](Runs r) JAXDENSE_INLINE_LAMBDA {
    for (; r.count > 0; --r.count, r.in_image += r.image_stride, r.in_matrix += stride) {
      ForVectors<Real>({0, r.size}, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
        if (r.source_line < 0) {
          Store(to, r.in_matrix + i, Vec<Real>{}, count);
        } else if (plain) {
          Store(to.as<Real>() + r.in_matrix + i, Load(x.as<Real>() + r.in_image + i, count), count);
        } else {
          Store(to, r.in_matrix + i, Load<Real>(x, r.in_image + i, count), count);
        }
      });
    }
  });
}

// The reverse: adds whole windows to the image, but only to its lines that begin within `band`.
template <class Real>
void Scatter(const Conv& conv, const Real* rows, Range points, Range band, Real* image) {
  const int64_t depth = conv.depth();
  WindowPieces(conv, {0, depth}).ForEach(points, depth, [=](Runs r) JAXDENSE_INLINE_LAMBDA {
    if (r.source_line < band.begin || r.source_line >= band.end) return;
    for (; r.count > 0; --r.count, r.in_image += r.image_stride, r.in_matrix += depth) {
      ForVectors<Real>({0, r.size}, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
        Real* const sum = image + r.in_image + i;
        Store(sum, Load(sum, count) + Load(rows + r.in_matrix + i, count), count);
      });
    }
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
