// One step of each recurrent cell, and its gradient. The equations and the order of the gates are
// those of cuDNN and PyTorch.
#pragma once

#include "math/activation.h"
#include "ops/recurrence/op.h"

namespace jaxdense::JAXDENSE_TARGET {

// Advances h and c. input(gate) is x w_ih with the biases, and product(gate) is h w_hh with the
// GRU's second bias. keep(index, value) returns the value, which the backward pass needs. Those are
// the gates' inputs, since a saturated gate's value no longer tells its slope.
template <class V, class Input, class Product, class Keep>
JAXDENSE_FORMULA void StepCell(Cell cell, const Input& input, const Product& product,
                               const Keep& keep, V& h, V& c) {
  if (cell == Cell::kLstm) {
    const V i = Sigmoid(keep(0, input(0) + product(0))).value;
    const V f = Sigmoid(keep(1, input(1) + product(1))).value;
    const V g = Tanh(keep(2, input(2) + product(2)));
    const V o = Sigmoid(keep(3, input(3) + product(3))).value;
    c = f * keep(4, c) + i * g;
    h = o * Tanh(c);
  } else if (cell == Cell::kGru) {
    const V reset = Sigmoid(keep(0, input(0) + product(0))).value;
    const V z = keep(1, input(1) + product(1));
    const V fresh = Tanh(keep(2, input(2) + reset * keep(3, product(2))));
    h = Sigmoid(-z).value * fresh + Sigmoid(z).value * h;
  } else {
    const V sum = keep(0, input(0) + product(0));
    h = cell == Cell::kTanh ? Tanh(sum) : sum < 0 ? V{} : sum;
  }
}

// Takes dh and dc back over a step, but for what passes through the product. It calls
// emit(gate, the input's gradient, the product's). previous() is h before the step.
template <class V, class Kept, class Previous, class Emit>
JAXDENSE_FORMULA void StepCellBackward(Cell cell, const Kept& kept, const Previous& previous,
                                       const Emit& emit, V& dh, V& dc) {
  const auto emit_both = [&](int gate, V gradient)
                             JAXDENSE_INLINE_LAMBDA { emit(gate, gradient, gradient); };
  if (cell == Cell::kLstm) {
    const Curve<V> i = Sigmoid(kept(0)), f = Sigmoid(kept(1)), o = Sigmoid(kept(3));
    const V g = Tanh(kept(2)), c = kept(4), new_c = f.value * c + i.value * g;
    dc += dh * o.value * TanhSlope(new_c);
    emit_both(0, dc * g * i.slope);
    emit_both(1, dc * c * f.slope);
    emit_both(2, dc * i.value * TanhSlope(kept(2)));
    emit_both(3, dh * Tanh(new_c) * o.slope);
    dc *= f.value;
    dh = V{};
  } else if (cell == Cell::kGru) {
    const Curve<V> reset = Sigmoid(kept(0)), z = Sigmoid(kept(1));
    const V dfresh = dh * Sigmoid(-kept(1)).value * TanhSlope(kept(2));
    emit_both(0, dfresh * kept(3) * reset.slope);
    emit_both(1, dh * (previous() - Tanh(kept(2))) * z.slope);
    emit(2, dfresh, dfresh * reset.value);
    dh *= z.value;
  } else {
    const V sum = kept(0);
    emit_both(0, cell == Cell::kTanh ? dh * TanhSlope(sum) : sum > 0 ? dh : V{});
    dh = V{};
  }
}

}  // namespace jaxdense::JAXDENSE_TARGET
