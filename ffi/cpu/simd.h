// Vectors of the instruction set that this file is being compiled for, and their loads and stores.
//
// Kernel files are compiled once for each instruction set, each time into its own namespace. They
// must include no XLA header and no standard container: the linker keeps one copy of an inline
// function, and might keep the AVX-512 one.
#pragma once

#include <type_traits>
#include <utility>

#if defined(__AVX2__) || defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/buffer.h"
#include "math/half.h"

#define JAXDENSE_FORMULA JAXDENSE_INLINE
#define JAXDENSE_OUTLINED __attribute__((noinline))

namespace jaxdense::JAXDENSE_TARGET {

// Both come from the build, which knows the instruction sets.
inline constexpr int kVectorBytes = JAXDENSE_VECTOR_BYTES;
inline constexpr int kRegisters = JAXDENSE_REGISTERS;
inline constexpr int kCacheLine = 64;

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class Real>
inline constexpr int kLanes = kVectorBytes / sizeof(Real);
template <class Real>
using Vec = typename VectorOf<Real, kLanes<Real>>::type;
// As many lanes of T as a Vec<Real> has.
template <class T, class Real>
using LanesOf = typename VectorOf<T, kLanes<Real>>::type;

template <class V>
auto FirstLane(V v) {
  if constexpr (std::is_arithmetic_v<V>) {
    return v;
  } else {
    return v[0];
  }
}
template <class V>
using ScalarOf = decltype(FirstLane(V{}));

template <class V>
JAXDENSE_INLINE V Splat(ScalarOf<V> value) {
  return value - V{};  // unlike a sum, this keeps -0 and so compiles to a bare broadcast
}

template <class V, size_t... kLane>
JAXDENSE_INLINE V Iota(std::index_sequence<kLane...>) {
  return V{ScalarOf<V>(kLane)...};
}
template <class V>
JAXDENSE_INLINE V Iota() {
  return Iota<V>(std::make_index_sequence<sizeof(V) / sizeof(ScalarOf<V>)>{});
}

// A lane count is a positive int, or AllLanes where the compiler should know that the vector is
// full.
struct AllLanes {};
template <class Count>
inline constexpr bool kIsFull = std::is_same_v<Count, AllLanes>;

// Calls body(index, count) for each vector of `range`, the ragged last one included.
template <class Real, class Body>
JAXDENSE_INLINE void ForVectors(Range range, const Body& body) {
  int64_t index = range.begin;
  for (; index + kLanes<Real> <= range.end; index += kLanes<Real>) body(index, AllLanes{});
  if (index < range.end) body(index, static_cast<int>(range.end - index));
}

// `v` in the first `count` lanes and `padding` in the rest.
template <class V, class Count>
JAXDENSE_INLINE V Masked(V v, Count count, ScalarOf<V> padding = 0) {
  if constexpr (kIsFull<Count>) {
    return v;
  } else {
    return Iota<V>() < ScalarOf<V>(count) ? v : Splat<V>(padding);
  }
}

// Reads `count` lanes and zeroes the rest, without touching the memory behind them.
template <class V, class Count>
JAXDENSE_INLINE V LoadLanes(const void* from, Count count) {
  V v{};
  if constexpr (kIsFull<Count>) {
    // GCC would take memcpy's result for integers, and copy it between registers at every use.
    typedef V Unaligned __attribute__((aligned(sizeof(v[0])), may_alias));
    return *static_cast<const Unaligned*>(from);
  } else {
    const int bytes = count * sizeof(v[0]);
#if defined(__AVX512BW__)
    if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(~0ull >> (64 - bytes), from);
    if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(~0u >> (32 - bytes), from);
#elif defined(__AVX2__)
    if constexpr (sizeof(V) == 32 && sizeof(v[0]) >= 4) {
      const auto mask = Iota<LanesOf<int32_t, float>>() < bytes / 4;
      return (V)_mm256_maskload_ps(static_cast<const float*>(from), (__m256i)mask);
    }
#endif
    __builtin_memcpy(&v, from, bytes);
    return v;
  }
}

template <class V, class Count>
JAXDENSE_INLINE void StoreLanes(void* to, V v, Count count) {
  if constexpr (kIsFull<Count>) {
    // Unlike memcpy, a typed store cannot be taken to change the kernel's pointers and sizes.
    typedef V Unaligned __attribute__((aligned(sizeof(v[0]))));
    *static_cast<Unaligned*>(to) = v;
  } else {
    const int bytes = count * sizeof(v[0]);
#if defined(__AVX512BW__)
    if constexpr (sizeof(V) == 64) {
      return _mm512_mask_storeu_epi8(to, ~0ull >> (64 - bytes), (__m512i)v);
    }
    if constexpr (sizeof(V) == 32) {
      return _mm256_mask_storeu_epi8(to, ~0u >> (32 - bytes), (__m256i)v);
    }
#elif defined(__AVX2__)
    if constexpr (sizeof(V) == 32 && sizeof(v[0]) >= 4) {
      const auto mask = Iota<LanesOf<int32_t, float>>() < bytes / 4;
      return _mm256_maskstore_ps(static_cast<float*>(to), (__m256i)mask, (__m256)v);
    }
#endif
    __builtin_memcpy(to, &v, bytes);
  }
}

template <class Real, class Count = AllLanes>
JAXDENSE_INLINE Vec<Real> Load(const Real* from, Count count = {}) {
  return LoadLanes<Vec<Real>>(from, count);
}

template <class Real, class Count = AllLanes>
JAXDENSE_INLINE void Store(Real* to, Vec<Real> v, Count count = {}) {
  StoreLanes(to, v, count);
}

template <class Real>
JAXDENSE_INLINE LanesOf<float, Real> Widen(LanesOf<uint16_t, Real> half, DType type) {
  using Floats = LanesOf<float, Real>;
  using Words = LanesOf<uint32_t, Real>;
  if constexpr (sizeof(Floats) == kVectorBytes) {
#if defined(__AVX512F__)
    if (type == DType::kF16) return _mm512_cvtph_ps((__m256i)half);
    return WidenBF16<Floats>((Words)_mm512_cvtepu16_epi32((__m256i)half));
#elif defined(__F16C__) && JAXDENSE_VECTOR_BYTES == 32
    if (type == DType::kF16) return _mm256_cvtph_ps((__m128i)half);
    return WidenBF16<Floats>((Words)_mm256_cvtepu16_epi32((__m128i)half));
#elif defined(__aarch64__)
    if (type == DType::kF16) return (Floats)vcvt_f32_f16((float16x4_t)half);
#endif
  }
  const Words words = __builtin_convertvector(half, Words);
  return type == DType::kF16 ? WidenF16<Floats>(words) : WidenBF16<Floats>(words);
}

template <class Real>
JAXDENSE_INLINE LanesOf<uint16_t, Real> Narrow(LanesOf<float, Real> v, DType type) {
  using Halves = LanesOf<uint16_t, Real>;
  using Words = LanesOf<uint32_t, Real>;
  if (type == DType::kBF16) return __builtin_convertvector(NarrowBF16<Words>(v), Halves);
  if constexpr (sizeof(v) == kVectorBytes) {
#if defined(__AVX512F__)
    return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__) && JAXDENSE_VECTOR_BYTES == 32
    return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Halves)vcvt_f16_f32((float32x4_t)v);
#endif
  }
  return __builtin_convertvector(NarrowF16<Words>(v), Halves);
}

