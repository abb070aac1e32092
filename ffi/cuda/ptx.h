// Every instruction that plain C++ cannot express. The emulator has its own file of this name.
#pragma once

#include "cuda/scalar_math.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA char* SharedMemory() {
  extern __shared__ __align__(1024) char memory[];  // where wgmma's swizzle repeats
  return memory;
}

JAXDENSE_FORMULA uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// What one instruction moves: 1, 2 or 4 words.
template <int kCount>
struct alignas(4 * kCount) AlignedWords {
  uint32_t words[kCount];
};

// Starts copying kBytes (4, 8 or 16) from global to shared memory, or writing zeros unless `reads`.
// With kWholeLine, the second-level cache takes in all 128 bytes around them.
template <int kBytes, bool kWholeLine = false>
JAXDENSE_FORMULA void CopyAsync(void* to, const void* from, bool reads) {
  const int bytes = reads ? kBytes : 0;
  if constexpr (kBytes == 16 && kWholeLine) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)),
                 "l"(from), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// A barrier for one of kTeams equal parts of a block. Were its number not a constant, the block
// would take all 16 of its barriers, and fewer blocks would fit on a multiprocessor.
template <int kTeams, int kTeamThreads>
JAXDENSE_FORMULA void SyncTeam(uint32_t team) {
  if constexpr (kTeams > 1) SyncTeam<kTeams - 1, kTeamThreads>(team);
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, %1; @p bar.sync %2, %3; }" ::"r"(team),
               "n"(kTeams - 1), "n"(kTeams), "n"(kTeamThreads)
               : "memory");
}

// Between blocks that run at once. Each word arrives whole, but in no order with anything else.
template <int kCount>
JAXDENSE_FORMULA void StoreForOtherBlocks(AlignedWords<kCount>* to, AlignedWords<kCount> piece) {
  const uint32_t* const w = piece.words;
#define JAXDENSE_STORE(vector, values)                                                       \
  asm volatile("st.relaxed.gpu.global" vector ".b32 [%0], " values ";" ::"l"(to), "r"(w[0]), \
               "r"(w[1 % kCount]), "r"(w[2 % kCount]), "r"(w[3 % kCount]))
  if constexpr (kCount == 1) JAXDENSE_STORE("", "%1");
  if constexpr (kCount == 2) JAXDENSE_STORE(".v2", "{%1, %2}");
  if constexpr (kCount == 4) JAXDENSE_STORE(".v4", "{%1, %2, %3, %4}");
#undef JAXDENSE_STORE
}

template <int kCount>
JAXDENSE_FORMULA AlignedWords<kCount> LoadFromOtherBlock(const AlignedWords<kCount>* from) {
  uint32_t w[4];
#define JAXDENSE_LOAD(vector, values)                                  \
  asm volatile("ld.relaxed.gpu.global" vector ".b32 " values ", [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])        \
               : "l"(from))
  if constexpr (kCount == 1) JAXDENSE_LOAD("", "%0");
  if constexpr (kCount == 2) JAXDENSE_LOAD(".v2", "{%0, %1}");
  if constexpr (kCount == 4) JAXDENSE_LOAD(".v4", "{%0, %1, %2, %3}");
#undef JAXDENSE_LOAD
  AlignedWords<kCount> piece;
  for (int i = 0; i < kCount; ++i) piece.words[i] = w[i];
  return piece;
}

// Begins each turn of a loop that waits for them. Only the emulator needs to know.
JAXDENSE_FORMULA void LetOthersRun(bool /*is_first*/) {}

#define JAXDENSE_ASSUME(condition) __builtin_assume(condition)

// Keeps the compiler from moving the work on a register across this point.
JAXDENSE_FORMULA void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
JAXDENSE_FORMULA void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// For a value that all lanes agree on. The compiler then keeps it in the warp's own registers.
JAXDENSE_FORMULA uint32_t Uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Asks for 128 bytes to be brought to the second-level cache.
JAXDENSE_FORMULA void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

JAXDENSE_FORMULA void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
JAXDENSE_FORMULA void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 16-byte matrices. Lane i names row i % 8 of matrix i / 8, and receives word i % 4
// of row i / 4 of each; kTransposed first transposes them as 8 x 8 halves.
template <bool kTransposed>
JAXDENSE_FORMULA void LoadMatrices(uint32_t (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

// Stores four such matrices: word i of each lane goes to matrix i. They lie in two pairs, and the
// second starts `gap` bytes after the first.
JAXDENSE_FORMULA void StoreMatrices(char* to, int gap, uint32_t lane, const uint32_t (&from)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   SharedAddress(to + 16 * lane + lane / 16 * (gap - 256))),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<uint32_t*>(to + i / 2 * gap)[i % 2 * 32 + lane] = from[i];
#endif
}

// Of two 16-bit numbers in a word: ones for each that is above zero, and zeros for the others.
JAXDENSE_FORMULA uint32_t PositiveHalves(DType type, uint32_t pair) {
  if (type == DType::kF16) {
    asm("set.gt.u32.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
    return pair;
  }
#if __CUDA_ARCH__ >= 900
  asm("set.gt.u32.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  return pair;
#else
  const float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
  return (low > 0 ? 0xffff : 0) | (high > 0 ? 0xffff0000 : 0);
#endif
}

// The larger number, or NaN if either is.
JAXDENSE_FORMULA float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JAXDENSE_FORMULA uint32_t RoundToTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900  // one instruction, where the other takes three. They differ on ties
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// One instruction, which is good to at least 11 bits.
JAXDENSE_FORMULA float QuickTanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// c[16, 8] += a[16, k] b[k, 8] across a warp, where k elements fill 32 bytes. kF32 means TF32.
template <DType kType>
JAXDENSE_FORMULA void MultiplyFragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
#define JAXDENSE_MMA(shape, type)                                       \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::kF32) JAXDENSE_MMA("m16n8k8", "tf32");
  if constexpr (kType == DType::kF16) JAXDENSE_MMA("m16n8k16", "f16");
  if constexpr (kType == DType::kBF16) JAXDENSE_MMA("m16n8k16", "bf16");
#undef JAXDENSE_MMA
}

// Two 16-bit numbers in a word, the first in its low half.
JAXDENSE_FORMULA void WidenF16Pair(uint32_t pair, float& first, float& second) {
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(first), "=f"(second)
      : "r"(pair));
}

JAXDENSE_FORMULA uint32_t NarrowPair(DType type, float first, float second) {
  uint32_t pair;
  if (type == DType::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

// The same after a ReLU, which costs nothing here. A NaN stays one.
JAXDENSE_FORMULA uint32_t NarrowRectifiedPair(DType type, float first, float second) {
  uint32_t pair;
  if (type == DType::kF16) {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

}  // namespace jaxdense::cuda
