// Windows that slide over images: the geometry of convolution and pooling. There are always three
// spatial axes; fewer are padded in front with axes of size 1.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

class Call;

inline constexpr int kAxes = 3;

// Tap t of the window at position p lies at (p * step + t * tap_step + origin) / divisor in the
// source, if that is a whole number within it. Every term fits 32 bits.
struct WindowAxis {
  int32_t positions, source, taps, step, tap_step, origin, divisor;
};

// The taps that hit the source along one axis.
struct TapRun {
  int32_t count, tap, tap_step, source, source_step;
};

struct Window {
  int64_t image;
  int32_t at[kAxes];
};

struct Windows {
  int64_t images;
  WindowAxis axes[kAxes];

  // From each output position to the input. The operand "x", or else "dy", gives the batch.
  static Windows Parse(Call& call);

  JAXDENSE_INLINE int64_t points() const {
    return images * axes[0].positions * axes[1].positions * axes[2].positions;
  }
  JAXDENSE_INLINE int64_t source_points() const {
    return images * axes[0].source * axes[1].source * axes[2].source;
  }
  JAXDENSE_INLINE int32_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  // From each input position to the outputs whose windows hold it.
  JAXDENSE_INLINE Windows Transposed() const {
    Windows other{images, {}};
    for (int i = 0; i < kAxes; ++i) {
      const WindowAxis& a = axes[i];
      other.axes[i] = {a.source, a.positions, a.taps, 1, -a.tap_step, -a.origin, a.step};
    }
    return other;
  }

  JAXDENSE_INLINE Window At(int64_t point) const {
    const uint32_t per_image = axes[0].positions * axes[1].positions * axes[2].positions;
    const uint32_t within = point % per_image, line = within / axes[2].positions;
    return {point / per_image,
            {int32_t(line / axes[1].positions), int32_t(line % axes[1].positions),
             int32_t(within % axes[2].positions)}};
  }

  JAXDENSE_INLINE int64_t SourcePoint(int64_t image, int32_t i, int32_t j, int32_t k) const {
    return ((image * axes[0].source + i) * axes[1].source + j) * axes[2].source + k;
  }

  // Where a tap lies along an axis, or -1.
  JAXDENSE_INLINE int32_t SourceAlong(int axis, int32_t position, int32_t tap) const {
    const WindowAxis& a = axes[axis];
    int32_t place = position * a.step + tap * a.tap_step + a.origin;
    if (a.divisor > 1) place = place % a.divisor ? -1 : place / a.divisor;
    return place >= 0 && place < a.source ? place : -1;
  }

  // The source point under a tap, or -1.
  JAXDENSE_INLINE int64_t Source(const Window& window, uint32_t tap) const {
    const uint32_t line = tap / axes[2].taps;
    const int32_t i = SourceAlong(0, window.at[0], line / axes[1].taps);
    const int32_t j = SourceAlong(1, window.at[1], line % axes[1].taps);
    const int32_t k = SourceAlong(2, window.at[2], tap % axes[2].taps);
    return (i | j | k) < 0 ? -1 : SourcePoint(window.image, i, j, k);
  }

  JAXDENSE_INLINE TapRun RunAlong(int axis, int32_t position) const {
    const WindowAxis& a = axes[axis];
    const int32_t first = position * a.step + a.origin, last = first + (a.taps - 1) * a.tap_step;
    // The usual cases: a window that is wholly inside, and windows that do not overlap.
    if (a.divisor == 1 && Min(first, last) >= 0 && Max(first, last) < a.source)
      return {a.taps, 0, 1, first, a.tap_step};
    if (a.divisor >= a.taps && a.tap_step == -1 && first >= 0) {
      const int32_t source = first / a.divisor, tap = first % a.divisor;
      return {tap < a.taps && source < a.source, tap, 0, source, 0};
    }
    TapRun run{};
    for (int32_t tap = 0; tap < axes[axis].taps; ++tap) {
      const int32_t source = SourceAlong(axis, position, tap);
      if (source < 0) continue;
      if (run.count == 0) run.tap = tap, run.source = source;
      if (run.count == 1) run.tap_step = tap - run.tap, run.source_step = source - run.source;
      ++run.count;
    }
    return run;
  }
};

// The taps of one window that hit the source.
class Hits {
 public:
  JAXDENSE_INLINE Hits(const Windows& windows, const Window& window) {
    int64_t source_pitch = windows.axes[kAxes - 1].source;
    int32_t tap_pitch = windows.axes[kAxes - 1].taps;
    JAXDENSE_UNROLL
    for (int i = kAxes - 2; i >= 0; --i) {
      const TapRun run = windows.RunAlong(i, window.at[i]);
      counts_[i] = run.count;
      line_tap_ += run.tap * tap_pitch;
      line_source_ += run.source * source_pitch;
      tap_steps_[i] = run.tap_step * tap_pitch;
      source_steps_[i] = run.source_step * source_pitch;
      tap_pitch *= windows.axes[i].taps;
      source_pitch *= windows.axes[i].source;
    }
    line_source_ += window.image * source_pitch;
    MoveTo(windows, window.at[kAxes - 1]);
  }

  // To another position along the last axis.
  JAXDENSE_INLINE void MoveTo(const Windows& windows, int32_t position) {
    const TapRun run = windows.RunAlong(kAxes - 1, position);
    counts_[kAxes - 1] = run.count;
    tap_ = line_tap_ + run.tap;
    source_ = line_source_ + run.source;
    tap_steps_[kAxes - 1] = run.tap_step;
    source_steps_[kAxes - 1] = run.source_step;
  }

  JAXDENSE_INLINE int32_t first_tap() const { return tap_; }

  // Calls body(tap, source point) in the order of the taps.
  template <class Body>
  JAXDENSE_INLINE void ForEach(const Body& body) const {
    for (int32_t i = 0; i < counts_[0]; ++i) {
      for (int32_t j = 0; j < counts_[1]; ++j) {
        int64_t tap = tap_ + i * tap_steps_[0] + j * tap_steps_[1];
        int64_t source = source_ + i * source_steps_[0] + j * source_steps_[1];
        for (int32_t k = 0; k < counts_[2]; ++k, tap += tap_steps_[2], source += source_steps_[2])
          body(tap, source);
      }
    }
  }

 private:
  int32_t counts_[kAxes], tap_steps_[kAxes], line_tap_ = 0, tap_;
  int64_t source_steps_[kAxes], line_source_ = 0, source_;
};

// Calls body(point, hits) for each of `points`. The windows of one line share most of their set-up.
template <class Body>
JAXDENSE_INLINE void ForEachWindow(const Windows& windows, Range points, const Body& body) {
  for (int64_t point = points.begin; point < points.end;) {
    const Window window = windows.At(point);
    Hits hits(windows, window);
    for (int32_t position = window.at[kAxes - 1];; hits.MoveTo(windows, position)) {
      body(point, hits);
      if (++point == points.end || ++position == windows.axes[kAxes - 1].positions) break;
    }
  }
}

}  // namespace jaxdense
