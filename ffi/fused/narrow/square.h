// Squares of 16 x 16 numbers, which a warp holds, stores and multiplies.
//
// Lane 4 g + t holds rows 2 g and 2 g + 1, and of each the quad of columns from 4 t on. The tensor
// cores number rows and columns otherwise, but a product does not mind as long as its factors
// agree. So one product's result is the next one's left factor, and no lane trades anything.
#pragma once

#include "fused/kernel.h"

// Through a thread's eight elements of a square.
#define JAXDENSE_FOR_SQUARE(h, i) \
  JAXDENSE_FOR(h, 2)              \
    JAXDENSE_FOR(i, 4)

namespace jaxdense::cuda {

inline constexpr bool kIsFloat32 = kType == DType::kF32;
inline constexpr int kSide = 16, kSquareBytes = kSide * kSide * ByteWidth(kType);
inline constexpr int kMatrixBytes = 128, kPairBytes = 2 * kMatrixBytes;  // see Factor::Store

JAXDENSE_FORMULA int RowOf(int square, int h) { return kSide * square + Lane() / 4 * 2 + h; }
JAXDENSE_FORMULA int ColumnOf(int square) { return kSide * square + Lane() % 4 * 4; }

struct Square {
  Quad<float> rows[2];

  JAXDENSE_FORMULA Quad<float>& operator[](int h) { return rows[h]; }
  JAXDENSE_FORMULA const Quad<float>& operator[](int h) const { return rows[h]; }

  // Register i of fragment j, as the tensor cores number their sums.
  JAXDENSE_FORMULA float& InFragment(int j, int i) { return rows[i / 2][j + i % 2 * 2]; }
};

JAXDENSE_FORMULA Square Times(Square a, const Square& b) {
  JAXDENSE_FOR_SQUARE(h, i) a[h][i] *= b[h][i];
  return a;
}

// A square in the layers' type, as tensor cores and shared memory take it.
class Factor {
 public:
  Factor() = default;

  // Float32 that no product will read need not be rounded to TF32.
  JAXDENSE_FORMULA explicit Factor(const Square& square, bool rounds = true) {
    JAXDENSE_FOR(h, 2) {
      JAXDENSE_FOR(j, kWords) {
        if constexpr (kIsFloat32) {
          const uint32_t bits = BitCast<uint32_t>(square[h][j]);
          words_[h][j] = rounds ? RoundToTf32(bits) : bits;
        } else {
          words_[h][j] = NarrowPair(kType, square[h][j], square[h][j + 2]);
        }
      }
    }
  }

  // Of a ReLU of the square, in 16 bits.
  static JAXDENSE_FORMULA Factor Rectified(const Square& square) {
    Factor factor;
    JAXDENSE_FOR(h, 2) {
      JAXDENSE_FOR(j, 2)
        factor.words_[h][j] = NarrowRectifiedPair(kType, square[h][j], square[h][j + 2]);
    }
    return factor;
  }

  JAXDENSE_FORMULA Square Widened() const {
    Square square;
    JAXDENSE_FOR(h, 2) {
      JAXDENSE_FOR(j, kWords) {
        if constexpr (kIsFloat32) {
          square[h][j] = BitCast<float>(words_[h][j]);
        } else {
          WidenPair(kType, words_[h][j], square[h][j], square[h][j + 2]);
        }
      }
    }
    return square;
  }

  // `at` counts bytes into shared memory. Float32 lies in cells. 16-bit numbers lie in four 8 x 8
  // matrices, one for each of a lane's words: the left pair, and `gap` bytes on the right one.
  // kIsInput is for a layer's input, whose transpose will be a left factor.
  template <bool kIsInput = false>
  JAXDENSE_FORMULA void Store(int at, int gap = kPairBytes) const {
    if constexpr (kIsFloat32) {
      // This clears no bit of a TF32 number. It makes the compiler copy each word once, and not
      // move it between the two orders for every product.
      constexpr uint32_t kMask = kIsInput ? ~0u << 13 : ~0u;
      JAXDENSE_FOR(k, 2) {
        Quad<float> cell;
        JAXDENSE_FOR(h, 2)
          JAXDENSE_FOR(j, 2)
            cell[InCell<kIsInput>(h, j)] = BitCast<float>(words_[h][2 * k + j] & kMask);
        StoreWhole(CellAt(at, Lane() / 4, Lane() % 4 * 2 + k), cell);
      }
    } else {
      StoreMatrices(Shared<char>(at), gap, Lane(),
                    {words_[0][0], words_[1][0], words_[0][1], words_[1][1]});
    }
  }

