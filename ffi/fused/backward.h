// A layer's backward pass. The sums are the gradient of y. The first sweep takes it back through
// dropout and the activation, and adds up what the norm needs. The second goes through the norm.
// A gate has no norm, and gives its side's gradient too.
#pragma once

#include "fused/norm.h"

namespace jaxdense::cuda {

// A peer's sums of g * normalized, and of g.
using RowTerms = RowOffers<2>;

JAXDENSE_FORMULA RowCorrection<float> Merged(const float* offers) {
  constexpr float kShare = 1.0 / kLayer.columns;
  float weighted_sum = offers[0], sum = offers[1];
  JAXDENSE_FOR(peer, kPeers - 1) weighted_sum += offers[2 * peer + 2], sum += offers[2 * peer + 3];
  return {kLayer.norm == Norm::kLayer ? sum * kShare : 0, weighted_sum * kShare};
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Tile tile(buffers);
  RowTerms::Prepare(), ColumnOffers::Prepare();
  const ColumnTerms columns(tile, kLayer.norm == Norm::kColumns);
  Mask mask(buffers);
  Strip sums[2] = {};
  Strip &dnorm_w = sums[kNormWSum], &dnorm_b = sums[kNormBSum];
  SumsGradient gradient{kLayer.dz, kLayer.dbias, kBiasSum};
  SumsGradient of_side{kLayer.dside, kLayer.dside_bias, kNormWSum};
  static_assert(!kLayer.gates || kLayer.norm == Norm::kNone);
  float alarm = 0;
  // Bands are loaded only after the product.
  if (kLayer.a && kCover.repeats > 1) tile.Prefetch(kLayer.z, 0), tile.Prefetch(kLayer.side, 0);

  tile.ForTiles([&](int repeat) {
    Strip gradients[kRowsEach], z[kRowsEach], sides[kRowsEach], direct[kRowsEach];
    RowStatistics statistics[kRowsEach];
    tile.Load(kLayer.z, z, repeat), tile.Load(kLayer.side, sides, repeat);
    tile.ForRows([&](const TileRow& row) {
      if (kCouplesRows)
        statistics[row.own] = buffers.As<RowStatistics>(kLayer.statistics)[row.index];
    });
    if (kLayer.a) mask.Draw(tile);
    tile.GetSums(gradients, repeat);
    if (!kLayer.a) mask.Draw(tile);
    if (repeat == 0) RowTerms::Open(), ColumnOffers::Open();
    tile.Load(kLayer.direct, direct, repeat);

    tile.ForRows([&](const TileRow& row) {
      Strip &g = gradients[row.own], &normalized = z[row.own];
      normalized =
          tile.Masked({row.own, row.local, row.index, true},
                      columns.Normalized(columns.Shifted(normalized), statistics[row.own]));
      const Strip h = columns.Scaled(normalized);
      g = mask.Apply(row, g);
      if (kLayer.gates) {
        Strip dside;
        JAXDENSE_FOR_STRIP(i) {
          dside[i] = g[i] * Activate(kActivation, h[i], float(kLayer.coefficient));
          g[i] *= sides[row.own][i];
        }
        of_side.Store(tile, row, dside);
      }
      JAXDENSE_FOR_STRIP(i)
        g[i] = ActivateBackward(kActivation, h[i], g[i], float(kLayer.coefficient));
      g = tile.Masked(row, g);
      float sum = 0, weighted_sum = 0;
      JAXDENSE_FOR_STRIP(i) {
        dnorm_w[i] += g[i] * normalized[i];
        dnorm_b[i] += g[i];
        g[i] *= columns.norm_w[i];
        sum += g[i];
        weighted_sum += g[i] * normalized[i];
      }
      if (!kCouplesRows) return;
      RowTerms::Offer(tile, row, repeat,
                      {AlongRow(weighted_sum), kLayer.norm == Norm::kLayer ? AlongRow(sum) : 0});
    });
    if (kCouplesRows) RowTerms::Wait(repeat % kRowRounds);
    if (kCouplesColumns) ColumnOffers::Total(tile, sums);

    tile.ForRows([&](const TileRow& row) {
      Strip g = gradients[row.own];
      const Strip& normalized = z[row.own];
      const auto of_row = kCouplesRows ? Merged(RowTerms::Of(row, repeat)) : RowCorrection<float>{};
      JAXDENSE_FOR_STRIP(i) {
        if (kCouplesRows) {
          g[i] = of_row.Apply(g[i], normalized[i], statistics[row.own].inverse_deviation);
        } else if (kCouplesColumns) {
          const float share = columns.norm_w[i] * float(1.0 / kLayer.rows);
          const RowCorrection<float> of_column{dnorm_b[i] * share, dnorm_w[i] * share};
          g[i] = of_column.Apply(g[i], normalized[i], columns.inverse_deviation[i]);
        } else if (kLayer.norm == Norm::kColumns) {
          g[i] *= columns.inverse_deviation[i];
        }
        if (kLayer.direct) g[i] += direct[row.own][i];
      }
      gradient.Store(tile, row, g);
    });
  });

  if (kLayer.dnorm_w) alarm += AlarmFor(dnorm_w);
  if (kLayer.dnorm_b) alarm += AlarmFor(dnorm_b);
  if (kLayer.dnorm_w && !kCouplesColumns) Contribute(kNormWSum, dnorm_w);
  if (kLayer.dnorm_b && !kCouplesColumns) Contribute(kNormBSum, dnorm_b);
  gradient.Finish(tile, kLayer.gates ? of_side.Offer() : alarm);
  CollectInto(tile, of_side.sum, of_side.dbias);
  CollectInto(tile, kNormWSum, kLayer.dnorm_w);
  CollectInto(tile, kNormBSum, kLayer.dnorm_b);
}

}  // namespace jaxdense::cuda