// Any storage type in any arithmetic. The rare mixes stay out of line, to keep kernels small.
template <class Real>
JAXDENSE_OUTLINED Vec<Real> LoadMixed(View from, int count) {
  using Wide = LanesOf<double, Real>;
  LanesOf<float, Real> floats{};
  LanesOf<uint16_t, Real> halves{};
  Wide doubles{};
  const auto read = [&](auto& v) { __builtin_memcpy(&v, from.data, count * sizeof(v[0])); };
  if (from.dtype == DType::kF64) return read(doubles), __builtin_convertvector(doubles, Vec<Real>);
  if (from.dtype == DType::kF32) return read(floats), __builtin_convertvector(floats, Vec<Real>);
  return read(halves), __builtin_convertvector(Widen<Real>(halves, from.dtype), Vec<Real>);
}

template <class Real>
JAXDENSE_OUTLINED void StoreMixed(View to, Vec<Real> v, int count) {
  const auto write = [&](const auto& v) { __builtin_memcpy(to.data, &v, count * sizeof(v[0])); };
  if (to.dtype == DType::kF64) return write(__builtin_convertvector(v, LanesOf<double, Real>));
  const auto floats = __builtin_convertvector(v, LanesOf<float, Real>);
  to.dtype == DType::kF32 ? write(floats) : write(Narrow<Real>(floats, to.dtype));
}

