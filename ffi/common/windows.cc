#include "common/windows.h"

#include "common/call.h"

namespace jaxdense {

Windows Windows::Parse(Call& call) {
  // Three terms of this size add up within 32 bits.
  constexpr int64_t kLimit = 1 << 29;
  Windows windows{};
  double inputs = 1, outputs = 1, taps = 1;
  for (int i = 0; i < kAxes; ++i) {
    const auto read = [&](const char* name, int64_t lowest) {
      return static_cast<int32_t>(call.Integer(Numbered(name, i), lowest, kLimit));
    };
    const WindowAxis& axis = windows.axes[i] = {read("output", 1),
                                                read("input", 1),
                                                read("window", 1),
                                                read("stride", 1),
                                                read("dilation", 1),
                                                -read("padding", -kLimit),
                                                1};
    if (int64_t{axis.positions - 1} * axis.step > kLimit ||
        int64_t{axis.taps - 1} * axis.tap_step > kLimit) {
      Refuse("a window reaches past 2^29 elements");
    }
    inputs *= axis.source, outputs *= axis.positions, taps *= axis.taps;
  }
  // Pooling keeps a tap's number in a float.
  if (inputs > kLimit || outputs > kLimit || taps > 1 << 24)
    Refuse("an image or a window is too large");
  const bool has_input = call.Has("x");
  const int64_t rows = call.ShapeOf(has_input ? "x" : "dy").rows;
  const int64_t per_image = has_input ? inputs : outputs;
  if (rows % per_image) Refuse("the operand does not hold whole images");
  windows.images = rows / per_image;
  return windows;
}

}  // namespace jaxdense
