// What a kernel sees of XLA's buffers. Plain structs: they cross into CUDA kernels and into files
// compiled for other instruction sets.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Forced inline, so that the linker never has to choose between an AVX-512 and a baseline copy.
#ifdef __CUDACC__
#define JAXDENSE_INLINE __host__ __device__ __forceinline__
#define JAXDENSE_UNROLL _Pragma("unroll")
#else
#define JAXDENSE_UNROLL _Pragma("GCC unroll 4")
#define JAXDENSE_INLINE inline __attribute__((always_inline))
#endif
#define JAXDENSE_INLINE_LAMBDA __attribute__((always_inline))

namespace jaxdense {

enum class DType : int32_t { kAbsent, kBool, kS32, kU32, kF16, kBF16, kF32, kF64, kUnsupported };

JAXDENSE_INLINE constexpr bool Is16Bit(DType type) {
  return type == DType::kF16 || type == DType::kBF16;
}

JAXDENSE_INLINE constexpr int64_t ByteWidth(DType type) {
  if (type == DType::kAbsent) return 0;
  if (type == DType::kBool) return 1;
  return Is16Bit(type) ? 2 : type == DType::kF64 ? 8 : 4;
}

template <class Real>
inline constexpr DType kTypeOf = sizeof(Real) == 8 ? DType::kF64 : DType::kF32;

// The one type dispatch. Arithmetic exists in float and in double; storage types appear only in
// loads and stores. Calls `body` with a zero of the arithmetic type.
template <class Body>
inline void WithReal(DType real, const Body& body) {
  real == DType::kF64 ? body(0.0) : body(0.0f);
}

template <class T>
JAXDENSE_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
JAXDENSE_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}
JAXDENSE_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXDENSE_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

struct Range {
  int64_t begin, end;
  JAXDENSE_INLINE int64_t size() const { return end - begin; }
};

// Step `index` of `length` elements through [0, total). Past the end it is empty.
JAXDENSE_INLINE Range Slice(int64_t total, int64_t length, int64_t index) {
  return {Min(total, index * length), Min(total, (index + 1) * length)};
}

JAXDENSE_INLINE Range Slice(Range whole, int64_t length, int64_t index) {
  const Range slice = Slice(whole.size(), length, index);
  return {whole.begin + slice.begin, whole.begin + slice.end};
}

// Part `index` of [0, total) cut in `parts`, at multiples of `granule`. The last may be empty.
JAXDENSE_INLINE Range Part(int64_t total, int64_t parts, int64_t index, int64_t granule = 1) {
  return Slice(total, RoundUp(CeilDiv(total, parts), granule), index);
}

// A pointer that knows its element type. That of an absent operand stays null when advanced.
struct View {
  void* data;
  DType dtype;

  JAXDENSE_INLINE explicit operator bool() const { return dtype != DType::kAbsent; }
  JAXDENSE_INLINE View operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * ByteWidth(dtype), dtype};
  }
  template <class T>
  JAXDENSE_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

template <class Real>
JAXDENSE_INLINE View ViewOf(const Real* data) {
  return {const_cast<Real*>(data), kTypeOf<Real>};
}

// An operand or a result: `count` blocks of `size` elements. Groups (ensemble members, shards) are
// independent problems; `repeat` consecutive groups share a block, so an operand that is the same
// for all of them is never copied.
struct Buffer {
  void* data;
  int64_t size;
  uint32_t count, repeat;
  DType dtype;

  JAXDENSE_INLINE explicit operator bool() const { return dtype != DType::kAbsent; }
  JAXDENSE_INLINE View operator[](int64_t group) const {
    const View first{data, dtype};
    return count <= 1 ? first : first + static_cast<uint32_t>(group) / repeat % count * size;
  }
};

// The first element of a float32 or float64 view.
template <class Real>
JAXDENSE_INLINE Real ScalarAt(View view) {
  return view.dtype == DType::kF64 ? Real(*view.as<double>()) : Real(*view.as<float>());
}

// A group's scalar, or `otherwise` if the operand is absent.
template <class Real>
JAXDENSE_INLINE Real ScalarOr(const Buffer& buffer, int64_t group, Real otherwise) {
  return buffer ? ScalarAt<Real>(buffer[group]) : otherwise;
}

}  // namespace jaxdense
