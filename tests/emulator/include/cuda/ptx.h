// Takes the place of ffi/cuda/ptx.h, which says what each function does.
#pragma once

#include "cuda/scalar_math.h"
#include "fragments.h"
#include "math/half.h"

namespace jaxdense::cuda {

using emulator::CommitCopies;
using emulator::SharedMemory;

template <int kCount>
struct AlignedWords : emulator::Aligned<4 * kCount> {
  alignas(4 * kCount) uint32_t words[kCount];
};

template <int kBytes, bool kWholeLine = false>
void CopyAsync(void* to, const void* from, bool reads) {
  emulator::StartCopy(to, from, kBytes, reads);
}

template <int kTeams, int kTeamThreads>
void SyncTeam(uint32_t team) {
  emulator::NamedBarrier(1 + team, kTeamThreads);
}

template <int kCount>
void StoreForOtherBlocks(AlignedWords<kCount>* to, const AlignedWords<kCount>& piece) {
  *to = piece;
}

template <int kCount>
AlignedWords<kCount> LoadFromOtherBlock(const AlignedWords<kCount>* from) {
  return *from;
}

inline void LetOthersRun(bool is_first) { emulator::Poll(is_first); }

#define JAXDENSE_ASSUME(condition) \
  if (!(condition)) emulator::Fail("an assumption is false")

template <class T>
void Pin(T&) {}

inline uint32_t Uniform(uint32_t value) { return value; }
inline void PrefetchLine(const void*) {}

template <int kPending>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

template <bool kTransposed>
void LoadMatrices(uint32_t (&to)[4], const void* row) {
  struct Row {
    uint16_t halves[8];
  };
  emulator::CheckAligned(row, 16);
  const auto rows = emulator::Exchange(BitCast<Row>(*static_cast<const Row*>(row)));
  const int lane = threadIdx.x % 32, outer = lane / 4, inner = lane % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto half = [&](int i) -> uint32_t {
      return kTransposed ? rows[8 * matrix + inner + i].halves[outer]
                         : rows[8 * matrix + outer].halves[inner + i];
    };
    to[matrix] = half(0) | half(1) << 16;
  }
}

inline void StoreMatrices(char* to, int gap, uint32_t lane, const uint32_t (&from)[4]) {
  emulator::CheckAligned(to, 16);
  emulator::Exchange(lane);  // the whole warp must take part
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<uint32_t*>(to + i / 2 * gap)[i % 2 * 32 + lane] = from[i];
}

inline float QuickTanh(float x) { return std::tanh(x); }

inline uint32_t PositiveHalves(DType type, uint32_t pair) {
  const auto widen = type == DType::kF16 ? WidenF16<float, uint32_t> : WidenBF16<float, uint32_t>;
  return (widen(pair & 0xffff) > 0 ? 0xffff : 0) | (widen(pair >> 16) > 0 ? 0xffff0000 : 0);
}

inline float MaxOrNan(float a, float b) { return a != a || a > b ? a : b; }

inline uint32_t RoundToTf32(uint32_t bits) {
  return __builtin_isfinite(BitCast<float>(bits)) ? (bits + 0x1000) & ~0x1fffu : bits;
}

template <DType kType>
void MultiplyFragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  constexpr int kPerWord = kType == DType::kF32 ? 1 : 2;
  struct Registers {
    uint32_t a[4], b[2];
  };
  const auto value_of = [](const uint32_t* words, int value) {
    if (kType == DType::kF32) return BitCast<float>(words[value] & ~0x1fffu);
    const uint32_t half = words[value / 2] >> value % 2 * 16 & 0xffff;
    return kType == DType::kF16 ? WidenF16<float>(half) : WidenBF16<float>(half);
  };
  const auto lanes = emulator::Exchange(Registers{{a[0], a[1], a[2], a[3]}, {b0, b1}});

  // Lane 0 is the first to go on, and unpacks the factors for all.
  static thread_local float left[16][16], right[16][8];
  const int me = threadIdx.x % 32;
  for (int lane = 0; me == 0 && lane < 32; ++lane) {
    const Registers registers = lanes[lane];
    for (int value = 0; value < 4 * kPerWord; ++value) {
      const auto [row, k] = emulator::ElementOfA(kPerWord, lane, value);
      left[row][k] = value_of(registers.a, value);
    }
    for (int value = 0; value < 2 * kPerWord; ++value) {
      const auto [k, column] = emulator::ElementOfB(kPerWord, lane, value);
      right[k][column] = value_of(registers.b, value);
    }
  }
  for (int value = 0; value < 4; ++value) {
    const auto [row, column] = emulator::ElementOfC(me, value);
    for (int k = 0; k < 8 * kPerWord; ++k) c[value] += left[row][k] * right[k][column];
  }
}

inline void WidenF16Pair(uint32_t pair, float& first, float& second) {
  first = WidenF16<float>(pair & 0xffff);
  second = WidenF16<float>(pair >> 16);
}

inline uint32_t NarrowPair(DType type, float first, float second) {
  const auto narrow =
      type == DType::kF16 ? NarrowF16<uint32_t, float> : NarrowBF16<uint32_t, float>;
  return narrow(first) | narrow(second) << 16;
}

inline uint32_t NarrowRectifiedPair(DType type, float first, float second) {
  return NarrowPair(type, MaxOrNan(first, 0), MaxOrNan(second, 0));
}

}  // namespace jaxdense::cuda
