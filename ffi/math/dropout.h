// Dropout's counter-based generator: a hash of (seed, stream, row, column). The backward pass
// recomputes the mask, so none is stored. jaxdense/_kernels/masks.py is the same hash in jax.numpy.
#pragma once

#include "common/options.h"
#include "math/platform.h"

namespace jaxdense::JAXDENSE_TARGET {

inline constexpr uint32_t kGoldenRatio = 0x9e3779b9u;

// A bijection of 32 bits in which each input bit flips about half of the output bits. The shifts
// and multipliers are MurmurHash3's; `salt` enters halfway, so that it picks another bijection.
template <class Words>
JAXDENSE_FORMULA Words Scramble(Words x, uint32_t salt) {
  x = (x ^ x >> 16) * 0x85ebca6bu ^ salt;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

struct Seed {
  uint32_t first, second;
};

template <class Real>
class Dropout {
 public:
  // Two words for each row make two rows with one mask as rare as a 64-bit collision.
  struct RowKey {
    uint32_t offset, salt;
  };

  JAXDENSE_FORMULA Dropout(const DropoutOptions& options, int64_t group)
      : Dropout(options, group, [](Seed given) { return given; }) {}

  // With the seed derive(given).
  template <class Derive>
  JAXDENSE_FORMULA Dropout(const DropoutOptions& options, int64_t group, const Derive& derive)
      : active_(static_cast<bool>(options.seed)) {
    if (!active_) return;
    const Seed seed = derive(*options.seed[group].as<Seed>());
    const uint32_t stream = (options.stream + 1) * kGoldenRatio;
    key0_ = Scramble(seed.first + stream, seed.second);
    key1_ = Scramble(seed.second + key0_, stream);
    if (options.first_row) first_row_ = *options.first_row[group].as<uint32_t>();
    threshold_ = Real(static_cast<int32_t>(options.rate * (1 << 24)));
    scale_ = Real(1 / (1 - options.rate));
  }

  JAXDENSE_FORMULA bool active() const { return active_; }

  JAXDENSE_FORMULA RowKey Row(int64_t row) const {
    const uint32_t counter = (first_row_ + static_cast<uint32_t>(row)) * kGoldenRatio;
    return {Scramble(counter + key0_, key1_), Scramble(counter + key1_, ~key0_)};
  }

  JAXDENSE_FORMULA Real scale() const { return scale_; }

  JAXDENSE_FORMULA bool Keeps(RowKey row, uint32_t column) const {
    return Bits(row, column) >> 8 >= static_cast<uint32_t>(threshold_);
  }

  // Scales the kept values and zeroes the rest. The same for a value and for its gradient.
  template <class V, class Words>
  JAXDENSE_FORMULA V Apply(V x, RowKey row, Words column) const {
    return FromBits24<V>(Bits(row, column) >> 8) >= threshold_ ? x * scale_ : V{};
  }

 private:
  template <class Words>
  static JAXDENSE_FORMULA Words Bits(RowKey row, Words column) {
    return Scramble(column * kGoldenRatio + row.offset, row.salt);
  }

  bool active_;
  uint32_t key0_ = 0, key1_ = 0, first_row_ = 0;
  Real threshold_ = 0, scale_ = 1;
};

}  // namespace jaxdense::JAXDENSE_TARGET
