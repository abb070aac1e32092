// A layer's forward pass:
// y = dropout(activation(norm(sums + bias + skip) * norm_w + norm_b)) * side.
#pragma once

#include "fused/norm.h"

namespace jaxdense::cuda {

// The squared deviations of a peer's columns and, for LayerNorm, the mean that they are from.
using RowSpreads = RowOffers<kLayer.norm == Norm::kLayer ? 2 : 1>;

template <class Spreads = RowSpreads>
JAXDENSE_FORMULA void OfferSpread(const Tile& tile, const TileRow& row, int repeat, Strip h) {
  float mean = 0, squares = 0;
  if (kLayer.norm == Norm::kLayer) {
    const int peer = (tile.at().across * kThreadsAcross + tile.X()) / kRowLanes;
    const float pivot = Pivot<kRowLanes>(tile.IsLive(0) ? h[0] : 0);
    JAXDENSE_FOR_STRIP(i) mean += tile.IsLive(i) ? h[i] - pivot : 0;
    mean = pivot + AlongRow(mean) * (1.0f / Max(ColumnsOfPeer(peer), 1));
  }
  JAXDENSE_FOR_STRIP(i) squares += tile.IsLive(i) ? (h[i] - mean) * (h[i] - mean) : 0;
  if constexpr (kLayer.norm == Norm::kLayer) {
    Spreads::Offer(tile, row, repeat, {AlongRow(squares), mean});
  } else {
    Spreads::Offer(tile, row, repeat, {AlongRow(squares)});
  }
}

JAXDENSE_FORMULA RowStatistics Merged(const float* offers) {
  constexpr float kShare = 1.0 / kLayer.columns;
  float mean = 0, squares = 0;
  if (kLayer.norm == Norm::kLayer) {
    // Differences from the first peer's mean keep their digits where the mean is large.
    JAXDENSE_FOR(peer, kPeers - 1)
      mean += (offers[2 * peer + 3] - offers[1]) * (ColumnsOfPeer(peer + 1) * kShare);
    mean += offers[1];
    JAXDENSE_FOR(peer, kPeers) {
      const float gap = offers[2 * peer + 1] - mean;
      if (ColumnsOfPeer(peer)) squares += offers[2 * peer] + ColumnsOfPeer(peer) * gap * gap;
    }
  } else {
    JAXDENSE_FOR(peer, kPeers) squares += offers[peer];
  }
  return {mean, InverseDeviation(squares * kShare, kLayer.eps)};
}

JAXDENSE_FORMULA int RowsOfBlock(int down) {
  return Min(kCover.rows, kLayer.rows - down * kCover.rows);
}

// Offers each column's mean over this block's rows, and the squared deviations from it. The sums
// are of distances from the block's first row, which keep their digits where the mean is large.
JAXDENSE_FORMULA void OfferColumns(const Tile& tile, const Strip (&z)[kRowsEach]) {
  float* const pivots = Contributions(2, 0);
  if (tile.Y() == 0) StoreStrip(pivots, z[0]);
  __syncthreads();
  const Strip pivot = LoadStrip(pivots);
  Strip gaps{}, squares{};
  tile.ForRows([&](const TileRow& row) {
    JAXDENSE_FOR_STRIP(i) {
      const float gap = row.is_live ? z[row.own][i] - pivot[i] : 0;
      gaps[i] += gap, squares[i] += gap * gap;
    }
  });
  Contribute(0, gaps), Contribute(1, squares);
  __syncthreads();
  Collect(0, [&](int column, float total) {
    const float shift = total / RowsOfBlock(tile.at().down);
    ColumnOffers::Offer(tile, 0, column, pivots[column] + shift);
    ColumnOffers::Offer(tile, 1, column, Abs(TotalOf(1, column) - total * shift));
  });
}

// BatchNorm's statistics. Returns 0 if they are finite.
JAXDENSE_FORMULA float MeasureColumns(const Tile& tile, const Strip (&z)[kRowsEach],
                                      ColumnTerms& columns) {
  constexpr float kShare = 1.0 / kLayer.rows;
  OfferColumns(tile, z);
  ColumnOffers::Wait(0);
  Strip mean = ColumnOffers::Of(0, 0), variance = ColumnOffers::Of(1, 0);
  JAXDENSE_FOR(before, kCluster - 1) {
    const Strip means = ColumnOffers::Of(0, before + 1), squares = ColumnOffers::Of(1, before + 1);
    JAXDENSE_FOR_STRIP(i) {
      Statistics<float> all{float((before + 1) * kCover.rows), mean[i], variance[i]};
      all.Merge({float(RowsOfBlock(before + 1)), means[i], squares[i]});
      mean[i] = all.mean, variance[i] = all.squares;
    }
  }
  float alarm = 0;
  JAXDENSE_FOR_STRIP(i) {
    mean[i] = tile.IsLive(i) ? mean[i] + columns.bias[i] : 0;
    variance[i] = tile.IsLive(i) ? variance[i] * kShare : 0;
    alarm += mean[i] * 0 + variance[i] * 0;
  }
  columns.SetStatistics(mean, variance);
  if (tile.at().down == 0 && tile.Y() == 0) {
    tile.StoreRow<kLayer.columns>(kLayer.mean, 0, mean);
    tile.StoreRow<kLayer.columns>(kLayer.var, 0, variance);
  }
  return alarm;
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Tile tile(buffers);
  RowSpreads::Prepare(), ColumnOffers::Prepare();
  ColumnTerms columns(tile, kLayer.norm == Norm::kColumns && !kCouplesColumns);
  Mask mask(buffers);
  const Strip stream_bias = tile.LoadVector(kIsOnStream ? kLayer.bias : Slot{}, 0);
  const Strip side_bias = tile.LoadVector(kLayer.side_bias, 0);
  float largest = 0;

  tile.ForTiles([&](int repeat) {
    Strip z[kRowsEach], skips[kRowsEach], sides[kRowsEach];
    tile.Load(kLayer.skip, skips, repeat);
    if (kTwin != Twin::kBeside) tile.Load(kLayer.side, sides, repeat);
    if (kLayer.a) mask.Draw(tile);
    tile.GetSums(z, repeat);
    if (!kLayer.a) mask.Draw(tile);
    if (repeat == 0) RowSpreads::Open(), ColumnOffers::Open();
    tile.ForRows([&](const TileRow& row) {
      Strip& sums = z[row.own];
      if (kIsOnStream) {
        JAXDENSE_FOR_STRIP(i) {
          if (kLayer.bias) sums[i] += stream_bias[i];
          if (kLayer.adds) sums[i] += skips[row.own][i];
        }
      }
      if (kIsOnStream ||
          (kLayer.sums.dtype != kType && (kLayer.norm != Norm::kNone || kLayer.seed))) {
        JAXDENSE_FOR_STRIP(i) sums[i] = RoundedTo(kType, sums[i]);
      }
      if (kCouplesRows) OfferSpread(tile, row, repeat, columns.Shifted(sums));
      if (kLayer.z && row.is_live) tile.StoreRow(kLayer.z, row.index, tile.Masked(row, sums));
    });
    if (kCouplesRows) RowSpreads::Wait(repeat % kRowRounds);
    if (kCouplesColumns) largest = MeasureColumns(tile, z, columns);

    tile.ForRows([&](const TileRow& row) {
      const RowStatistics of_row =
          kCouplesRows ? Merged(RowSpreads::Of(row, repeat)) : RowStatistics{};
      Strip h = columns.Scaled(columns.Normalized(columns.Shifted(z[row.own]), of_row));
      JAXDENSE_FOR_STRIP(i) h[i] = Activate(kActivation, h[i], float(kLayer.coefficient));
      h = mask.Apply(row, h);
      if (kTwin == Twin::kBeside) {
        Strip& side = sides[row.own] = tile.OfProduct(row, repeat, kCover.columns);
        JAXDENSE_FOR_STRIP(i) side[i] += side_bias[i];
        if (kLayer.side && row.is_live)
          tile.StoreRow(kLayer.side, row.index, tile.Masked(row, side));
      }
      if (kLayer.gates) {
        JAXDENSE_FOR_STRIP(i) h[i] *= sides[row.own][i];
      }
      h = tile.Masked({row.own, row.local, row.index, true}, h);
      if (!row.is_live) return;
      JAXDENSE_FOR_STRIP(i) largest = MaxOrNan(largest, Abs(h[i]));
      tile.StoreRow<kLayer.y_pitch>(kLayer.y, row.index, kLayer.y_is_factor ? AsFactor(h) : h);
      if (kLayer.statistics && tile.Column(0) == 0)
        buffers.As<RowStatistics>(kLayer.statistics)[row.index] = of_row;
    });
  });

  if (!kLayer.largest) return;
  BeginReduction<0>(RoundedTo(kType, largest), Largest{});
  __syncthreads();
  Report<0>(buffers[kLayer.largest], Largest{});
}

}  // namespace jaxdense::cuda
