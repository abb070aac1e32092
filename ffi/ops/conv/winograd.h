// Winograd's F(2 x 2, 3 x 3), as Lavin and Gray give it: 16 products for 2 x 2 outputs, not 36.
//
// Filters and 4 x 4 tiles of the input are transformed into 16 planes, each plane is one matrix
// product, and the results are transformed back. All planes have the arithmetic type.
#pragma once

#include "ops/conv/gemm.h"

namespace jaxdense::JAXDENSE_TARGET {

// Applies a transform of four values down the columns of a tile, and then along its rows.
template <class V, class Transform>
JAXDENSE_FORMULA void TransformTile(V (&t)[4][4], const Transform& transform) {
  JAXDENSE_FOR_QUAD(j) transform(t[0][j], t[1][j], t[2][j], t[3][j]);
  JAXDENSE_FOR_QUAD(i) transform(t[i][0], t[i][1], t[i][2], t[i][3]);
}

// The tiles as windows of 4 x 4 at a stride of 2. Transposed windows run backwards, which is the
// same as running forwards from their other end with the filter flipped.
inline Windows TilesOf(Windows windows) {
  for (int i = 1; i < kAxes; ++i) {
    const WindowAxis& a = windows.axes[i];
    windows.axes[i] = {
        (a.positions + 1) / 2, a.source, 4, 2, 1, a.origin + (a.tap_step < 0 ? -2 : 0), 1};
  }
  return windows;
}

template <class Real>
void TransformFilters(const ConvArgs args, Context context) {
  const Conv c = args.conv;
  const bool flipped = c.windows.axes[1].tap_step < 0;
  ForEachPoint<Real>(
      context, c.groups, c.inputs, c.outputs, 80,
      [=] JAXDENSE_LAMBDA(int64_t group, int64_t input, Channels<Real> channels) {
        const int64_t plane = c.inputs * c.outputs;
        const View w = args.w[group] + input * c.outputs, to = c.scratch[group] + input * c.outputs;
        channels.ForEach([&](auto lanes) {
          using V = ValuesOf<decltype(lanes)>;
          V t[4][4];
          JAXDENSE_FOR_QUAD(i) {
            JAXDENSE_FOR_QUAD(j)
              t[i][j] = i < 3 && j < 3
                            ? lanes.Get(w + (flipped ? 8 - 3 * i - j : 3 * i + j) * plane)
                            : V{};
          }
          TransformTile(t, [](V& a, V& b, V& c, V& d) {
            d = c;
            c = (a - b + d) / 2;
            b = (a + b + d) / 2;
          });
          JAXDENSE_FOR_QUAD(i) {
            JAXDENSE_FOR_QUAD(j) lanes.Set(to + (4 * i + j) * plane, t[i][j]);
          }
        });
      });
}

template <class Real>
void TransformInputs(const Conv c, const Windows tiles, View x, Range chunk, Real* planes,
                     Context context) {
  ForEachPoint<Real>(
      context, 1, chunk.size(), c.inputs, 90,
      [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
        const Window tile = tiles.At(chunk.begin + index);
        int32_t rows[4], columns[4];
        JAXDENSE_FOR_QUAD(i)
          rows[i] = tiles.SourceAlong(1, tile.at[1], i),
          columns[i] = tiles.SourceAlong(2, tile.at[2], i);
        channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
          using V = ValuesOf<decltype(lanes)>;
          V t[4][4];
          JAXDENSE_FOR_QUAD(i) {
            JAXDENSE_FOR_QUAD(j) {
              t[i][j] = (rows[i] | columns[j]) < 0
                            ? V{}
                            : lanes.Get(x + tiles.SourcePoint(tile.image, 0, rows[i], columns[j]) *
                                                c.inputs);
            }
          }
          TransformTile(t, [](V& a, V& b, V& c, V& d) JAXDENSE_INLINE_LAMBDA {
            const V sum = b + c;
            a = a - c;
            d = b - d;
            c = c - b;
            b = sum;
          });
          JAXDENSE_FOR_QUAD(i) {
            JAXDENSE_FOR_QUAD(j)
              lanes.Set(ViewOf(planes + ((4 * i + j) * c.chunk + index) * c.inputs), t[i][j]);
          }
        });
      });
}

template <class Real>
void TransformOutputs(const ConvArgs args, const Windows tiles, int64_t group, Range chunk,
                      const Real* planes, Context context) {
  const Conv c = args.conv;
  ForEachPoint<Real>(
      context, 1, chunk.size(), c.outputs, 80,
      [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
        const Window tile = tiles.At(chunk.begin + index);
        const Outputs outputs(args, group);
        const int64_t height = c.windows.axes[1].positions, width = c.windows.axes[2].positions;
        channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
          using V = ValuesOf<decltype(lanes)>;
          V t[4][4];
          JAXDENSE_FOR_QUAD(i) {
            JAXDENSE_FOR_QUAD(j)
              t[i][j] = lanes.Get(ViewOf(planes + ((4 * i + j) * c.chunk + index) * c.outputs));
          }
          TransformTile(t, [](V& a, V& b, V& c, V& d) JAXDENSE_INLINE_LAMBDA {
            a = a + b + c;
            b = b - c - d;
          });
          JAXDENSE_FOR_QUAD(i) {
            const int64_t row = 2 * tile.at[1] + i / 2, column = 2 * tile.at[2] + i % 2;
            if (row < height && column < width)
              outputs.Finish(lanes, args.y.dtype, (tile.image * height + row) * width + column,
                             t[i / 2][i % 2]);
          }
        });
      });
}

template <class Real>
void Winograd(const ConvArgs& args, Context context) {
  const Conv& c = args.conv;
  const Windows tiles = TilesOf(c.windows);
  TransformFilters<Real>(args, context);
  ForEachChunk(c, tiles.points(), [&](int64_t group, Range chunk, View filters) {
    const View inputs = filters + kWinogradPlanes * c.inputs * c.outputs;
    const View outputs = inputs + kWinogradPlanes * c.chunk * c.inputs;
    TransformInputs(c, tiles, args.x[group], chunk, inputs.as<Real>(), context);
    const Factors factors{kWinogradPlanes,
                          chunk.size(),
                          c.outputs,
                          c.inputs,
                          Matrices(inputs, c.chunk * c.inputs, kWinogradPlanes),
                          Matrices(filters, c.inputs * c.outputs, kWinogradPlanes),
                          false,
                          false,
                          c.exact,
                          c.real,
                          1};
    Run(ProductArgs{factors, {}, {}, Matrices(outputs, c.chunk * c.outputs, kWinogradPlanes)},
        context);
    TransformOutputs(args, tiles, group, chunk, outputs.as<Real>(), context);
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
