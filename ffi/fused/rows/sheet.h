// A block's rows as one piece of memory, for short rows that start unaligned.
//
// The ends of such rows would leave many vectors part-filled. So the block copies all its rows as
// they lie, in whole vectors, and a team reads single elements of that sheet, or pairs of 16-bit
// ones. Results take the inputs' places, and leave in the same way.
#pragma once

#include "fused/packed.h"

namespace jaxdense::cuda {

// kLength elements of an array that has kAll. A thread always moves the same places of a sheet.
template <DType kStored, int kLength, int64_t kAll>
class Sheet {
 public:
  JAXDENSE_FORMULA Sheet(char* shared, View array, int64_t first)
      : shared_(shared),
        global_((array + first).as<char>()),
        left_(Max<int64_t>(0, Min<int64_t>(kAll - first, kLength))) {}

  JAXDENSE_FORMULA void Fetch() const {
    ForVectors(
        [&](int byte) { CopyAsync<16, /*kWholeLine=*/true>(shared_ + byte, global_ + byte, true); },
        [&](int byte, auto has) { Stored::LoadEnd(global_ + byte, has).Store(shared_ + byte); });
  }

  JAXDENSE_FORMULA void Flush() const {
    ForVectors(
        [&](int byte) { Stored::Load(shared_ + byte).Store(global_ + byte); },
        [&](int byte, auto has) { Stored::Load(shared_ + byte).StoreSome(global_ + byte, has); });
  }

 private:
  static constexpr int kInVector = 16 / ByteWidth(kStored);
  static_assert(kLength % kInVector == 0);
  using Stored = Packed<kStored, kInVector>;

  // Only the array's last vector can be ragged.
  template <class Whole, class Ragged>
  JAXDENSE_FORMULA void ForVectors(const Whole& whole, const Ragged& ragged) const {
    const int count = left_ / kInVector;
    JAXDENSE_FOR(turn, CeilDiv(kLength / kInVector, kThreads)) {
      if (const int vector = turn * kThreads + Thread(); vector < count) whole(16 * vector);
    }
    if (kAll % kInVector != 0 && left_ < kLength && count % kThreads == Thread())
      ragged(16 * count, [&](int i) { return i < left_ % kInVector; });
  }

  char *const shared_, *const global_;
  const int left_;
};

}  // namespace jaxdense::cuda
