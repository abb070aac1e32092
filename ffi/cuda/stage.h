// One factor's tile in shared memory, and its copy from global memory.
//
// A source is a class with these members. It is a matrix, or gathers one on the fly.
//   kDepthInner: whether consecutive k lie side by side, or else consecutive rows (columns of B).
//   const T* At(outer, inner) const: null where the factor is zero or has ended.
//   bool vectorized: every 16 bytes along `inner` are aligned, and either all there or all null.
#pragma once

#include "cuda/quad.h"

namespace jaxdense::cuda {

// Four warps take 32 x 32 elements each. A larger tile would leave most of a GPU idle at the sizes
// where fusion pays.
inline constexpr int kTile = 64, kTileThreads = 128;

// Writes zeros unless it `reads`. No asynchronous copy takes a single 16-bit element.
template <int kCount, class T>
JAXDENSE_FORMULA void CopyToStage(T* to, const T* from, bool reads) {
  if constexpr (kCount * sizeof(T) >= 4) {
    CopyAsync<kCount * sizeof(T)>(to, from, reads);
  } else {
    *to = reads ? *from : T{};
  }
}

// Each row is padded by 16 bytes, or 32 for float32 along the rows. Then the eight rows that a
// fragment reads at once begin in different banks.
template <class T, bool kDepthInner>
struct Stage {
  static constexpr int kDepth = 128 / sizeof(T), kChunk = 16 / sizeof(T);
  static constexpr int kOuter = kDepthInner ? kTile : kDepth, kInner = kDepthInner ? kDepth : kTile;
  static constexpr int kPitch = kInner + (!kDepthInner && sizeof(T) == 4 ? 8 : kChunk);

  T* data;

  JAXDENSE_FORMULA T* At(int index, int k) const {
    return data + (kDepthInner ? index * kPitch + k : k * kPitch + index);
  }

  // Copies kTile rows from `first` on, and the depth from `k` to at most `k_end`.
  template <class Source>
  JAXDENSE_FORMULA void Fill(const Source& source, int64_t first, int64_t k, int64_t k_end) const {
    const auto address = [&](int outer, int inner) -> const T* {
      if (k + (kDepthInner ? inner : outer) >= k_end) return nullptr;
      return kDepthInner ? source.At(first + outer, k + inner)
                         : source.At(k + outer, first + inner);
    };
    if (source.vectorized) {
      constexpr int kChunks = kInner / kChunk;
#pragma unroll
      for (int i = 0; i < kOuter * kChunks / kTileThreads; ++i) {
        const int outer = threadIdx.x / kChunks + i * (kTileThreads / kChunks);
        const int inner = threadIdx.x % kChunks * kChunk;
        const T* from = address(outer, inner);
        CopyToStage<kChunk>(data + outer * kPitch + inner, from ? from : source.data, from);
      }
    } else {
#pragma unroll 4
      for (int i = 0; i < kOuter * kInner / kTileThreads; ++i) {
        const int outer = threadIdx.x / kInner + i * (kTileThreads / kInner);
        const int inner = threadIdx.x % kInner;
        const T* from = address(outer, inner);
        CopyToStage<1>(data + outer * kPitch + inner, from ? from : source.data, from);
      }
    }
  }
};

// The largest stage of any type and layout.
inline constexpr int kStageBytes = 9216;

template <class T, bool kInner>
struct MatrixSource {
  static constexpr bool kDepthInner = kInner;
  const T* data;
  int64_t rows, columns, stride;
  bool vectorized;

  JAXDENSE_FORMULA MatrixSource(View view, int64_t rows, int64_t columns, int64_t stride)
      : data(view.as<T>()),
        rows(rows),
        columns(columns),
        stride(stride),
        vectorized(IsAligned(data, 16) && (columns | stride) * sizeof(T) % 16 == 0) {}

  JAXDENSE_FORMULA const T* At(int64_t row, int64_t column) const {
    return row < rows && column < columns ? data + row * stride + column : nullptr;
  }
};

// Copies one stage after another of a tile's depth.
template <class T, class Source>
class Feeder {
 public:
  JAXDENSE_FORMULA Feeder(const Source& source, int64_t first, Range depth)
      : source_(source), first_(first), k_end_(depth.end) {}

  JAXDENSE_FORMULA void Fill(const Stage<T, Source::kDepthInner>& stage, int64_t k) {
    stage.Fill(source_, first_, k, k_end_);
  }

 private:
  const Source& source_;
  int64_t first_, k_end_;
};

// Finding each address anew would take as many instructions as the product. In a matrix, a thread's
// copies lie a fixed step apart, and move on by another from stage to stage.
template <class T, bool kInner>
class Feeder<T, MatrixSource<T, kInner>> {
  using S = Stage<T, kInner>;

  // A thread's place in a stage, if each copy takes kCount elements.
  template <int kCount>
  struct Copies {
    static constexpr int kInRow = S::kInner / kCount, kRowsAtOnce = kTileThreads / kInRow;
    int outer = threadIdx.x / kInRow, inner = threadIdx.x % kInRow * kCount;
  };

 public:
  JAXDENSE_FORMULA Feeder(const MatrixSource<T, kInner>& source, int64_t first, Range depth)
      : source_(source), k_end_(depth.end) {
    const auto start = [&](auto mine) {
      const int64_t row = (kInner ? first : depth.begin) + mine.outer;
      const int64_t column = (kInner ? depth.begin : first) + mine.inner;
      from_ = source.data + row * source.stride + column;
      across_ = Min<int64_t>(kTile, kInner ? source.rows - row : source.columns - column);
    };
    source.vectorized ? start(Copies<S::kChunk>{}) : start(Copies<1>{});
  }

  JAXDENSE_FORMULA void Fill(const S& stage, int64_t k) {
    source_.vectorized ? Copy<S::kChunk>(stage, k) : Copy<1>(stage, k);
    from_ += kInner ? S::kDepth : S::kDepth * source_.stride;
  }

 private:
  template <int kCount>
  JAXDENSE_FORMULA void Copy(const S& stage, int64_t k) const {
    const Copies<kCount> mine;
    const int along = int(Min<int64_t>(S::kDepth, k_end_ - k)) - (kInner ? mine.inner : mine.outer);
    const int rows = (kInner ? along : across_) <= 0 ? 0 : kInner ? across_ : along;
    const T* from = from_;
#pragma unroll 4
    for (int row = 0; row < S::kOuter; row += mine.kRowsAtOnce) {
      CopyToStage<kCount>(stage.data + (mine.outer + row) * S::kPitch + mine.inner, from,
                          row < rows);
      from += mine.kRowsAtOnce * source_.stride;
    }
  }

  const MatrixSource<T, kInner>& source_;
  int64_t k_end_;
  const T* from_;
  int across_;  // what is left of the matrix, from this thread's place, beside the depth
};

}  // namespace jaxdense::cuda
