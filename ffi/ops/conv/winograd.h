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

template <class Body>
JAXDENSE_FORMULA void ForTile(const Body& body) {
  JAXDENSE_FOR_QUAD(i) {
    JAXDENSE_FOR_QUAD(j) body(i, j);
  }
}

// A tile's 16 values lie in 16 planes, `pitch` elements apart.
template <class Lanes, class Real, class V>
JAXDENSE_FORMULA void GetPlanes(const Lanes& lanes, const Real* first, int64_t pitch,
                                V (&t)[4][4]) {
  ForTile([&](int i, int j)
              JAXDENSE_INLINE_LAMBDA { t[i][j] = lanes.Get(ViewOf(first + (4 * i + j) * pitch)); });
}

template <class Lanes, class Real, class V>
JAXDENSE_FORMULA void SetPlanes(const Lanes& lanes, Real* first, int64_t pitch,
                                const V (&t)[4][4]) {
  ForTile([&](int i, int j)
              JAXDENSE_INLINE_LAMBDA { lanes.Set(ViewOf(first + (4 * i + j) * pitch), t[i][j]); });
}

// One of a tile's four output points, or -1 past the edge.
JAXDENSE_FORMULA int64_t OutputOf(const Conv& c, const Window& tile, int corner) {
  const int64_t height = c.windows.axes[1].positions, width = c.windows.axes[2].positions;
  const int64_t row = 2 * tile.at[1] + corner / 2, column = 2 * tile.at[2] + corner % 2;
  return row < height && column < width ? (tile.image * height + row) * width + column : -1;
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
  ForEachPoint<Real>(context, c.groups, c.inputs, c.outputs, 80,
                     [=] JAXDENSE_LAMBDA(int64_t group, int64_t input, Channels<Real> channels) {
                       const int64_t plane = c.inputs * c.outputs;
                       const View w = args.w[group] + input * c.outputs;
                       channels.ForEach([&](auto lanes) {
                         using V = ValuesOf<decltype(lanes)>;
                         V t[4][4];
                         ForTile([&](int i, int j) JAXDENSE_INLINE_LAMBDA {
                           const int tap = flipped ? 8 - 3 * i - j : 3 * i + j;
                           t[i][j] = i < 3 && j < 3 ? lanes.Get(w + tap * plane) : V{};
                         });
                         TransformTile(t, [](V& a, V& b, V& c, V& d) {
                           d = c;
                           c = (a - b + d) / 2;
                           b = (a + b + d) / 2;
                         });
                         SetPlanes(lanes, c.scratch[group].as<Real>() + input * c.outputs, plane,
                                   t);
                       });
                     });
}

template <class Real>
void TransformInputs(const Conv c, const Windows tiles, View x, Range chunk, Real* planes,
                     Context context) {
  ForEachPoint<Real>(context, 1, chunk.size(), c.inputs, 90,
                     [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
                       const Window tile = tiles.At(chunk.begin + index);
                       // Offsets in x; the padding's stay negative in every sum.
                       int64_t rows[4], columns[4];
                       JAXDENSE_FOR_QUAD(i) {
                         const int32_t row = tiles.SourceAlong(1, tile.at[1], i);
                         const int32_t column = tiles.SourceAlong(2, tile.at[2], i);
                         rows[i] = row < 0 ? INT64_MIN / 2
                                           : tiles.SourcePoint(tile.image, 0, row, 0) * c.inputs;
                         columns[i] = column < 0 ? INT64_MIN / 2 : column * c.inputs;
                       }
                       channels.ForEach(x, [&](auto lanes, View x) JAXDENSE_INLINE_LAMBDA {
                         using V = ValuesOf<decltype(lanes)>;
                         V t[4][4];
                         ForTile([&](int i, int j) JAXDENSE_INLINE_LAMBDA {
                           const int64_t offset = rows[i] + columns[j];
                           t[i][j] = offset < 0 ? V{} : lanes.Get(x + offset);
                         });
                         TransformTile(t, [](V& a, V& b, V& c, V& d) JAXDENSE_INLINE_LAMBDA {
                           const V sum = b + c;
                           a = a - c;
                           d = b - d;
                           c = c - b;
                           b = sum;
                         });
                         SetPlanes(lanes, planes + index * c.inputs, c.chunk * c.inputs, t);
                       });
                     });
}

template <class Real>
void TransformOutputs(const ConvArgs args, const Windows tiles, int64_t group, Range chunk,
                      const Real* planes, Context context) {
  const Conv c = args.conv;
  ForEachPoint<Real>(context, 1, chunk.size(), c.outputs, 80,
                     [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
                       const Window tile = tiles.At(chunk.begin + index);
                       const Outputs outputs(args, group);
                       channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
                         using V = ValuesOf<decltype(lanes)>;
                         V t[4][4];
                         GetPlanes(lanes, planes + index * c.outputs, c.chunk * c.outputs, t);
                         TransformTile(t, [](V& a, V& b, V& c, V& d) JAXDENSE_INLINE_LAMBDA {
                           a = a + b + c;
                           b = b - c - d;
                         });
                         JAXDENSE_FOR_QUAD(i) {
                           if (const int64_t point = OutputOf(c, tile, i); point >= 0)
                             outputs.Finish(lanes, args.y.dtype, point, t[i / 2][i % 2]);
                         }
                       });
                     });
}

