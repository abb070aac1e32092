// The end of a step: one launch forms every gradient and steps every parameter. A block takes one
// tile of a weight matrix, or one run of an array whose gradient comes in parts.
#pragma once

#include "fused/verdict.h"

namespace jaxdense::cuda {

inline constexpr int kMoments = kUpdate.moment_count;

// Steps elements, or only adds up their gradients' squares.
class Stepper {
 public:
  JAXDENSE_FORMULA Stepper() { step_.SetKind(kMoments, kUpdate.nesterov); }

  JAXDENSE_FORMULA void Apply(float gradient, float& w, float& first, float& second) {
    if (!kUpdate.only_measures) return step_.Apply(gradient, w, first, second);
    const float shaped = step_.terms().Apply(gradient, w);
    squares_ += shaped * shaped;
  }

  JAXDENSE_FORMULA void ReportSquares(const Buffers& buffers) const {
    if (!kUpdate.only_measures) return;
    BeginReduction<2>(squares_, Add{});
    __syncthreads();
    Report<2>(buffers[kUpdate.squares], Add{});
  }

 private:
  OptimizerStep<float> step_ = SharedStep();
  float squares_ = 0;
};

// A thread's quads of a weight matrix, or of one of its moments.
template <class Quads, bool kPresent, bool kStreams>
struct Held {
  Quad<float> values[Quads::kEach] = {};

  JAXDENSE_FORMULA Held(const Quads& quads, float* matrix) {
    if constexpr (kPresent) {
      quads.ForEach([&](int j, int64_t start, int column) {
        if constexpr (kStreams) {
          if (Quads::IsLive(column)) LoadStreaming(values[j].values, matrix + start + column);
        } else {
          values[j] = Quads::Load(ViewOf(matrix + start), column);
        }
      });
    }
  }

  JAXDENSE_FORMULA void Store(float* row, int j, int column) const {
    if constexpr (kPresent && kStreams) {
      if (Quads::IsLive(column)) StoreStreaming(row + column, values[j].values);
    } else if constexpr (kPresent) {
      Quads::Store(ViewOf(row), column, values[j]);
    }
  }
};

// The parameters are on their way to the registers while the tensor cores form their gradient.
template <int kIndex>
JAXDENSE_FORMULA void StepTile(const Buffers& buffers) {
  using Tile = GradientTile<kIndex>;
  using Quads = TileQuads<Tile::kMember.rows, Tile::kMember.columns>;
  constexpr bool kStreams = kUpdate.streams_moments && Tile::kMember.columns % 4 == 0;
  const Tile tile(buffers);
  float* const weights = buffers.As<float>(Tile::kMember.w);
  float* const firsts = buffers.As<float>(Tile::kMember.moments);
  float* const seconds = firsts + Tile::kMember.moment_gap;
  Held<Quads, true, false> w(tile.quads, weights);
  Held<Quads, (kMoments > 0), kStreams> first(tile.quads, firsts);
  Held<Quads, (kMoments > 1), kStreams> second(tile.quads, seconds);
  tile.product.Finish();
  Stepper stepper;
  tile.quads.ForEach([&](int j, int64_t start, int column) {
    const Quad<float> gradient = Quads::Sums(j);
    JAXDENSE_FOR(i, 4) {
      if (!kUpdate.only_measures || Quads::IsLive(column + i))
        stepper.Apply(gradient[i], w.values[j][i], first.values[j][i], second.values[j][i]);
    }
    if (kUpdate.only_measures) return;
    w.Store(weights + start, j, column);
    first.Store(firsts + start, j, column);
    second.Store(seconds + start, j, column);
  });
  stepper.ReportSquares(buffers);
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
  __syncthreads();
  Stepper stepper;
#pragma unroll 1
  for (int repeat = 0; repeat < member.repeats; ++repeat) {
    const int64_t run = int64_t{Block() - member.first_block} * member.repeats + repeat;
    const int64_t first = 4 * run * member.width + (Thread() - team * member.width);
    const int left = Min<int64_t>(member.size - first, 4 * member.width);
    float* const arrays[3] = {member.w + first, member.moments + first,
                              member.moments + member.moment_gap + first};
    float values[4][3] = {}, gradients[4] = {};
    const auto for_values = [&](const auto& visit) {
      JAXDENSE_FOR(j, 4) {
        JAXDENSE_FOR(k, 1 + kMoments) {
          if (team == 0 && j * member.width < left && (k == 0 || has_moments))
            visit(values[j][k], arrays[k][j * member.width]);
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
      StoreWhole(ViewOf(Shared(0) + 4 * Thread()),
                 Quad<float>{gradients[0], gradients[1], gradients[2], gradients[3]});
      __syncthreads();
      for (int other = 1; team == 0 && other < teams; ++other) {
        const Quad<float> more =
            LoadWhole<float>(ViewOf(Shared(0) + 4 * (Thread() + other * member.width)));
        JAXDENSE_FOR(j, 4) gradients[j] += more[j];
      }
    }
    JAXDENSE_FOR(j, 4) {
      float& w = values[j][0];
      if (has_moments && team == 0 && j * member.width < left)
        stepper.Apply(gradients[j], w, values[j][1], values[j][2]);
      if (member.action == Action::kAverage)
        w = member.momentum * w + (1 - member.momentum) * gradients[j];
      if (member.action == Action::kStore) w = gradients[j];
    }
    if (!kUpdate.only_measures) for_values([](float value, float& stored) { stored = value; });
  }
  stepper.ReportSquares(buffers);
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  Parts parts{};
  WithOwnMember([&](auto index) {
    constexpr Member kMember = kUpdate.members[index.kValue];
    if constexpr (static_cast<bool>(kMember.dz)) {
      GradientTile<index.kValue>(buffers).product.Begin();
      parts.action = kMember.action;
    } else {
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
  if (!ReachVerdict(buffers, parts.action == Action::kDecayedStep) &&
      parts.action != Action::kStore)
    return WaitForCopies<0>();
  if (parts.repeats) return StepRun(buffers, parts);
  WithOwnMember([&](auto index) {
    if constexpr (static_cast<bool>(kUpdate.members[index.kValue].dz))
      StepTile<index.kValue>(buffers);
  });
}

}  // namespace jaxdense::cuda