  // Zeroes the elements where a ReLU gave zero. Two 16-bit numbers go at a time.
  JAXDENSE_FORMULA void PassWherePositive(const Factor& rectified) {
    JAXDENSE_FOR(h, 2) {
      JAXDENSE_FOR(j, kWords) {
        const uint32_t bits = rectified.words_[h][j];
        if constexpr (kIsFloat32) {
          words_[h][j] = BitCast<float>(bits) > 0 ? words_[h][j] : 0;
        } else {
          words_[h][j] &= PositiveHalves(kType, bits);
        }
      }
    }
  }

  template <bool kTransposed, bool kIsInput = false>
  static JAXDENSE_FORMULA Factor Load(int at, int gap = kPairBytes) {
    Factor factor;
    if constexpr (!kIsFloat32) {  // in the order of registers that suits the product that follows
      const int own = Lane() / 8, matrix = kTransposed != kIsInput ? own : own % 2 * 2 + own / 2;
      uint32_t words[4];
      at += kMatrixBytes * matrix + matrix / 2 * (gap - kPairBytes);
      LoadMatrices<kTransposed>(words, Shared<char>(at + Lane() % 8 * 16));
      JAXDENSE_FOR(i, 4)
        factor.words_[kIsInput ? i % 2 : i / 2][kIsInput ? i / 2 : i % 2] = words[i];
    } else {
      JAXDENSE_FOR(k, 2) {
        const uint32_t own = Lane() / 4, other = Lane() % 4 * 2 + k;
        const Quad<float> cell =
            LoadWhole<float>(kTransposed ? CellAt(at, other, own) : CellAt(at, own, other));
        JAXDENSE_FOR(h, 2) {
          JAXDENSE_FOR(j, 2)
            factor.words_[h][2 * k + j] =
                BitCast<uint32_t>(cell[InCell<kIsInput != kTransposed>(h, j)]);
        }
      }
    }
    return factor;
  }

  // The registers of a left factor, for step k of the depth.
  struct Left {
    uint32_t words[4];
  };
  JAXDENSE_FORMULA Left AsLeft(int k = 0) const {
    return {words_[0][2 * k], words_[1][2 * k], words_[0][2 * k + 1], words_[1][2 * k + 1]};
  }

  // sums += this right^T
  JAXDENSE_FORMULA void AddProductTo(Square& sums, const Factor& right) const {
    JAXDENSE_FOR(k, kWords / 2) {
      JAXDENSE_FOR(j, 2) {
        float own[4];
        JAXDENSE_FOR(i, 4) own[i] = sums.InFragment(j, i);
        MultiplyFragments<kType>(own, AsLeft(k).words, right.words_[j][2 * k],
                                 right.words_[j][2 * k + 1]);
        JAXDENSE_FOR(i, 4) sums.InFragment(j, i) = own[i];
      }
    }
  }

 private:
  static constexpr int kWords = kIsFloat32 ? 4 : 2;

  // A cell is 2 x 2 numbers. A left factor's registers hold them column by column, so an input has
  // them row by row, and its transpose needs no moves between registers.
  template <bool kByRows>
  static JAXDENSE_FORMULA int InCell(int row, int column) {
    return kByRows ? 2 * row + column : 2 * column + row;
  }

  // Each row of cells is shuffled, so that neither a plain nor a transposed load meets a bank
  // twice.
  static JAXDENSE_FORMULA View CellAt(int at, uint32_t down, uint32_t across) {
    return ViewOf(Shared(at) + 4 * (8 * down + (across ^ down)));
  }

  uint32_t words_[2][kWords];
};

// Sixteen rows of a matrix with kColumns columns.
template <class Each, int kColumns>
struct StripOf {
  static constexpr int kSquares = CeilDiv(kColumns, kSide);

  Each squares[kSquares];

  JAXDENSE_FORMULA Each& operator[](int n) { return squares[n]; }
  JAXDENSE_FORMULA const Each& operator[](int n) const { return squares[n]; }

  // Whether the thread's column i of square n is not padding.
  static JAXDENSE_FORMULA bool IsLive(int n, int i) {
    return kSide * (n + 1) <= kColumns || ColumnOf(n) + i < kColumns;
  }
};

template <int kColumns>
using Strip = StripOf<Square, kColumns>;
template <int kColumns>
using Factors = StripOf<Factor, kColumns>;

// Combines a value over the four lanes that share a row.
template <class Combine = Add>
JAXDENSE_FORMULA float AlongRow(float value, const Combine& combine = {}) {
  return AcrossLanes<1, 4>(value, combine);
}

}  // namespace jaxdense::cuda
