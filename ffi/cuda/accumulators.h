// A block's 64 x 64 sums in registers: on the tensor cores, or by exact multiply-adds.
#pragma once

#include <type_traits>

#include "cuda/launch.h"
#include "cuda/stage.h"

namespace jaxdense::cuda {

// Loads the fragment of A for 16 rows and 32 bytes of depth. As B it serves two runs of 8 columns:
// registers 0 and 2, then 1 and 3.
template <class T, bool kDepthInner>
JAXDENSE_FORMULA void LoadFragment(uint32_t (&to)[4], const Stage<T, kDepthInner>& stage, int first,
                                   int k) {
  constexpr int kHalf = 16 / sizeof(T);
  const int lane = threadIdx.x % kWarp;
  if constexpr (kDepthInner) {
    LoadMatrices<false>(to, stage.At(first + lane % 16, k + lane / 16 * kHalf));
  } else if constexpr (sizeof(T) == 2) {
    LoadMatrices<true>(to, stage.At(first + (lane & 8), k + lane % 8 + lane / 16 * kHalf));
  } else {  // ldmatrix cannot transpose 32-bit elements
    JAXDENSE_FOR_QUAD(i)
      to[i] =
          BitCast<uint32_t>(*stage.At(first + lane / 4 + i % 2 * 8, k + lane % 4 + i / 2 * kHalf));
  }
  if constexpr (sizeof(T) == 4) {
    JAXDENSE_FOR_QUAD(i) to[i] = RoundToTf32(to[i]);
  }
}

// Each warp has 2 x 4 fragments of 16 x 8.
template <DType kType>
struct TensorSums {
  using Real = float;
  using Element = std::conditional_t<kType == DType::kF32, float, uint16_t>;
  static constexpr DType kStorage = kType;
  float sums[2][4][4] = {};

  static JAXDENSE_FORMULA int FirstRow() { return threadIdx.x / kWarp / 2 * 32; }
  static JAXDENSE_FORMULA int FirstColumn() { return threadIdx.x / kWarp % 2 * 32; }

  template <class A, class B>
  JAXDENSE_FORMULA void Add(const A& a, const B& b) {
#pragma unroll
    for (int k = 0; k < A::kDepth; k += 2 * A::kChunk) {
      uint32_t left[2][4], right[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        LoadFragment(left[i], a, FirstRow() + 16 * i, k);
        LoadFragment(right[i], b, FirstColumn() + 16 * i, k);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        JAXDENSE_FOR_QUAD(j)
          MultiplyFragments<kType>(sums[i][j], left[i], right[j / 2][j % 2],
                                   right[j / 2][j % 2 + 2]);
      }
    }
  }

  // Calls put(row, column, sum) for this thread's sums.
  template <class A, class B, class Put>
  JAXDENSE_FORMULA void Visit(const Put& put) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      JAXDENSE_FOR_QUAD(j) {
        JAXDENSE_FOR_QUAD(r) {
          put(FirstRow() + 16 * i + lane / 4 + r / 2 * 8,
              FirstColumn() + 8 * j + lane % 4 * 2 + r % 2, sums[i][j][r]);
        }
      }
    }
  }
};

// The block is 8 x 16 threads, and each has 8 x 4 sums.
template <class T>
struct ExactSums {
  using Real = T;
  using Element = T;
  static constexpr DType kStorage = kTypeOf<T>;
  static constexpr int kChunk = 16 / sizeof(T);
  T sums[8][4] = {};

  // The tile's row or column that is number i of kCount for thread `thread` along that axis. Either
  // way a thread reads 16 bytes at once, and its neighbours read other banks.
  template <int kCount, bool kDepthInner>
  static JAXDENSE_FORMULA int IndexOf(const Stage<T, kDepthInner>&, int thread, int i) {
    constexpr int kAlong = kTile / kCount;
    return kDepthInner ? i * kAlong + thread : (i / kChunk * kAlong + thread) * kChunk + i % kChunk;
  }

  template <int kCount, bool kDepthInner>
  static JAXDENSE_FORMULA void Read(T (&to)[kCount][kChunk], const Stage<T, kDepthInner>& stage,
                                    int thread, int k) {
    struct alignas(16) Chunk {
      T values[kChunk];
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int index = IndexOf<kCount>(stage, thread, kDepthInner ? i : i / kChunk * kChunk);
      const Chunk chunk =
          *reinterpret_cast<const Chunk*>(stage.At(index, kDepthInner ? k : k + i % kChunk));
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        (kDepthInner ? to[i][j] : to[i / kChunk * kChunk + j][i % kChunk]) = chunk.values[j];
      }
    }
  }

  template <class A, class B>
  JAXDENSE_FORMULA void Add(const A& a, const B& b) {
#pragma unroll 1
    for (int k = 0; k < A::kDepth; k += kChunk) {
      T left[8][kChunk], right[4][kChunk];
      Read(left, a, threadIdx.x / 16, k);
      Read(right, b, threadIdx.x % 16, k);
#pragma unroll
      for (int step = 0; step < kChunk * 8; ++step) {
        JAXDENSE_FOR_QUAD(j) sums[step % 8][j] += left[step % 8][step / 8] * right[j][step / 8];
      }
    }
  }

  template <class A, class B, class Put>
  JAXDENSE_FORMULA void Visit(const Put& put) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      JAXDENSE_FOR_QUAD(j)
        put(IndexOf<8>(A{}, threadIdx.x / 16, i), IndexOf<4>(B{}, threadIdx.x % 16, j), sums[i][j]);
    }
  }
};

// Calls `body` with the sums that suit the factors' type.
template <class Body>
void WithSums(DType type, bool exact, const Body& body) {
  if (type == DType::kF64) return body(ExactSums<double>{});
  if (type == DType::kF16) return body(TensorSums<DType::kF16>{});
  if (type == DType::kBF16) return body(TensorSums<DType::kBF16>{});
  exact ? body(ExactSums<float>{}) : body(TensorSums<DType::kF32>{});
}

}  // namespace jaxdense::cuda
