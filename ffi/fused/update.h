// The end of a step: one launch forms every gradient and steps every parameter. A block takes one
// tile of a weight matrix, or one run of an array whose gradient comes in parts.
#pragma once

#include "fused/members.h"
#include "fused/verdict.h"

namespace jaxdense::cuda {

// A small tile's parameters are on their way to the registers while the tensor cores form their
// gradient. A large tile leaves no room for that, and is stepped in bands afterwards.
inline constexpr int kWeightsEach = kTiling.rows * kTiling.columns / kThreads;
inline constexpr int kBands = kWeightsEach <= 16 ? 1 : Max(2, kWeightsEach / 32);

// Steps elements, or only adds up their gradients' squares.
class Stepper {
 public:
  JAXDENSE_FORMULA Stepper() { step_.SetKind(kMoments, kUpdate.nesterov); }

  // Returns the sum of the squares, over the elements for which counts(i).
  template <class Counts>
  JAXDENSE_FORMULA float Apply(Quad<float> gradient, Quad<float>& w, Quad<float>& first,
                               Quad<float>& second, Quad<float>& average,
                               const Counts& counts) const {
    float squares = 0;
    const GradientTerms<float>& terms = step_.terms();
    if (terms.only_unscales()) {
      JAXDENSE_FOR(i, 4) gradient[i] = terms.Apply<true>(gradient[i], w[i]);
    } else {
      JAXDENSE_FOR(i, 4) gradient[i] = terms.Apply(gradient[i], w[i]);
    }
    JAXDENSE_FOR(i, 4) {
      if (kUpdate.only_measures) {
        squares += counts(i) ? gradient[i] * gradient[i] : 0;
      } else {
        step_.ApplyShaped(gradient[i], w[i], first[i], second[i]);
        if (kHasEma) average[i] = step_.Averaged(average[i], w[i]);
      }
    }
    return squares;
  }

 private:
  OptimizerStep<float> step_ = SharedStep();
};

JAXDENSE_FORMULA void ReportSquares(const Buffers& buffers, float squares) {
  if (!kUpdate.only_measures) return;
  BeginReduction<2>(squares, Add{});
  __syncthreads();
  Report<2>(buffers[kUpdate.squares], Add{});
}

// A thread's quads of a weight matrix, or of one of its moments.
template <class Quads, bool kPresent>
struct Held {
  Quad<float> values[Quads::kEach] = {};

  JAXDENSE_FORMULA Held(const Quads& quads, const float* matrix) {
    if constexpr (kPresent) {
      quads.ForEach([&](int j, int64_t start, int column) {
        values[j] = Quads::Load(ViewOf(matrix + start), column);
      });
    }
  }