template <class Real, class Count>
JAXDENSE_INLINE int LaneCount(Count count) {
  if constexpr (kIsFull<Count>) {
    return kLanes<Real>;
  } else {
    return count;
  }
}

// Loads from any floating type.
template <class Real, class Count>
JAXDENSE_INLINE Vec<Real> Load(View from, int64_t index, Count count) {
  if (__builtin_expect(from.dtype == kTypeOf<Real>, 1)) return Load(from.as<Real>() + index, count);
  if constexpr (std::is_same_v<Real, float>) {
    if (Is16Bit(from.dtype)) {
      const auto half = LoadLanes<LanesOf<uint16_t, Real>>(from.as<uint16_t>() + index, count);
      return Widen<Real>(half, from.dtype);
    }
  }
  return LoadMixed<Real>(from + index, LaneCount<Real>(count));
}

template <class V, class Count>
JAXDENSE_INLINE void Store(View to, int64_t index, V v, Count count) {
  using Real = ScalarOf<V>;
  if (__builtin_expect(to.dtype == kTypeOf<Real>, 1)) return Store(to.as<Real>() + index, v, count);
  if constexpr (std::is_same_v<Real, float>) {
    if (Is16Bit(to.dtype)) {
      return StoreLanes(to.as<uint16_t>() + index, Narrow<Real>(v, to.dtype), count);
    }
  }
  StoreMixed<Real>(to + index, v, LaneCount<Real>(count));
}

// Gives a view back, with a type that the compiler knows if kPlain.
template <class Real, bool kPlain>
struct Typed {
  JAXDENSE_INLINE View operator()(View view) const {
    return {view.data, kPlain ? kTypeOf<Real> : view.dtype};
  }
};

// Calls body(typed), in the plain form if all `views` that are present hold Real. A loop that might
// convert has a branch for each access, and a call that keeps its vectors out of the registers.
template <class Real, size_t kCount, class Body>
JAXDENSE_INLINE auto WithTypesOf(const View (&views)[kCount], const Body& body) {
  bool plain = true;
  for (const View view : views) plain &= !view || view.dtype == kTypeOf<Real>;
  return plain ? body(Typed<Real, true>{}) : body(Typed<Real, false>{});
}

template <class Real>
JAXDENSE_INLINE void Convert(View from, View to, int64_t size) {
  ForVectors<Real>({0, size}, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
    Store(to, i, Load<Real>(from, i, count), count);
  });
}

// The sum, in order, of `parts` vectors that lie `stride` apart.
template <class Real, class Count>
JAXDENSE_INLINE Vec<Real> SumOfParts(const Real* first, int64_t parts, int64_t stride,
                                     Count count) {
  Vec<Real> sum = Load(first, count);
  for (int64_t part = 1; part < parts; ++part) sum += Load(first + part * stride, count);
  return sum;
}

}  // namespace jaxdense::JAXDENSE_TARGET