// The transpose of TransformOutputs, from dy to planes.
template <class Real>
void TransformGradients(const Conv c, const Windows tiles, View dy, Range chunk, Real* planes,
                        Context context) {
  ForEachPoint<Real>(context, 1, chunk.size(), c.outputs, 60,
                     [=] JAXDENSE_LAMBDA(int64_t, int64_t index, Channels<Real> channels) {
                       const Window tile = tiles.At(chunk.begin + index);
                       channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
                         using V = ValuesOf<decltype(lanes)>;
                         V t[4][4] = {};
                         JAXDENSE_FOR_QUAD(i) {
                           if (const int64_t point = OutputOf(c, tile, i); point >= 0)
                             t[i / 2][i % 2] = lanes.Get(dy + point * c.outputs);
                         }
                         TransformTile(t, [](V& a, V& b, V& c, V& d) JAXDENSE_INLINE_LAMBDA {
                           c = a - b;
                           d = -b;
                           b = a + b;
                         });
                         SetPlanes(lanes, planes + index * c.outputs, c.chunk * c.outputs, t);
                       });
                     });
}

// The transpose of TransformFilters. It adds to dw unless the chunk is the first.
template <class Real>
void TransformFilterGradient(const Conv c, const Real* planes, bool is_first, Real* dw,
                             Context context) {
  ForEachPoint<Real>(context, 1, c.inputs, c.outputs, 80,
                     [=] JAXDENSE_LAMBDA(int64_t, int64_t input, Channels<Real> channels) {
                       const int64_t plane = c.inputs * c.outputs;
                       channels.ForEach([&](auto lanes) JAXDENSE_INLINE_LAMBDA {
                         using V = ValuesOf<decltype(lanes)>;
                         V t[4][4];
                         GetPlanes(lanes, planes + input * c.outputs, plane, t);
                         TransformTile(t, [](V& a, V& b, V& c, V& d) JAXDENSE_INLINE_LAMBDA {
                           const V mean = (b + c) / 2;
                           a = a + mean;
                           b = (b - c) / 2;
                           c = mean + d;
                         });
                         ForTile([&](int i, int j) JAXDENSE_INLINE_LAMBDA {
                           if (i == 3 || j == 3) return;
                           const View sum = ViewOf(dw + (3 * i + j) * plane + input * c.outputs);
                           lanes.Set(sum, is_first ? t[i][j] : lanes.Get(sum) + t[i][j]);
                         });
                       });
                     });
}

// The scratch buffer holds the planes of `filter_sets` filters, then for each split those of a
// chunk's inputs and outputs, and for the filter gradient each split's share of it.
struct Planes {
  Buffer filters, inputs, outputs;
  View shares;

  Planes(const Conv& c, int64_t group, int64_t split, int64_t filter_sets) {
    shares = c.scratch[group];
    const auto take = [&](int64_t size, int64_t sets) {
      const View own = shares + split % sets * kWinogradPlanes * size;
      shares = shares + sets * kWinogradPlanes * size;
      return Matrices(own, size, kWinogradPlanes);
    };
    filters = take(c.inputs * c.outputs, filter_sets);
    inputs = take(c.chunk * c.inputs, c.splits);
    outputs = take(c.chunk * c.outputs, c.splits);
  }
};

// Calls body(group, split, chunk, is_first, context) for the chunks of each split in order.
template <class Body>
void ForEachChunkOfSplits(const Conv& c, int64_t tiles, Context context, const Body& body) {
  const double cost = double(c.groups) * tiles * c.inputs * c.outputs;
  ForEachTask(context, c.groups * c.splits, cost, [&](int64_t task, Context own) {
    const int64_t split = task % c.splits;
    const Range mine{tiles * split / c.splits, tiles * (split + 1) / c.splits};
    for (int64_t i = 0; i < CeilDiv(mine.size(), c.chunk); ++i)
      body(task / c.splits, split, Slice(mine, c.chunk, i), i == 0, own);
  });
}

template <class Real>
void Winograd(const ConvArgs& args, Context context) {
  const Conv& c = args.conv;
  const Windows tiles = TilesOf(c.windows);
  TransformFilters<Real>(args, context);
  const auto convolve = [&](int64_t group, int64_t split, Range chunk, bool, Context own) {
    const Planes p(c, group, split, 1);
    TransformInputs(c, tiles, args.x[group], chunk, p.inputs[0].as<Real>(), own);
    const Factors factors = FactorsFor(c, chunk.size(), c.outputs, c.inputs, p.inputs, p.filters);
    Run(ProductArgs{factors, {}, {}, p.outputs}, own);
    TransformOutputs(args, tiles, group, chunk, p.outputs[0].as<Real>(), own);
  };
  ForEachChunkOfSplits(c, tiles.points(), context, convolve);
}

template <class Real>
void WinogradFilter(const ConvFilterArgs& args, Context context) {
  Conv c = args.conv;
  const Windows tiles = TilesOf(c.windows);
  c.splits = Min(c.splits, tiles.points());  // so that each writes its share
  const auto add = [&](int64_t group, int64_t split, Range chunk, bool is_first, Context own) {
    const Planes p(c, group, split, c.splits);
    TransformInputs(c, tiles, args.x[group], chunk, p.inputs[0].as<Real>(), own);
    TransformGradients(c, tiles, args.dy[group], chunk, p.outputs[0].as<Real>(), own);
    Factors factors = FactorsFor(c, c.inputs, c.outputs, chunk.size(), p.inputs, p.outputs);
    factors.transpose_a = true;
    Run(ProductArgs{factors, {}, {}, p.filters}, own);
    TransformFilterGradient(c, p.filters[0].as<Real>(), is_first,
                            p.shares.as<Real>() + split * args.dw.size, own);
  };
  ForEachChunkOfSplits(c, tiles.points(), context, add);
  const Buffer shares = Matrices(Planes(c, 0, 0, c.splits).shares, c.scratch.size, c.groups);
  SumArrays<Real>(context, c.groups, shares, c.splits, c.depth(), c.outputs, false, args.dw);
}

}  // namespace jaxdense::JAXDENSE_TARGET
