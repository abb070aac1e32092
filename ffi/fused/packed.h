// A few neighbouring elements in a thread's registers: as memory holds them, and as floats.
#pragma once

#include "fused/kernel.h"

namespace jaxdense::cuda {

template <int kCount>
struct Floats {
  float values[kCount];

  JAXDENSE_FORMULA float& operator[](int i) { return values[i]; }
  JAXDENSE_FORMULA float operator[](int i) const { return values[i]; }
};

// A thread waits for a load only when it widens the elements, which may be much later.
template <DType kStored, int kCount>
struct Packed {
  static constexpr bool kHalves = Is16Bit(kStored);
  static constexpr bool kIsHalfWord = kHalves && kCount == 1;
  static constexpr int kWords = kHalves ? CeilDiv(kCount, 2) : kCount;

  uint32_t words[kWords];

  static JAXDENSE_FORMULA Packed Of(const Floats<kCount>& floats) {
    Packed packed;
    JAXDENSE_FOR(i, kWords) {
      packed.words[i] = kHalves ? NarrowPair(kStored, floats[2 * i], floats[(2 * i + 1) % kCount])
                                : BitCast<uint32_t>(floats[i]);
    }
    return packed;
  }

  JAXDENSE_FORMULA Floats<kCount> Widened() const {
    Floats<kCount> floats;
    JAXDENSE_FOR(i, kWords) {
      if (kHalves) {
        float second;
        WidenPair(kStored, words[i], floats[2 * i], second);
        if (!kIsHalfWord) floats[2 * i + 1] = second;
      } else {
        floats[i] = BitCast<float>(words[i]);
      }
    }
    return floats;
  }

  // Load and Store need an address that is a multiple of the size, or of 16.
  static JAXDENSE_FORMULA Packed Load(const void* from) {
    if (kIsHalfWord) return {{*static_cast<const uint16_t*>(from)}};
    Packed packed;
    JAXDENSE_FOR(i, kWords / kPieceWords) {
      const Piece piece = static_cast<const Piece*>(from)[i];
      JAXDENSE_FOR(j, kPieceWords) packed.words[i * kPieceWords + j] = piece.words[j];
    }
    return packed;
  }

  JAXDENSE_FORMULA void Store(void* to) const {
    if (kIsHalfWord) return StoreSome(to, [](int) { return true; });
    JAXDENSE_FOR(i, kWords / kPieceWords) {
      Piece piece;
      JAXDENSE_FOR(j, kPieceWords) piece.words[j] = words[i * kPieceWords + j];
      static_cast<Piece*>(to)[i] = piece;
    }
  }

  // One by one, and only the elements i for which has(i). The others are zero.
  template <class Half = uint16_t, class Word = uint32_t, class Has>
  static JAXDENSE_FORMULA Packed LoadSome(const void* from, const Has& has) {
    Packed packed{};
    JAXDENSE_FOR(i, kCount) {
      if (!has(i)) continue;
      if (kHalves) {
        packed.words[i / 2] |= uint32_t{static_cast<const Half*>(from)[i]} << i % 2 * 16;
      } else {
        packed.words[i] = static_cast<const Word*>(from)[i];
      }
    }
    return packed;
  }

  // For an array's ragged end. At an address that it knows to be aligned, the compiler would
  // otherwise load all elements, and drop some.
  template <class Has>
  static JAXDENSE_FORMULA Packed LoadEnd(const void* from, const Has& has) {
    return LoadSome<volatile uint16_t, volatile uint32_t>(from, has);
  }

  template <class Has>
  JAXDENSE_FORMULA void StoreSome(void* to, const Has& has) const {
    JAXDENSE_FOR(i, kCount) {
      if (!has(i)) continue;
      if (kHalves) {
        static_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
      } else {
        static_cast<uint32_t*>(to)[i] = words[i];
      }
    }
  }

 private:
  static constexpr int kPieceWords = Min(kWords, 4);
  using Piece = AlignedWords<kPieceWords>;
};

}  // namespace jaxdense::cuda
