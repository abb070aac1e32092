#include "cpu/tile.h"

#include "math/activation.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

template <class Real, int kRows, int kVectors>
void Multiply(const Tile<Real>& tile) {
  constexpr int kWidth = kLanes<Real>;
  Vec<Real> sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, v = i % kVectors;
    sums[row][v] =
        tile.start ? Load(tile.start + row * tile.start_stride + v * kWidth) : Vec<Real>{};
  }
  const Real *a = tile.a, *b = tile.b;
  const int64_t a_row = tile.a_row_stride, a_step = tile.a_depth_stride, b_step = tile.b_stride;
  const auto step = [&]() JAXDENSE_INLINE_LAMBDA {
    Vec<Real> b_row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b_row[v] = Load(b + v * kWidth);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const auto a_value = Splat<Vec<Real>>(a[row * a_row]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] += a_value * b_row[v];
    }
    a += a_step;
    b += b_step;
  };
  int64_t k = tile.depth;
  if (Prefetcher* const prefetcher = tile.extras.prefetcher) {
    Prefetcher::Lines lines = prefetcher->row;
    for (const int64_t pace = prefetcher->pace; k >= pace && lines.next; k -= pace) {
      __builtin_prefetch(lines.next, 0, 2);
      if (__builtin_expect((lines.next += kCacheLine) >= lines.end, 0))
        lines = prefetcher->NextRow();
      int64_t left = pace;
      do {
        step();
        asm("" : "+r"(a), "+r"(b));  // or the compiler multiplies to find them after the loop
      } while (--left);
    }
    prefetcher->row = lines;
  }
#pragma GCC unroll 2
  for (; k > 0; --k) step();
  const auto store = [&, c = tile.c, stride = tile.c_stride](const auto& finish)
                         JAXDENSE_INLINE_LAMBDA {
#pragma GCC unroll 32
                           for (int i = 0; i < kRows * kVectors; ++i) {
                             const int64_t offset = i / kVectors * stride + i % kVectors * kWidth;
                             Store(c + offset, finish(sums[i / kVectors][i % kVectors], offset));
                           }
                         };
  constexpr ActivationTag<Activation::kRelu> kRelu;
  if (tile.extras.rectifies) {
    store([&](Vec<Real> sum, int64_t) JAXDENSE_INLINE_LAMBDA { return Activate(kRelu, sum, 0); });
  } else if (const Real* const y = tile.extras.rectified) {
    store([&](Vec<Real> sum, int64_t offset)
              JAXDENSE_INLINE_LAMBDA { return ActivateBackward(kRelu, Load(y + offset), sum, 0); });
  } else {
    store([](Vec<Real> sum, int64_t) JAXDENSE_INLINE_LAMBDA { return sum; });
  }
}

template <class Real, size_t... kShape>
JAXDENSE_INLINE void MultiplyAnyShape(const Tile<Real>& tile, std::index_sequence<kShape...>) {
  static constexpr void (*kKernels[])(const Tile<Real>&) = {
      Multiply<Real, kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
  kKernels[(tile.rows - 1) * kTileVectors + tile.vectors - 1](tile);
}

template <int kRows, class Real>
JAXDENSE_INLINE void AddRowsOfB(const Tile<Real> tile, int64_t k) {
  Vec<Real> factors[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i)
    factors[i] = Splat<Vec<Real>>(tile.a[(k + i) * tile.a_depth_stride]);
  for (int64_t j = 0; j < tile.vectors * kLanes<Real>; j += kLanes<Real>) {
    Vec<Real> sum = Load(tile.c + j);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) sum += factors[i] * Load(tile.b + (k + i) * tile.b_stride + j);
    Store(tile.c + j, sum);
  }
}

template <class Real>
void MultiplyOneRow(const Tile<Real>& tile) {
  for (int64_t j = 0; j < tile.vectors * kLanes<Real>; j += kLanes<Real>) {
    Store(tile.c + j, tile.start ? Load(tile.start + j) : Vec<Real>{});
  }
  int64_t k = 0;
  for (; k + 4 <= tile.depth; k += 4) AddRowsOfB<4>(tile, k);
  for (; k < tile.depth; ++k) AddRowsOfB<1>(tile, k);
}

using Shapes = std::make_index_sequence<kTileRows * kTileVectors>;

}  // namespace

void MultiplyRow(const Tile<float>& tile) { MultiplyOneRow(tile); }
void MultiplyRow(const Tile<double>& tile) { MultiplyOneRow(tile); }
void MultiplyTile(const Tile<float>& tile) { MultiplyAnyShape(tile, Shapes{}); }
void MultiplyTile(const Tile<double>& tile) { MultiplyAnyShape(tile, Shapes{}); }

}  // namespace jaxdense::JAXDENSE_TARGET
