// The CPU's side of a kernel that is written once for both platforms; see math/portable.h.
#pragma once

#include "cpu/tasks.h"
#include "cpu/vector_math.h"

#define JAXDENSE_LAMBDA

namespace jaxdense::JAXDENSE_TARGET {

using Context = const Threads&;

template <class Real, class Count>
struct Lanes {
  using V = Vec<Real>;
  int64_t first;
  Count count;

  JAXDENSE_INLINE Lanes operator[](int i) const { return {first + i * kLanes<Real>, count}; }
  JAXDENSE_INLINE V Get(View from) const { return Load<Real>(from, first, count); }
  JAXDENSE_INLINE void Set(View to, V value) const { Store(to, first, value, count); }
  JAXDENSE_INLINE void Prefetch(View from) const { __builtin_prefetch((from + first).data); }
  JAXDENSE_INLINE static V GetOne(View from) { return Splat<V>(Load<Real>(from, 0, 1)[0]); }

  JAXDENSE_INLINE V GetShifted(View from, int64_t shift, int64_t channels) const {
    const int64_t start = first + shift;
    if (start >= 0 && start + kLanes<Real> <= channels) return Load<Real>(from, start, count);
    V values{};
    for (int64_t i = Max<int64_t>(0, -start); i < Min<int64_t>(kLanes<Real>, channels - start);
         ++i) {
      values[i] = GetOne(from + (start + i))[0];
    }
    return values;
  }
};

template <class Real>
struct Channels {
  Range range;

  template <class Body>
  JAXDENSE_INLINE void ForEach(const Body& body) const {
    ForVectors<Real>(range, [&](int64_t first, auto count) JAXDENSE_INLINE_LAMBDA {
      body(Lanes<Real, decltype(count)>{first, count});
    });
  }

  template <class Body>
  JAXDENSE_INLINE void ForEach(View lead, const Body& body) const {
    int64_t first = range.begin;
    for (; lead.dtype == kTypeOf<Real> && first + kLanes<Real> <= range.end;
         first += kLanes<Real>) {
      body(Lanes<Real, AllLanes>{first, {}}, ViewOf(lead.as<Real>()));
    }
    for (; first < range.end; first += kLanes<Real>) {
      body(Lanes<Real, int>{first, int(Min<int64_t>(kLanes<Real>, range.end - first))}, lead);
    }
  }

  template <class Body>
  JAXDENSE_INLINE void ForRuns(View lead, const Body& body) const {
    constexpr int kRun = 4;
    int64_t first = range.begin;
    for (; lead.dtype == kTypeOf<Real> && first + kRun * kLanes<Real> <= range.end;
         first += kRun * kLanes<Real>) {
      body(Lanes<Real, AllLanes>{first, {}}, std::integral_constant<int, kRun>{}, kTypeOf<Real>);
    }
    Channels{{first, range.end}}.ForEach(lead, [&](auto lanes, View typed) JAXDENSE_INLINE_LAMBDA {
      body(lanes, std::integral_constant<int, 1>{}, typed.dtype);
    });
  }
};

template <class Body>
void ForEachTask(Context threads, int64_t tasks, double cost, const Body& body) {
  const Threads own{tasks == 1 ? threads.count : 1};
  ParallelFor(threads, tasks, cost, [&](int64_t task) { body(task, own); });
}

template <class Real, class Body>
void ForEachStretch(Context threads, int64_t groups, int64_t points, int64_t channels, double cost,
                    const Body& body) {
  // An item of about 50,000 instructions.
  const int64_t per_item = Max<int64_t>(1, 50'000 / (cost * CeilDiv(channels, kLanes<Real>)));
  Patches{groups, points, channels, CeilDiv(points, per_item), channels}.ForEach<Real>(
      threads, cost, [&](const Patch& patch) {
        const Body own = body;  // a copy, which its stores cannot be taken to change
        own(patch.group, patch.rows, Channels<Real>{patch.columns});
      });
}

}  // namespace jaxdense::JAXDENSE_TARGET