  JAXDENSE_FORMULA void Store(float* row, int j, int column) const {
    if constexpr (kPresent) Quads::Store(ViewOf(row), column, values[j]);
  }
};

// Sets a tile's parameters on their way to the second-level cache before the verdict is in.
template <int kIndex>
JAXDENSE_FORMULA void PrefetchParameters(const Buffers& buffers, const GradientTile<kIndex>& tile) {
  constexpr Member kMember = kUpdate.members[kIndex];
  constexpr int kLines = kTiling.columns / 32;
  JAXDENSE_FOR(i, CeilDiv(kTiling.rows * kLines, kThreads)) {
    const int line = Thread() + i * kThreads, row = tile.quads.first_row + line / kLines,
              column = tile.quads.first_column + line % kLines * 32;
    if (line >= kTiling.rows * kLines || row >= kMember.rows || column >= kMember.columns) return;
    const int64_t element = int64_t{row} * kMember.columns + column;
    PrefetchLine(buffers.As<float>(tile.member.w) + element);
    JAXDENSE_FOR(k, kKept)
      PrefetchLine(buffers.As<float>(tile.member.moments) + k * kMember.moment_gap + element);
  }
}

template <int kIndex>
JAXDENSE_FORMULA void StepTile(const Buffers& buffers) {
  using Tile = GradientTile<kIndex>;
  using Quads = TileQuads<Tile::kMember.rows, Tile::kMember.columns, kBands>;
  const Tile tile(buffers);
  float* const weights = buffers.As<float>(tile.member.w);
  float* const firsts = buffers.As<float>(tile.member.moments);
  float* const seconds = firsts + Tile::kMember.moment_gap;
  float* const averages = firsts + kMoments * Tile::kMember.moment_gap;
  float squares = 0;
  if (kBands > 1) tile.product.Finish();
#pragma unroll 1
  for (int band = 0; band < kBands; ++band) {
    const Quads quads{tile.quads.first_row, tile.quads.first_column, band};
    Held<Quads, true> w(quads, weights);
    Held<Quads, (kMoments > 0)> first(quads, firsts);
    Held<Quads, (kMoments > 1)> second(quads, seconds);
    Held<Quads, kHasEma> average(quads, averages);
    if (kBands == 1) tile.product.Finish();
    const Stepper stepper;
    quads.ForEach([&](int j, int64_t start, int column) {
      squares += stepper.Apply(quads.Sums(j), w.values[j], first.values[j], second.values[j],
                               average.values[j], [&](int i) { return Quads::IsLive(column + i); });
      if (kUpdate.only_measures) return;
      w.Store(weights + start, j, column);
      first.Store(firsts + start, j, column);
      second.Store(seconds + start, j, column);
      average.Store(averages + start, j, column);
    });
  }
  ReportSquares(buffers, squares);
}

// A member whose gradient comes in parts. There are many, so they share one copy of the code.
//
// The block's threads form `teams`, which take alternate parts. Each thread of a team has four
// elements, a team's width apart, and the block repeats that `repeats` times.
struct Parts {
  const float* parts;
  float *w, *moments;
  int64_t size, moment_gap;
  int count, width, repeats, first_block;
  Action action;
  float momentum;
};

JAXDENSE_FORMULA void StepRun(const Buffers& buffers, const Parts& member) {
  const int team = Thread() / member.width, teams = kThreads / member.width;
  const bool has_moments = member.action == Action::kStep || member.action == Action::kDecayedStep;
  float squares = 0;
#pragma unroll 1
  for (int repeat = 0; repeat < member.repeats; ++repeat) {
    const int64_t run = int64_t{Block() - member.first_block} * member.repeats + repeat;
    const int64_t first = 4 * run * member.width + (Thread() - team * member.width);
    const int left = Min<int64_t>(member.size - first, 4 * member.width);
    Quad<float> values[4] = {}, gradients{};
    const auto for_values = [&](const auto& visit) {
      JAXDENSE_FOR(j, 4) {
        JAXDENSE_FOR(k, 1 + kKept) {
          float* const array = k == 0 ? member.w : member.moments + (k - 1) * member.moment_gap;
          if (team == 0 && j * member.width < left && (k == 0 || has_moments))
            visit(values[k][j], (array + first)[j * member.width]);
        }
      }
    };
    if (member.action != Action::kStore)
      for_values([](float& value, float stored) { value = stored; });
#pragma unroll 4
    for (int part = team; part < member.count; part += teams) {
      const float* const own = member.parts + part * member.size + first;
      JAXDENSE_FOR(j, 4) gradients[j] += j * member.width < left ? own[j * member.width] : 0;
    }
    if (teams > 1) {
      if (repeat > 0) __syncthreads();
      StoreWhole(ViewOf(Shared(0) + 4 * Thread()), gradients);
      __syncthreads();
      for (int other = 1; team == 0 && other < teams; ++other) {
        const Quad<float> more =
            LoadWhole<float>(ViewOf(Shared(0) + 4 * (Thread() + other * member.width)));
        JAXDENSE_FOR(j, 4) gradients[j] += more[j];
      }
    }
    if (repeat == 0) {
      const bool is_finite = ReachVerdict(buffers, member.action == Action::kDecayedStep);
      if (!is_finite && member.action != Action::kStore) return;
      __syncthreads();
    }
    if (has_moments) {
      squares += Stepper().Apply(gradients, values[0], values[1], values[2], values[1 + kMoments],
                                 [&](int j) { return team == 0 && j * member.width < left; });
    } else {
      JAXDENSE_FOR(j, 4) {
        const float averaged =
            member.momentum * values[0][j] + (1 - member.momentum) * gradients[j];
        values[0][j] = member.action == Action::kAverage ? averaged : gradients[j];
      }
    }
    if (!kUpdate.only_measures) for_values([](float value, float& stored) { stored = value; });
  }
  ReportSquares(buffers, squares);
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Parts parts{};
  WithOwnMember([&](auto index) {
    constexpr Member kMember = kUpdate.members[index.kValue];
    if constexpr (!kMember.dz) {
      parts = {buffers.As<float>(kMember.parts),
               buffers.As<float>(kMember.w),
               buffers.As<float>(kMember.moments) + kMember.first_moment,
               int64_t{kMember.rows} * kMember.columns,
               kMember.moment_gap,
               kMember.part_count,
               kThreads / kMember.teams,
               kMember.repeats,
               kMember.first_block,
               kMember.action,
               kMember.momentum};
    }
  });
  if (parts.repeats) return StepRun(buffers, parts);
  WithOwnKind([&](auto kind) {
    const GradientTile<kind.kValue> tile(buffers);
    tile.product.Begin();
    if (kBands == 1) PrefetchParameters(buffers, tile);
  });
  // Were it not known to be uniform, the product would work out its addresses in every lane.
  const bool is_finite = Uniform(ReachVerdict(buffers, /*is_decayed=*/true));
  WithOwnKind([&](auto kind) {
    is_finite ? StepTile<kind.kValue>(buffers)
              : GradientTile<kind.kValue>(buffers).product.Abandon();
  });
}

}  // namespace jaxdense::cuda
