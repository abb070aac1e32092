// How a row-wise kernel reaches its buffers: in general, or in the usual case without a branch.
//
// These kernels run for a few microseconds, so the instructions that test types, alignment and
// groups would be most of their time.
#pragma once

#include <initializer_list>

#include "cuda/quad.h"

namespace jaxdense::cuda {

template <class R>
struct AnyAccess {
  using Real = R;
  using Columns = AnyAccess;  // for per-column operands, which have the arithmetic type
  static constexpr bool kStreams = true;

  static JAXDENSE_FORMULA Quad<Real> Get(const Buffer& from, int64_t group, int64_t offset,
                                         Place place) {
    return Load<Real>(from[group] + offset, place);
  }
  static JAXDENSE_FORMULA void Set(const Buffer& to, int64_t group, int64_t offset, Place place,
                                   const Quad<Real>& quad) {
    Store(to[group] + offset, place, quad);
  }
};

// One group, one type, whole aligned quads, and rows that fit the registers.
template <DType kType>
struct PlainAccess {
  using Real = float;
  using Columns = PlainAccess<DType::kF32>;
  static constexpr bool kStreams = false;

  static JAXDENSE_FORMULA Quad<float> Get(const Buffer& from, int64_t, int64_t offset,
                                          Place place) {
    return place.count ? LoadWhole<float>(View{from.data, kType} + (offset + place.first))
                       : Quad<float>{};
  }
  static JAXDENSE_FORMULA void Set(const Buffer& to, int64_t, int64_t offset, Place place,
                                   const Quad<float>& quad) {
    if (place.count) StoreWhole(View{to.data, kType} + (offset + place.first), quad);
  }
};

// Calls `body` with the access that `args` allows. `rows` begins with an operand that is present.
template <class Args, class Body>
void WithAccess(const Args& args, bool is_held, std::initializer_list<Buffer> rows,
                std::initializer_list<Buffer> columns, const Body& body) {
  const DType type = rows.begin()->dtype;
  bool plain = is_held && args.groups == 1 && args.columns % 4 == 0 && args.real == DType::kF32;
  for (const Buffer& buffer : rows)
    plain &= !buffer || (buffer.dtype == type && IsAligned(buffer.data, 16));
  for (const Buffer& buffer : columns) plain &= IsAligned(buffer.data, 16);
  if (!plain) return WithReal(args.real, [&](auto zero) { body(AnyAccess<decltype(zero)>{}); });
  if (type == DType::kF32) return body(PlainAccess<DType::kF32>{});
  type == DType::kF16 ? body(PlainAccess<DType::kF16>{}) : body(PlainAccess<DType::kBF16>{});
}

}  // namespace jaxdense::cuda
