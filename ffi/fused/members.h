// How the blocks of one launch are dealt out to a list of arrays.
#pragma once

#include "fused/tile_product.h"

namespace jaxdense::cuda {

// Calls visit(Number<i>) for the member i that this block belongs to.
template <int kFirst = 0, int kEnd = kUpdate.member_count, class Visit>
JAXDENSE_FORMULA void WithOwnMember(const Visit& visit) {
  if constexpr (kEnd - kFirst == 1) {
    visit(Number<kFirst>{});
  } else {
    constexpr int kMiddle = (kFirst + kEnd) / 2, kBorder = kUpdate.members[kMiddle].first_block;
    Block() < kBorder ? WithOwnMember<kFirst, kMiddle>(visit) : WithOwnMember<kMiddle, kEnd>(visit);
  }
}

// Matrices of one shape are a kind, which goes by its first member. They share their code, since
// each copy takes a second or two to compile. A member without factors has no kind.
template <int kIndex, int kOther = 0>
JAXDENSE_INLINE constexpr int KindOf() {
  constexpr Member kOwn = kUpdate.members[kIndex], kFirst = kUpdate.members[kOther];
  if constexpr (!kOwn.dz) {
    return -1;
  } else if constexpr (kFirst.dz && kFirst.rows == kOwn.rows && kFirst.columns == kOwn.columns &&
                       kFirst.a_is_raw == kOwn.a_is_raw) {
    return kOther;
  } else {
    return KindOf<kIndex, kOther + 1>();
  }
}

// Calls visit(Number<i>) if this block belongs to a member of the kind i.
template <class Visit>
JAXDENSE_FORMULA void WithOwnKind(const Visit& visit) {
  int kind;
  WithOwnMember([&](auto index) { kind = KindOf<index.kValue>(); });
  ForNumbers<kUpdate.member_count>([&](auto index) {
    if constexpr (KindOf<index.kValue>() == index.kValue) {
      if (kind == index.kValue) visit(index);
    }
  });
}

template <int kKind>
JAXDENSE_FORMULA Member OwnMemberOf() {
  constexpr Member kFirst = kUpdate.members[kKind];
  Member own = kFirst;
  ForNumbers<kUpdate.member_count, kKind + 1>([&](auto index) {
    constexpr Member kOther = kUpdate.members[index.kValue];
    if (KindOf<index.kValue>() == kKind && Block() >= kOther.first_block) own = kOther;
  });
  return own;
}

// This block's tile of a member's gradient a^T dz. A member's blocks go across a stripe of its
// tiles, then down, then to the next stripe, then through the splits of the batch. Narrow stripes
// let the large tiles that run together share more of their factors in the cache.
template <int kKind>
struct GradientTile {
  static constexpr Member kMember = kUpdate.members[kKind];  // only for its shape
  static constexpr uint32_t kAcross = CeilDiv(kMember.columns, kTiling.columns);
  static constexpr uint32_t kDown = CeilDiv(kMember.rows, kTiling.rows);
  static constexpr uint32_t kStripe = kTiling.rows > 128 && kAcross % 16 == 0 ? 16 : kAcross;

  JAXDENSE_FORMULA explicit GradientTile(const Buffers& buffers)
      : product(buffers, member.a, member.dz, quads.first_row, quads.first_column, split) {}

  const Member member = OwnMemberOf<kKind>();
  const uint32_t number = Block() - member.first_block;
  const int split = kTiling.splits > 1 ? number / (kAcross * kDown) : 0;
  const uint32_t stripe = number / (kStripe * kDown) % (kAcross / kStripe);
  const TileQuads<kMember.rows, kMember.columns> quads{
      int(number / kStripe % kDown) * kTiling.rows,
      int(stripe * kStripe + number % kStripe) * kTiling.columns};
  const TileProduct<Direction::kWeights, kMember.rows, kMember.columns, kUpdate.batch,
                    kMember.a_is_raw>
      product;
};

}  // namespace jaxdense::cuda
