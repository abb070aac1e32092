// Sums down a tile's columns. Every thread contributes its own terms. After a barrier, one thread
// collects each column's total for the block.
#pragma once

#include "fused/tile.h"

namespace jaxdense::cuda {

// The warps, or the rows of threads, that leave a term for each column.
inline constexpr int kContributors = kThreads / Max(kThreadsAcross, kWarp);

JAXDENSE_FORMULA float* Contributions(int sum, int contributor) {
  return Shared(kSpec.column_sums_at) + (sum * kContributors + contributor) * kCover.columns;
}

JAXDENSE_FORMULA void Contribute(int sum, Strip terms) {
  JAXDENSE_FOR_STRIP(i) terms[i] = AcrossLanes<kRowLanes, kWarp>(terms[i]);
  if (Lane() >= kRowLanes) return;
  float* const own = Contributions(sum, Thread() / Max(kThreadsAcross, kWarp));
  JAXDENSE_FOR(q, kCover.quads) StoreWhole(ViewOf(own + Tile::InTile(4 * q)), terms.quads[q]);
}

// Calls use(column in the tile, total). Each sum starts at another warp, so they run side by side.
template <class Use>
JAXDENSE_FORMULA void Collect(int sum, const Use& use) {
  const int first =
      (Thread() + kThreads - sum * RoundUp(kCover.columns, kWarp) % kThreads) % kThreads;
  JAXDENSE_FOR(i, CeilDiv(kCover.columns, kThreads)) {
    const int column = first + i * kThreads;
    if (column >= kCover.columns) return;
    float total = 0;
    JAXDENSE_FOR(contributor, kContributors) total += Contributions(sum, contributor)[column];
    use(column, total);
  }
}

// Collects into this block's row of a result [blocks down, columns].
JAXDENSE_FORMULA void CollectInto(const Tile& tile, int sum, Slot result) {
  if (!result) return;
  float* const own = tile.buffers().As<float>(result) + int64_t{tile.at().down} * kLayer.columns;
  Collect(sum, [&](int in_tile, float total) {
    const int column = tile.at().across * kCover.columns + in_tile;
    if (column < kLayer.columns) own[column] = total;
  });
}

// 0 if a column's total over the whole batch is sure to be finite, given this thread's terms.
JAXDENSE_FORMULA float AlarmFor(const Strip& terms) {
  float magnitude = 0;
  JAXDENSE_FOR_STRIP(i) magnitude = MaxOrNan(magnitude, Abs(terms[i]));
  return magnitude * (kThreadsDown * kBlocksDown) * 0;
}

// BatchNorm's totals over the whole cluster: kSums of them in each of kRounds.
template <int kSums, int kRounds>
struct ColumnOffers : Mail<kCouplesColumns ? kCluster : 1,
                           kCouplesColumns ? kSums * kCluster * kCover.columns : 0, kRounds> {
  // Replaces each thread's terms by the totals. The contributions stay where they are.
  static JAXDENSE_FORMULA void Total(const Tile& tile, int round, Strip (&terms)[kSums]) {
    JAXDENSE_FOR(sum, kSums) Contribute(round * kSums + sum, terms[sum]);
    __syncthreads();
    JAXDENSE_FOR(sum, kSums) {
      Collect(round * kSums + sum, [&](int column, float total) {
        const int index = (sum * kCluster + tile.at().down) * kCover.columns + column;
        JAXDENSE_FOR(rank, kCluster) ColumnOffers::Post(round, rank, index, {total});
      });
    }
    ColumnOffers::Wait(round);
    JAXDENSE_FOR(sum, kSums) {
      terms[sum] = {};
      JAXDENSE_FOR(rank, kCluster) {
        const float* const offer =
            ColumnOffers::Box(round) + (sum * kCluster + rank) * kCover.columns;
        JAXDENSE_FOR(q, kCover.quads)
          terms[sum].quads[q].Merge(LoadWhole<float>(ViewOf(offer + Tile::InTile(4 * q))));
      }
    }
  }
};

// Writes rows of dz, and sums them for the bias's gradient.
struct SumsGradient {
  Strip dbias{};
  float largest = 0;

  JAXDENSE_FORMULA void Store(const Tile& tile, const TileRow& row, Strip values) {
    values = tile.Masked(row, values);
    JAXDENSE_FOR_STRIP(i) {
      dbias[i] += values[i];
      largest = MaxOrNan(largest, Abs(values[i]));
    }
    if (row.is_live) tile.StoreRow(kLayer.dz, row.index, AsFactor(values));
  }

  // Holds a barrier, after which other sums and reductions can be ended too.
  JAXDENSE_FORMULA void Finish(const Tile& tile, float alarm) const {
    if (kLayer.dbias) Contribute(kBiasSum, dbias), alarm += AlarmFor(dbias);
    BeginReduction<0>(RoundedTo(kType, largest) + alarm, Largest{});
    __syncthreads();
    CollectInto(tile, kBiasSum, kLayer.dbias);
    Report<0>(tile.buffers()[kLayer.largest], Largest{});
  }
};

}  // namespace jaxdense::cuda
