// Four neighbouring elements in a thread's registers, and their loads and stores in any type.
//
// A whole, aligned quad moves in one instruction: 128 bits of float32. A ragged or unaligned one
// moves element by element.
#pragma once

#include <cuda/ptx.h>

#include "math/activation.h"
#include "math/half.h"

namespace jaxdense::cuda {

template <class Real>
struct Quad {
  Real values[4];

  JAXDENSE_FORMULA Real& operator[](int i) { return values[i]; }
  JAXDENSE_FORMULA Real operator[](int i) const { return values[i]; }
  JAXDENSE_FORMULA void Merge(const Quad& other) {
    JAXDENSE_FOR_QUAD(i) values[i] += other[i];
  }
};

// The `count` elements from `first` on. No count above 4 matters, and none below 0.
struct Place {
  int64_t first;
  int count;

  JAXDENSE_FORMULA Place(int64_t first, int64_t end)
      : first(first), count(static_cast<int>(Max<int64_t>(0, Min<int64_t>(4, end - first)))) {}
};

JAXDENSE_INLINE bool IsAligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

JAXDENSE_FORMULA void WidenPair(DType type, uint32_t pair, float& first, float& second) {
  if (type == DType::kF16) return WidenF16Pair(pair, first, second);
  first = WidenBF16<float>(pair);
  second = WidenBF16<float>(pair >> 16);
}

template <class Real>
JAXDENSE_FORMULA Real LoadOne(View from, int64_t index) {
  if (from.dtype == DType::kF64) return Real(from.as<double>()[index]);
  if (from.dtype == DType::kF32) return from.as<float>()[index];
  float value, unused;
  WidenPair(from.dtype, from.as<uint16_t>()[index], value, unused);
  return value;
}

template <class Real>
JAXDENSE_FORMULA void StoreOne(View to, int64_t index, Real value) {
  if (to.dtype == DType::kF64) {
    to.as<double>()[index] = value;
  } else if (to.dtype == DType::kF32) {
    to.as<float>()[index] = float(value);
  } else {
    to.as<uint16_t>()[index] = static_cast<uint16_t>(NarrowPair(to.dtype, float(value), 0));
  }
}

// Out of line, to keep the kernels small.
template <class Real>
JAXDENSE_OUTLINED Quad<Real> LoadRagged(View from, int count) {
  Quad<Real> quad{};
  JAXDENSE_FOR_QUAD(i) {
    if (i < count) quad[i] = LoadOne<Real>(from, i);
  }
  return quad;
}

template <class Real>
JAXDENSE_OUTLINED void StoreRagged(View to, Quad<Real> quad, int count) {
  JAXDENSE_FOR_QUAD(i) {
    if (i < count) StoreOne(to, i, quad[i]);
  }
}

// Whether one instruction (two for double) can move the quad.
template <class Real>
JAXDENSE_FORMULA bool IsWhole(View first, int count) {
  if (first.dtype == kTypeOf<Real>) return count == 4 && IsAligned(first.data, 16);
  return count == 4 && sizeof(Real) == 4 && Is16Bit(first.dtype) && IsAligned(first.data, 8);
}

template <class Real>
JAXDENSE_FORMULA Quad<Real> LoadWhole(View from) {
  if constexpr (sizeof(Real) == 8) {
    const double2 low = from.as<double2>()[0], high = from.as<double2>()[1];
    return {low.x, low.y, high.x, high.y};
  } else if (from.dtype == DType::kF32) {
    const float4 v = *from.as<float4>();
    return {v.x, v.y, v.z, v.w};
  } else {
    const uint2 pairs = *from.as<uint2>();
    Quad<Real> quad;
    WidenPair(from.dtype, pairs.x, quad[0], quad[1]);
    WidenPair(from.dtype, pairs.y, quad[2], quad[3]);
    return quad;
  }
}

template <class Real>
JAXDENSE_FORMULA void StoreWhole(View to, const Quad<Real>& quad) {
  if constexpr (sizeof(Real) == 8) {
    to.as<double2>()[0] = make_double2(quad[0], quad[1]);
    to.as<double2>()[1] = make_double2(quad[2], quad[3]);
  } else if (to.dtype == DType::kF32) {
    *to.as<float4>() = make_float4(quad[0], quad[1], quad[2], quad[3]);
  } else {
    *to.as<uint2>() =
        make_uint2(NarrowPair(to.dtype, quad[0], quad[1]), NarrowPair(to.dtype, quad[2], quad[3]));
  }
}

// Elements past the place's count are zero.
template <class Real>
JAXDENSE_FORMULA Quad<Real> Load(View from, Place place) {
  if (place.count == 0) return {};
  from = from + place.first;
  if (IsWhole<Real>(from, place.count)) return LoadWhole<Real>(from);
  if (from.dtype != kTypeOf<Real>) return LoadRagged<Real>(from, place.count);
  Quad<Real> quad;  // in line, so that the thread need not wait for each element in turn
  JAXDENSE_FOR_QUAD(i) quad[i] = i < place.count ? from.as<Real>()[i] : 0;
  return quad;
}

template <class Real>
JAXDENSE_FORMULA void Store(View to, Place place, const Quad<Real>& quad) {
  if (place.count == 0) return;
  to = to + place.first;
  if (IsWhole<Real>(to, place.count)) return StoreWhole(to, quad);
  if (to.dtype != kTypeOf<Real>) return StoreRagged(to, quad, place.count);
  JAXDENSE_FOR_QUAD(i) {
    if (i < place.count) to.as<Real>()[i] = quad[i];
  }
}

template <class Real>
JAXDENSE_FORMULA Quad<Real> LoadOr(View from, Place place, Real otherwise) {
  return from ? Load<Real>(from, place) : Quad<Real>{otherwise, otherwise, otherwise, otherwise};
}

// What a store in that type and a load would make of the value.
template <class Real>
JAXDENSE_FORMULA Real RoundedTo(DType type, Real value) {
  if (!Is16Bit(type)) return type == DType::kF32 ? Real(float(value)) : value;
  float rounded, unused;
  WidenPair(type, NarrowPair(type, float(value), 0), rounded, unused);
  return rounded;
}

// All the activations are too much code to repeat wherever a loop is unrolled.
template <class Real>
JAXDENSE_OUTLINED Quad<Real> ActivateQuad(Activation activation, Real coefficient, Quad<Real> x) {
  WithActivation(activation, [&](auto kind) {
    JAXDENSE_FOR_QUAD(i) x[i] = Activate(kind, x[i], coefficient);
  });
  return x;
}

template <class Real>
JAXDENSE_OUTLINED Quad<Real> ActivateQuadBackward(Activation activation, Real coefficient,
                                                  Quad<Real> x, Quad<Real> dy) {
  WithActivation(activation, [&](auto kind) {
    JAXDENSE_FOR_QUAD(i) dy[i] = ActivateBackward(kind, x[i], dy[i], coefficient);
  });
  return dy;
}

template <class Real>
JAXDENSE_FORMULA Quad<Real> Activated(const ActivationOptions& options, const Quad<Real>& x) {
  return options.kind == Activation::kIdentity
             ? x
             : ActivateQuad(options.kind, Real(options.coefficient), x);
}

}  // namespace jaxdense::cuda
