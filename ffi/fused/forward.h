// A layer's forward pass: y = dropout(activation(norm(sums + bias) * norm_w + norm_b)).
#pragma once

#include "fused/norm.h"

namespace jaxdense::cuda {

// The squared deviations of a peer's columns and, for LayerNorm, the mean that they are from.
using RowSpreads = RowOffers<kLayer.norm == Norm::kLayer ? 2 : 1>;
using ColumnSpreads = ColumnOffers<1, 2>;

template <class Spreads = RowSpreads>
JAXDENSE_FORMULA void OfferSpread(const Tile& tile, const TileRow& row, int repeat, Strip h) {
  float mean = 0, squares = 0;
  if (kLayer.norm == Norm::kLayer) {
    const int peer = (tile.at().across * kThreadsAcross + tile.X()) / kRowLanes;
    JAXDENSE_FOR_STRIP(i) mean += tile.IsLive(i) ? h[i] : 0;
    mean = AlongRow(mean) * (1.0f / Max(ColumnsOfPeer(peer), 1));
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

// BatchNorm's statistics: first the mean, then the deviations from it. Returns 0 if they are
// finite.
JAXDENSE_FORMULA float MeasureColumns(const Tile& tile, const Strip (&z)[kRowsEach],
                                      ColumnTerms& columns) {
  Strip statistics[2][1] = {};
  Strip &mean = statistics[0][0], &variance = statistics[1][0];
  JAXDENSE_FOR(round, 2) {
    Strip& terms = statistics[round][0];
    tile.ForRows([&](const TileRow& row) {
      JAXDENSE_FOR_STRIP(i) {
        const float gap = round ? z[row.own][i] - mean[i] : z[row.own][i];
        terms[i] += !row.is_live || !tile.IsLive(i) ? 0 : round ? gap * gap : gap;
      }
    });
    ColumnSpreads::Total(tile, round, statistics[round]);
    JAXDENSE_FOR_STRIP(i) terms[i] *= float(1.0 / kLayer.rows);
  }
  float alarm = 0;
  JAXDENSE_FOR_STRIP(i) {
    mean[i] += columns.bias[i];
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
  RowSpreads::Prepare(), ColumnSpreads::Prepare();
  ColumnTerms columns(tile, kLayer.norm == Norm::kColumns && !kCouplesColumns);
  Mask mask(buffers);
  float largest = 0;

  tile.ForTiles([&](int repeat) {
    Strip z[kRowsEach];
    if (kLayer.a) mask.Draw(tile);
    tile.GetSums(z, repeat);
    if (!kLayer.a) mask.Draw(tile);
    if (repeat == 0) RowSpreads::Open(), ColumnSpreads::Open();
    tile.ForRows([&](const TileRow& row) {
      Strip& sums = z[row.own];
      if (kLayer.sums.dtype != kType && (kLayer.norm != Norm::kNone || kLayer.seed)) {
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
      JAXDENSE_FOR_STRIP(i) h[i] = Activate(kActivation, h[i], float(kLayer.negative_slope));
      h = tile.Masked({row.own, row.local, row.index, true}, mask.Apply(row, h));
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
