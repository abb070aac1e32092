// A narrow network's products: by each warp for itself, or on Hopper by four warps together.
//
// A lone warp loads all of a layer's weights for its sixteen rows, and that traffic sets its pace.
// A warpgroup's product reads them once for 64 rows.
#pragma once

#include "fused/narrow/rows.h"

namespace jaxdense::cuda {

inline constexpr bool kInWarpgroups = kNarrow.team == 4;

// A barrier, after which products may read what any thread has left in shared memory.
JAXDENSE_FORMULA void ShareFactors() {
  if constexpr (kInWarpgroups) PublishToWarpgroups();
  __syncthreads();
}

// Forms kCount squares of sums in the warpgroup. start(fragments) starts the products.
template <int kCount, class Start>
JAXDENSE_FORMULA void InWarpgroup(Square* sums, const Start& start) {
  float fragments[2 * kCount][4];
  JAXDENSE_FOR(j, 2 * kCount)
    JAXDENSE_FOR(i, 4) fragments[j][i] = sums[j / 2].InFragment(j % 2, i);
  BeginWarpgroupProducts();
  start(fragments);
  CommitWarpgroupProducts();
  WaitForWarpgroupProducts();
  JAXDENSE_FOR(j, 2 * kCount) {
    JAXDENSE_FOR(i, 4) {
      Pin(fragments[j][i]);
      sums[j / 2].InFragment(j % 2, i) = fragments[j][i];
    }
  }
}

// A matrix of kDown x kAcross squares, kAt bytes into shared memory. In 16 bits its 8 x 8 matrices
// lie column by column, evenly spaced both ways, so that a warpgroup can also read it transposed.
template <int kAt, int kDown, int kAcross>
class Weights {
 public:
  static JAXDENSE_FORMULA void Store(int k, int n, const Factor& square) {
    square.Store(At(k, n), kGap);
  }

  // sums = left w, or left w^T if kTransposed. With kAdds they keep what they had, too.
  template <bool kTransposed, bool kAdds, class Left, class Sums>
  static JAXDENSE_FORMULA void Multiply(const Left& left, Sums& sums) {
    const auto at = [](int step, int n) { return kTransposed ? At(n, step) : At(step, n); };
    if (!kAdds) sums = {};
    if constexpr (kInWarpgroups) {
      InWarpgroup<Sums::kSquares>(sums.squares, [&](auto* fragments) {
        ForNumbers<CeilDiv(Sums::kSquares, 4)>([&](auto piece) {
          constexpr int kFirst = 4 * piece.kValue, kN = kSide * Min(Sums::kSquares - kFirst, 4);
          JAXDENSE_FOR(step, Left::kSquares) {
            const auto w = Descriptor::OfGrid(SharedMemory(), at(step, kFirst),
                                              kTransposed ? kGap : kMatrixBytes,
                                              kTransposed ? kMatrixBytes : kGap);
            MultiplyInWarpgroup<kType, kN, kTransposed>(
                fragments + 2 * kFirst, left[step].AsLeft().words, w, kAdds || step > 0);
          }
        });
      });
    } else {
      JAXDENSE_FOR(step, Left::kSquares) {
        JAXDENSE_FOR(n, Sums::kSquares)
          left[step].AddProductTo(sums[n], Factor::Load<!kTransposed>(at(step, n), kGap));
      }
    }
  }

 private:
  static constexpr int kGap = kDown * kPairBytes;

  static JAXDENSE_FORMULA int At(int k, int n) {
    return kAt + n * kDown * kSquareBytes + k * (kIsFloat32 ? kSquareBytes : kPairBytes);
  }
};

// Adds a^T dz over all strips to each warp's kDown x kAcross squares. The first squares of a and dz
// lie so far into a strip. In a warpgroup, each warp has the row of squares below the last one's.
template <int kDown, int kAcross>
JAXDENSE_FORMULA void AddOverStrips(int a_at, int dz_at, Square* sums) {
  if constexpr (kInWarpgroups) {
    InWarpgroup<kAcross>(sums, [&](auto* fragments) {
      JAXDENSE_FOR(warp, kNarrow.row_warps) {
        const auto of = [&](int at) {
          return Descriptor::OfGrid(Shared<char>(at), StripAt(warp), kMatrixBytes, kPairBytes);
        };
        MultiplyInWarpgroup<kType, kSide * kAcross>(fragments, of(a_at), of(dz_at));
      }
    });
  } else {
#pragma unroll 2
    for (int warp = 0; warp < kNarrow.row_warps; ++warp) {
      Factor dz[kAcross];
      JAXDENSE_FOR(n, kAcross) dz[n] = Factor::Load<true>(StripAt(warp) + dz_at + n * kSquareBytes);
      JAXDENSE_FOR(k, kDown) {
        const Factor a = Factor::Load<true, true>(StripAt(warp) + a_at + k * kSquareBytes);
        JAXDENSE_FOR(n, kAcross) a.AddProductTo(sums[k * kAcross + n], dz[n]);
      }
    }
  }
}

}  // namespace jaxdense::cuda
