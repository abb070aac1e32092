// Copies float32 arrays in the layers' 16-bit type: each member's `parts` to its `w`.
//
// A large batch has many blocks read each weight, and they then need only half the bytes.
#pragma once

#include "fused/members.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  WithOwnMember([&](auto index) {
    constexpr Member kMember = kUpdate.members[index.kValue];
    constexpr int64_t kSize = int64_t{kMember.rows} * kMember.columns;
    static_assert(kSize % 4 == 0);
    const auto place = [](int i) {
      constexpr Member kOwn = kUpdate.members[decltype(index)::kValue];
      return 4 * ((int64_t{Block() - kOwn.first_block} * kOwn.repeats + i) * kThreads + Thread());
    };
    Quad<float> quads[kMember.repeats];
    JAXDENSE_FOR(i, kMember.repeats) {
      if (place(i) < kSize) quads[i] = LoadWhole<float>(buffers[kMember.parts] + place(i));
    }
    JAXDENSE_FOR(i, kMember.repeats) {
      if (place(i) < kSize) StoreWhole(buffers[kMember.w] + place(i), quads[i]);
    }
  });
}

}  // namespace jaxdense::cuda
