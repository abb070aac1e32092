// The last layer: the loss of sums + bias, and its gradient times the loss scale.
#pragma once

#include "fused/column_sums.h"
#include "fused/loss_operands.h"

namespace jaxdense::cuda {

// A peer's `Softmax` of its own columns.
using SoftmaxTerms = RowOffers<4>;

JAXDENSE_FORMULA void OfferSoftmax(const Tile& tile, const TileRow& row, int repeat,
                                   const Strip& outputs, const Strip& targets) {
  Softmax own;
  JAXDENSE_FOR_STRIP(i) own.top = tile.IsLive(i) ? MaxOrNan(own.top, outputs[i]) : own.top;
  own.top = AlongRow(own.top, Largest{});
  JAXDENSE_FOR_STRIP(i) own.Include(tile.IsLive(i), outputs[i], targets[i]);
  own.Gather<kRowLanes>();
  SoftmaxTerms::Offer(tile, row, repeat,
                      {own.top, own.exp_sums.first, own.exp_sums.second, own.total_target});
}

JAXDENSE_FORMULA Softmax Merged(const float* offers) {
  Softmax all;
  JAXDENSE_FOR(peer, kPeers) all.top = MaxOrNan(all.top, offers[4 * peer]);
  JAXDENSE_FOR(peer, kPeers) {
    const float* const own = offers + 4 * peer;
    const float below = (own[1] + own[2]) * Exp(own[0] - all.top);
    all.exp_sums =
        all.exp_sums + (own[0] == all.top ? Pair<float>{own[1], own[2]} : Pair<float>{0, below});
    if (!kLoss.labels) all.total_target += own[3];
  }
  return all;
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Tile tile(buffers);
  SoftmaxTerms::Prepare();
  const LossOptions options = LossOptionsFrom(buffers);
  const Strip bias = tile.LoadVector(kLayer.bias, 0);
  const float loss_scale = LossScaleFrom(buffers);
  CopyCounters(buffers);
  SumsGradient gradient{kLayer.dz, kLayer.dbias, kBiasSum};
  float loss = 0;

  tile.ForTiles([&](int repeat) {
    Strip outputs[kRowsEach], targets[kRowsEach];
    float factors[kRowsEach];
    bool ignored[kRowsEach];
    tile.ForRows([&](const TileRow& row) {
      const RowLoss<float> of_row(options, 0, row.index, kLayer.columns);
      factors[row.own] = of_row.factor, ignored[row.own] = kLayer.weights && of_row.ignored;
      JAXDENSE_FOR_STRIP(i) targets[row.own][i] = tile.Column(i) == of_row.label;
      if (kLayer.targets)
        targets[row.own] = tile.LoadRow<kLayer.columns>(buffers[kLayer.targets], row.index);
      if (kLayer.label_smoothing > 0) {
        JAXDENSE_FOR_STRIP(i) targets[row.own][i] = of_row.Smooth(targets[row.own][i]);
      }
    });
    tile.GetSums(outputs, repeat);
    if (repeat == 0) SoftmaxTerms::Open();
    tile.ForRows([&](const TileRow& row) {
      Strip& own = outputs[row.own];
      JAXDENSE_FOR_STRIP(i) own[i] = RoundedTo(kType, own[i] + bias[i]);
      if (kCouplesRows) OfferSoftmax(tile, row, repeat, own, targets[row.own]);
    });
    if (kCouplesRows) SoftmaxTerms::Wait(repeat % kRowRounds);

    tile.ForRows([&](const TileRow& row) {
      const Strip &z = outputs[row.own], &t = targets[row.own];
      Curve<float> terms[kStrip];
      float sum = 0;
      if (kCouplesRows) {
        const Softmax all = Merged(SoftmaxTerms::Of(row, repeat));
        const Categorical<float> of_row(all.exp_sums, all.total_target);
        JAXDENSE_FOR_STRIP(i) terms[i] = of_row.Term(z[i] - all.top, t[i]);
        if (tile.Column(0) == 0) sum = of_row.Shared();
      } else {
        JAXDENSE_FOR_STRIP(i) terms[i] = ElementLoss(kLayer.loss, float(kLayer.delta), z[i], t[i]);
      }
      Strip slopes;
      JAXDENSE_FOR_STRIP(i) {
        sum += tile.IsLive(i) ? terms[i].value : 0;
        slopes[i] = ignored[row.own] ? 0 : terms[i].slope * factors[row.own] * loss_scale;
      }
      if (row.is_live && !ignored[row.own]) loss += sum * factors[row.own];
      gradient.Store(tile, row, slopes);
    });
  });

  BeginReduction<1>(loss, Add{});
  gradient.Finish(tile, 0);
  Report<1>(buffers[kLayer.losses], Add{});
}

}  // namespace jaxdense::cuda
