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

// This thread's columns of a row in shared memory.
JAXDENSE_FORMULA Strip LoadStrip(const float* row) {
  Strip strip;
  JAXDENSE_FOR(q, kCover.quads)
    strip.quads[q] = LoadWhole<float>(ViewOf(row + Tile::InTile(4 * q)));
  return strip;
}

JAXDENSE_FORMULA void StoreStrip(float* row, const Strip& strip) {
  JAXDENSE_FOR(q, kCover.quads) StoreWhole(ViewOf(row + Tile::InTile(4 * q)), strip.quads[q]);
}

JAXDENSE_FORMULA void Contribute(int sum, Strip terms) {
  JAXDENSE_FOR_STRIP(i) terms[i] = AcrossLanes<kRowLanes, kWarp>(terms[i]);
  if (Lane() < kRowLanes)
    StoreStrip(Contributions(sum, Thread() / Max(kThreadsAcross, kWarp)), terms);
}

JAXDENSE_FORMULA float TotalOf(int sum, int column) {
  float total = 0;
  JAXDENSE_FOR(contributor, kContributors) total += Contributions(sum, contributor)[column];
  return total;
}

// Calls use(column in the tile, total). Each sum starts at another warp, so they run side by side.
template <class Use>
JAXDENSE_FORMULA void Collect(int sum, const Use& use) {
  const int first =
      (Thread() + kThreads - sum * RoundUp(kCover.columns, kWarp) % kThreads) % kThreads;
  JAXDENSE_FOR(i, CeilDiv(kCover.columns, kThreads)) {
    const int column = first + i * kThreads;
    if (column < kCover.columns) use(column, TotalOf(sum, column));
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

// A column's total over the whole batch is at most this for each row, by this thread's terms.
JAXDENSE_FORMULA float AlarmFor(const Strip& terms) {
  float magnitude = 0;
  JAXDENSE_FOR_STRIP(i) magnitude = MaxOrNan(magnitude, Abs(terms[i]));
  return magnitude * float(double(kThreadsDown) * kBlocksDown / kLayer.rows);
}

// For BatchNorm, each block of a cluster offers all of them two numbers about each column.
struct ColumnOffers
    : Mail<kCouplesColumns ? kCluster : 1, kCouplesColumns ? 2 * kCluster * kCover.columns : 0, 1> {
  static JAXDENSE_FORMULA void Offer(const Tile& tile, int which, int column, float value) {
    const int index = (which * kCluster + tile.at().down) * kCover.columns + column;
    JAXDENSE_FOR(rank, kCluster) Post(0, rank, index, {value});
  }

  static JAXDENSE_FORMULA Strip Of(int which, int rank) {
    return LoadStrip(Box(0) + (which * kCluster + rank) * kCover.columns);
  }

  // Replaces each thread's terms by the totals. The contributions stay where they are.
  static JAXDENSE_FORMULA void Total(const Tile& tile, Strip (&terms)[2]) {
    JAXDENSE_FOR(sum, 2) Contribute(sum, terms[sum]);
    __syncthreads();
    JAXDENSE_FOR(sum, 2)
      Collect(sum, [&](int column, float total) { Offer(tile, sum, column, total); });
    Wait(0);
    JAXDENSE_FOR(sum, 2) {
      terms[sum] = {};
      JAXDENSE_FOR(rank, kCluster) {
        const Strip offer = Of(sum, rank);
        JAXDENSE_FOR_STRIP(i) terms[sum][i] += offer[i];
      }
    }
  }
};

// Writes rows of dz, and sums them for the bias's gradient.
struct SumsGradient {
  Slot dz, dbias;
  ColumnSum sum;
  Strip totals{};
  float largest = 0;

  JAXDENSE_FORMULA void Store(const Tile& tile, const TileRow& row, Strip values) {
    values = tile.Masked(row, values);
    JAXDENSE_FOR_STRIP(i) {
      totals[i] += values[i];
      largest = MaxOrNan(largest, Abs(values[i]));
    }
    if (row.is_live) tile.StoreRow(dz, row.index, AsFactor(values));
  }

  // Contributes the sums, and returns this thread's bound.
  JAXDENSE_FORMULA float Offer() const {
    if (dbias) Contribute(sum, totals);
    return RoundedTo(kType, largest) + (dbias ? AlarmFor(totals) : 0);
  }

  // Holds a barrier, after which other sums and reductions can be ended too.
  JAXDENSE_FORMULA void Finish(const Tile& tile, float alarm) const {
    BeginReduction<0>(Offer() + alarm, Largest{});
    __syncthreads();
    CollectInto(tile, sum, dbias);
    Report<0>(tile.buffers()[kLayer.largest], Largest{});
  }
};

}  // namespace jaxdense::cuda
