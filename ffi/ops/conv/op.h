// Convolution's three passes. Images are [points, channels] and filters [taps, inputs, outputs].
// Groups of channels arrive as the call's groups, except that `direct` knows depthwise filters.
#pragma once

#include "common/options.h"
#include "common/windows.h"

namespace jaxdense {

enum class ConvAlgorithm : int32_t { kImplicitGemm, kGemm, kDirect, kWinograd };

struct Conv {
  int64_t groups;
  DType real;
  ConvAlgorithm algorithm;
  Windows windows;
  int64_t inputs, outputs;  // channels
  bool depthwise;           // the filter is [taps, channels]
  bool exact;
  int64_t chunk;   // points (gemm) or tiles (winograd) that the scratch buffer holds at a time
  int64_t splits;  // parts of the filter gradient's sum; for winograd, of the tiles in any pass
  Buffer scratch;

  // The rows of the filter as a matrix.
  JAXDENSE_INLINE int64_t depth() const { return windows.taps() * (depthwise ? 1 : inputs); }
};

// z = conv(x, w) + bias, y = activation(z).
struct ConvArgs {
  Conv conv;
  Buffer x, w, bias, y, z;
  ActivationOptions activation;

  static ConvArgs Parse(Call& call);
};

// For all algorithms but gemm, this is a convolution of dy over transposed windows, whose filter
// the caller has transposed to [taps, outputs, inputs]. gemm sums into a dx of the arithmetic type.
struct ConvDataArgs {
  ConvArgs as_forward;

  static ConvDataArgs Parse(Call& call);
};

struct ConvFilterArgs {
  Conv conv;
  Buffer x, dy, dw;  // dw has the arithmetic type

  static ConvFilterArgs Parse(Call& call);
};

// Winograd's F(2 x 2, 3 x 3) works on tiles of 4 x 4.
inline constexpr int kWinogradPlanes = 16;

}  // namespace jaxdense
