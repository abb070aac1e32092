// Where the backward pass starts: from a given gradient of the outputs, or from a loss.
#pragma once

#include "fused/loss_operands.h"
#include "fused/narrow/rows.h"

namespace jaxdense::cuda {

class Head {
 public:
  // It is made before the forward pass, so that what it reads can arrive during that.
  JAXDENSE_FORMULA Head(const Buffers& buffers, Rows rows)
      : buffers_(buffers),
        rows_(rows),
        of_rows_{{LossOptionsFrom(buffers), 0, rows.Index(0), kOutputs},
                 {LossOptionsFrom(buffers), 0, rows.Index(1), kOutputs}},
        first_(Fetch(0)) {}

  // Ahead of the tile, since the compiler may put a head's loads off until they are needed.
  static JAXDENSE_FORMULA void Prefetch(const Buffers& buffers, Rows rows) {
    if (kGiven) rows.Prefetch<kOutputs>(buffers, kGiven);
    if (kLoss.labels) rows.Prefetch<1>(buffers, kLoss.labels);
  }

  // Replaces the outputs by their gradient. Returns this thread's share of the loss.
  JAXDENSE_FORMULA float Turn(Strip<kOutputs>& y, float loss_scale) const {
    if (kNarrow.dy) {
      ForGiven([&](int n, const Square& dy) {
        JAXDENSE_FOR_SQUARE(h, i) y[n][h][i] = rows_.IsLive(h) ? dy[h][i] : 0;
      });
      return 0;
    }
    JAXDENSE_FOR(n, kSquares) y[n] = Factor(y[n], /*rounds=*/false).Widened();
    float loss = 0;
    JAXDENSE_FOR(h, 2) {
      const RowLoss<float>& of_row = of_rows_[h];
      const bool counts = rows_.IsLive(h) && !of_row.ignored;
      const Softmax all = kIsCategorical ? SoftmaxOf(y, h) : Softmax{};
      const Categorical<float> categorical(all.exp_sums, all.total_target);
      float sum = kIsCategorical && ColumnOf(0) == 0 ? categorical.Shared() : 0;
      ForGiven([&](int n, const Square& given) {
        const Quad<float> targets = given[h];
        JAXDENSE_FOR(i, 4) {
          float& own = y[n][h][i];
          const Curve<float> term =
              kIsCategorical ? categorical.Term(own - all.top, targets[i])
                             : ElementLoss(kLoss.loss, float(kLoss.delta), own, targets[i]);
          sum += y.IsLive(n, i) ? term.value : 0;
          own = counts && y.IsLive(n, i) ? term.slope * of_row.factor * loss_scale : 0;
        }
      });
      loss += counts ? sum * of_row.factor : 0;
    }
    return loss;
  }

 private:
  static constexpr Slot kGiven = kNarrow.dy ? kNarrow.dy : kLoss.targets;
  static constexpr int kSquares = Strip<kOutputs>::kSquares;
  static constexpr bool kIsCategorical = kLoss.loss == LossKind::kCrossEntropy;

  JAXDENSE_FORMULA Square Fetch(int n) const {
    Square targets;
    JAXDENSE_FOR_SQUARE(h, i) targets[h][i] = ColumnOf(n) + i == of_rows_[h].label;
    if (kGiven) targets = rows_.LoadSquare<kOutputs>(buffers_[kGiven], n);
    if (kLoss.label_smoothing > 0) {
      JAXDENSE_FOR_SQUARE(h, i) targets[h][i] = of_rows_[h].Smooth(targets[h][i]);
    }
    return targets;
  }

  // Calls visit(n, square n of the targets or of the outputs' gradient).
  template <class Visit>
  JAXDENSE_FORMULA void ForGiven(const Visit& visit) const {
    visit(0, first_);
    JAXDENSE_FOR(n, kSquares - 1) visit(n + 1, Fetch(n + 1));
  }

  JAXDENSE_FORMULA Softmax SoftmaxOf(const Strip<kOutputs>& y, int h) const {
    Softmax all;
    JAXDENSE_FOR(n, kSquares) {
      JAXDENSE_FOR(i, 4) all.top = y.IsLive(n, i) ? MaxOrNan(all.top, y[n][h][i]) : all.top;
    }
    all.top = AlongRow(all.top, Largest{});
    ForGiven([&](int n, const Square& targets) {
      JAXDENSE_FOR(i, 4) all.Include(y.IsLive(n, i), y[n][h][i], targets[h][i]);
    });
    all.Gather<4>();
    return all;
  }

  const Buffers& buffers_;
  const Rows rows_;
  const RowLoss<float> of_rows_[2];
  const Square first_;
};

}  // namespace jaxdense::cuda
