// The epilogues of the recurrent product: what each cell does with it, in both directions.
//
// Both classes describe one step as a product of `left` and the weights. Finish takes one row of
// it, as `sums` with its gates `stride` apart.
#pragma once

#include "math/cells.h"
#include "math/portable.h"
#include "ops/recurrence/op.h"

namespace jaxdense::JAXDENSE_TARGET {

JAXDENSE_FORMULA bool IsPadding(const Recurrence& r, int64_t group, int64_t row, int64_t time) {
  return r.lengths && time >= r.lengths[group].as<int32_t>()[row];
}

JAXDENSE_FORMULA bool Resets(const Recurrence& r, int64_t group, int64_t row, int64_t time) {
  return r.resets && r.resets[group].as<uint8_t>()[row * r.steps + time] &&
         !IsPadding(r, group, row, time);
}

template <class Real>
class ForwardStep {
 public:
  using Args = RecurrenceArgs;
  static constexpr bool kBackward = false;
  static JAXDENSE_INLINE int64_t Count(const Recurrence& r) { return r.steps; }

  // h takes turns between two buffers, since other threads still read the old one.
  JAXDENSE_FORMULA ForwardStep(const Args& args, int64_t group, int64_t step)
      : args_(args), group_(group), time_(args.r.TimeOf(step)) {
    const Recurrence& r = args.r;
    const auto state = [&](int64_t index) { return r.scratch[group] + index * r.rows * r.hidden; };
    const bool first = step == 0, last = step + 1 == r.steps;
    left = first ? args.h[group] : View{state((step + 1) % 2).data, args.h.dtype};
    left_stride = depth = r.hidden;
    new_h_ = last ? args.final_h[group] : View{state(step % 2).data, args.h.dtype};
    c_ = first ? args.c[group] : state(2);
    new_c_ = last ? args.final_c[group] : state(2);
  }

  JAXDENSE_FORMULA void Finish(int64_t row, const Channels<Real>& units, View sums,
                               int64_t stride) const {
    const Recurrence& r = args_.r;
    const int64_t n = r.hidden, state = row * n, place = (row * r.steps + time_) * n;
    const View inputs = args_.inputs[group_] + place * r.gates();
    const View kept = r.kept[group_] + place * r.kept_count();
    const View y = args_.y[group_] + place;
    const View previous = r.previous[group_] + place;
    const View bias = args_.bias[group_];
    const bool is_padding = IsPadding(r, group_, row, time_), has_c = r.cell == Cell::kLstm;
    const bool resets = Resets(r, group_, row, time_);
    units.ForEach([&](auto lanes) {
      using V = ValuesOf<decltype(lanes)>;
      const auto input = [&](int gate)
                             JAXDENSE_INLINE_LAMBDA { return lanes.Get(inputs + gate * n); };
      const auto product = [&](int gate) JAXDENSE_INLINE_LAMBDA {
        const V sum = resets ? V{} : lanes.Get(ViewOf(sums.as<Real>() + gate * stride));
        return bias ? sum + lanes.Get(ViewOf(bias.as<Real>() + gate * n)) : sum;
      };
      const auto keep = [&](int index, V value) JAXDENSE_INLINE_LAMBDA {
        if (kept) lanes.Set(kept + index * n, value);
        return value;
      };
      V h = lanes.Get(left + state), c = has_c ? lanes.Get(c_ + state) : V{};
      if (resets) h = c = V{};
      if (previous) lanes.Set(previous, h);
      if (is_padding) {
        for (int i = 0; i < r.kept_count(); ++i) keep(i, V{});
      } else {
        StepCell(r.cell, input, product, keep, h, c);
      }
      lanes.Set(y, is_padding ? V{} : h);
      lanes.Set(new_h_ + state, h);
      if (has_c) lanes.Set(new_c_ + state, c);
    });
  }

  View left;
  int64_t left_stride, depth;

 private:
  const Args& args_;
  int64_t group_, time_;
  View new_h_, c_, new_c_;
};

// Step s undoes the s-th step from the end. Its product brings in the gradient from the step that
// it undid before, so the first has none, and one more at the end gives the initial state's
// gradient.
template <class Real>
class BackwardStep {
 public:
  using Args = RecurrenceBackwardArgs;
  static constexpr bool kBackward = true;
  static JAXDENSE_INLINE int64_t Count(const Recurrence& r) { return r.steps + 1; }

  JAXDENSE_FORMULA BackwardStep(const Args& args, int64_t group, int64_t step)
      : args_(args), group_(group), step_(step) {
    const Recurrence& r = args.r;
    const int64_t width = r.gates() * r.hidden;
    left = args.dproducts[group] + (step == 0 ? 0 : r.TimeOf(r.steps - step) * width);
    left_stride = r.steps * width;
    depth = step == 0 ? 0 : width;
  }

  JAXDENSE_FORMULA void Finish(int64_t row, const Channels<Real>& units, View sums, int64_t) const {
    const Recurrence& r = args_.r;
    const bool first = step_ == 0, last = step_ == r.steps, has_c = r.cell == Cell::kLstm;
    const int64_t n = r.hidden;
    const int64_t state = row * n;
    const int64_t time = last ? 0 : r.TimeOf(r.steps - 1 - step_);
    const int64_t place = (row * r.steps + time) * n;
    const View carried_h = r.scratch[group_] + state, carried_c = carried_h + r.rows * n;
    const View old_dh = first ? args_.dfinal_h[group_] + state : carried_h;
    const View old_dc = first ? args_.dfinal_c[group_] + state : carried_c;
    const View new_dh = last ? args_.dh[group_] + state : carried_h;
    const View new_dc = last ? args_.dc[group_] + state : carried_c;
    const View dinputs = args_.dinputs[group_] + place * r.gates();
    const View dproducts = args_.dproducts[group_] + place * r.gates();
    const View kept = r.kept[group_] + place * r.kept_count();
    const View dy = args_.dy[group_] + place;
    const View previous = r.previous[group_] + place;
    const bool is_padding = IsPadding(r, group_, row, time);
    const bool is_cut_off = !first && Resets(r, group_, row, r.TimeOf(r.steps - step_));
    units.ForEach([&](auto lanes) {
      using V = ValuesOf<decltype(lanes)>;
      const auto saved = [&](int index) JAXDENSE_INLINE_LAMBDA {
        return lanes.Get(ViewOf(kept.as<Real>() + index * n));
      };
      const auto emit = [&](int gate, V of_input, V of_product) JAXDENSE_INLINE_LAMBDA {
        lanes.Set(dinputs + gate * n, of_input);
        if (r.cell == Cell::kGru) lanes.Set(dproducts + gate * n, of_product);
      };
      V dh = lanes.Get(old_dh) + lanes.Get(sums), dc = has_c ? lanes.Get(old_dc) : V{};
      if (is_cut_off) dh = dc = V{};
      if (!last && !is_padding) dh += lanes.Get(dy);
      if (last || is_padding) {
        for (int gate = 0; !last && gate < r.gates(); ++gate) emit(gate, V{}, V{});
      } else {
        const auto before = [&]() JAXDENSE_INLINE_LAMBDA { return lanes.Get(previous); };
        StepCellBackward(r.cell, saved, before, emit, dh, dc);
      }
      lanes.Set(new_dh, dh);
      if (has_c) lanes.Set(new_dc, dc);
    });
  }

  View left;
  int64_t left_stride, depth;

 private:
  const Args& args_;
  int64_t group_, step_;
};

}  // namespace jaxdense::JAXDENSE_TARGET
