// A block that has had the whole batch has the whole gradient, and so steps the parameters itself.
#pragma once

#include "fused/narrow/rows.h"
#include "fused/verdict.h"

namespace jaxdense::cuda {

// Sets the moments on their way to the second-level cache.
JAXDENSE_FORMULA void PrefetchMoments(const Buffers& buffers) {
  ForNumbers<kUpdate.member_count>([&](auto index) {
    constexpr Member kMember = kUpdate.members[index.kValue];
    if (!kMember.moments) return;
    const float* const moments = buffers.As<float>(kMember.moments) + kMember.first_moment;
    for (int i = 32 * Thread(); i < kMember.rows * kMember.columns; i += 32 * kThreads) {
      JAXDENSE_FOR(k, kKept) PrefetchLine(moments + k * kMember.moment_gap + i);
    }
  });
}

// A thread's elements of the parameters from kIndex on, with their gradients and moments. If it has
// the registers, it reads them all at the start, and so waits for memory only once.
template <int kIndex = 0>
class Elements {
 public:
  JAXDENSE_FORMULA explicit Elements(const Buffers& buffers) : buffers_(buffers), rest_(buffers) {
    if (kNarrow.holds_parameters) Load(0);
  }

  // Calls visit(is_decayed, gradient, w, first, second, average). With kStores, all from w on
  // go back.
  template <bool kStores, class Visit>
  JAXDENSE_FORMULA void ForEach(const Visit& visit) {
    const auto take = [&](Quad<float>(&run)[5], int at) {
      JAXDENSE_FOR(i, kRun)
        visit(kMember.action == Action::kDecayedStep, run[0][i], run[1][i], run[2][i], run[3][i],
              run[2 + kMoments][i]);
      JAXDENSE_FOR(k, kStores ? 1 + kKept : 0)
        StoreQuad<kRun, true>(Array(k + 1) + at, 0, run[k + 1]);
    };
    if constexpr (kNarrow.holds_parameters) {
      ForRuns(0, take);
    } else {
#pragma unroll 1
      for (int first = 0; first < kRuns; first += kAtOnce) Load(first), ForRuns(first, take);
    }
    rest_.template ForEach<kStores>(visit);
  }

 private:
  static constexpr Member kMember = kUpdate.members[kIndex];
  static constexpr int kSize = kMember.rows * kMember.columns;
  // So many neighbours are read as one.
  static constexpr int kRun = (kSize | kMember.first_moment | kMember.moment_gap) % 4 ? 1 : 4;
  static constexpr int kRuns = CeilDiv(kSize, kRun* kThreads);
  static constexpr int kAtOnce = kNarrow.holds_parameters ? kRuns : Min(kRuns, 16 / kRun);

  // The gradient, w, the moments and the average.
  JAXDENSE_FORMULA View Array(int k) const {
    if (k == 0) return ViewOf(PartOf<kMember.parts.index>(buffers_, kSize));
    if (k == 1) return buffers_[kMember.w];
    return buffers_[kMember.moments] + (kMember.first_moment + (k - 2) * kMember.moment_gap);
  }

  template <class Visit>
  JAXDENSE_FORMULA void ForRuns(int first, const Visit& visit) {
    JAXDENSE_FOR(j, kAtOnce) {
      const int at = ((first + j) * kThreads + Thread()) * kRun;
      if (at < kSize) visit(runs_[j], at);
    }
  }

  JAXDENSE_FORMULA void Load(int first) {
    JAXDENSE_FOR(j, kAtOnce)
      JAXDENSE_FOR(k, 5) runs_[j][k] = {};
    ForRuns(first, [&](Quad<float>(&run)[5], int at) {
      JAXDENSE_FOR(k, 2 + kKept) run[k] = LoadQuad<kRun, true>(Array(k) + at, 0);
    });
  }

  const Buffers& buffers_;
  Quad<float> runs_[kAtOnce][5];
  Elements<kIndex + 1> rest_;
};

template <>
struct Elements<kUpdate.member_count> {
  JAXDENSE_FORMULA explicit Elements(const Buffers&) {}

  template <bool kStores, class Visit>
  JAXDENSE_FORMULA void ForEach(const Visit&) {}
};

// Follows a barrier, behind which the gradients and the counters' copy have been stored. No
// gradient is above `bound`.
JAXDENSE_FORMULA void StepAll(const Buffers& buffers, float bound) {
  Elements<> elements(buffers);
  OptimizerStep<float> steps[2] = {{OptionsFrom(buffers), 0, false},
                                   {OptionsFrom(buffers), 0, true}};
  bool is_finite = bound < GradientLimit(buffers);
  // One branch for all elements, which leaves the usual case short and straight.
  const auto for_shaped = [&](auto stores, const auto& visit) {
    const auto pass = [&](auto only_unscales) {
      elements.template ForEach<decltype(stores)::kValue>(
          [&](bool is_decayed, float gradient, float& w, auto&... moments) {
            const OptimizerStep<float>& step = steps[is_decayed];
            visit(step, step.terms().template Apply<decltype(only_unscales)::kValue>(gradient, w),
                  w, moments...);
          });
    };
    steps[1].terms().only_unscales() ? pass(Number<true>{}) : pass(Number<false>{});
  };
  if (kUpdate.clip_norm) {
    float squares = 0;
    for_shaped(Number<false>{},
               [&](const auto&, float gradient, auto&...) { squares += gradient * gradient; });
    BeginReduction<2>(squares, Add{});
    __syncthreads();
    const float scale = ClipScale(buffers);
    is_finite &= scale == scale;
    JAXDENSE_FOR(i, 2) steps[i].ClipBy(scale);
  }
  if (Thread() == 0) Count(buffers, is_finite);
  if (!is_finite) return;
  for_shaped(Number<true>{}, [](const auto& step, float gradient, float& w, float& first,
                                float& second, float& average) {
    step.ApplyShaped(gradient, w, first, second);
    if (kHasEma) average = step.Averaged(average, w);
  });
}

}  // namespace jaxdense::cuda
