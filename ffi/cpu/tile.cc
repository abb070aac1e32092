#include "cpu/tile.h"

#include "math/activation.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// Left to itself, GCC moves the sums from register to register in an unrolled loop.
template <class V>
JAXDENSE_INLINE V AddProduct(V sum, V a, V b) {
#if defined(__AVX512F__) || (defined(__FMA__) && JAXDENSE_VECTOR_BYTES == 32)
  if constexpr (std::is_same_v<ScalarOf<V>, float>) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
#else
  sum += a * b;
#endif
  return sum;
}

// Strides that are known when compiling (0 stands for the tile's own), and the steps to unroll.
// They save a sixth of the instructions, which shows where a core runs two threads.
template <int kARow, int kADepth, int kB, int kSteps = 4>
struct Layout {
  static constexpr int a_row = kARow, a_depth = kADepth, b = kB, steps = kSteps;
};

template <class Real, int kRows, int kVectors, class Known = Layout<0, 0, 0, 2>>
JAXDENSE_OUTLINED void Multiply(const Tile<Real>& tile) {
  constexpr int kWidth = kLanes<Real>;
  Vec<Real> sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, v = i % kVectors;
    sums[row][v] =
        tile.start ? Load(tile.start + row * tile.start_stride + v * kWidth) : Vec<Real>{};
  }
  const Real *a = tile.a, *b = tile.b;
  const int64_t a_row = Known::a_row ? Known::a_row : tile.a_row_stride;
  const int64_t a_step = Known::a_depth ? Known::a_depth : tile.a_depth_stride;
  const int64_t b_step = Known::b ? Known::b : tile.b_stride;
  const auto step = [&]() JAXDENSE_INLINE_LAMBDA {
    Vec<Real> b_row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b_row[v] = Load(b + v * kWidth);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const auto a_value = Splat<Vec<Real>>(a[row * a_row]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = AddProduct(sums[row][v], a_value, b_row[v]);
    }
    a += a_step;
    b += b_step;
  };
  const auto steps = [&]() JAXDENSE_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int i = 0; i < Known::steps; ++i) step();
  };
  int64_t k = tile.depth;
  if (Prefetcher* const prefetcher = tile.extras.prefetcher) {
    Prefetcher::Lines lines = prefetcher->row;
    const auto prefetch_during = [&](int count, const auto& work) JAXDENSE_INLINE_LAMBDA {
      const int64_t bytes = count * prefetcher->bytes_per_step;
      while (lines.next && k >= count) {
        do {
          __builtin_prefetch(lines.next, 0, 2);
          work();
          lines.next += bytes, k -= count;
        } while (lines.next < lines.end && k >= count);
        if (lines.next >= lines.end) lines = prefetcher->NextRow();
      }
    };
    if (Known::steps * prefetcher->bytes_per_step <= kCacheLine) {
      prefetch_during(Known::steps, steps);
    } else {
      prefetch_during(1, step);
    }
    prefetcher->row = lines;
  }
  for (; k >= Known::steps; k -= Known::steps) steps();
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

template <class Real, int kARow, int kADepth>
JAXDENSE_INLINE void MultiplyWhole(const Tile<Real>& tile) {
  constexpr int kPacked = kTileColumns<Real>;
  if (tile.b_stride == kPacked)
    return Multiply<Real, kTileRows, kTileVectors, Layout<kARow, kADepth, kPacked>>(tile);
  Multiply<Real, kTileRows, kTileVectors, Layout<kARow, kADepth, 0>>(tile);
}

template <class Real, size_t... kShape>
JAXDENSE_INLINE void MultiplyAnyShape(const Tile<Real>& tile, std::index_sequence<kShape...>) {
  static constexpr void (*kKernels[])(const Tile<Real>&) = {
      Multiply<Real, kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
  const size_t shape = (tile.rows - 1) * kTileVectors + tile.vectors - 1;
  const bool is_whole = shape + 1 == sizeof...(kShape);
  if (is_whole && tile.a_depth_stride == 1) return MultiplyWhole<Real, 0, 1>(tile);
  if (is_whole && tile.a_row_stride == 1) return MultiplyWhole<Real, 1, 0>(tile);
  kKernels[shape](tile);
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
