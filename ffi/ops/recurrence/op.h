// One direction of one recurrent layer over a whole sequence, and its backward pass. The products
// of the inputs, and those that give the weights' gradients, are separate calls.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

class Call;

enum class Cell : int32_t { kRelu, kTanh, kLstm, kGru };

inline constexpr int kMaxGates = 4;

JAXDENSE_INLINE constexpr int GatesOf(Cell cell) {
  return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1;
}
JAXDENSE_INLINE constexpr int KeptOf(Cell cell) { return GatesOf(cell) + (GatesOf(cell) > 1); }

struct Recurrence {
  int64_t groups, rows, steps, hidden;
  DType real;
  Cell cell;
  bool reverse, persistent, exact;
  Buffer w;         // [hidden, gates * hidden]
  Buffer lengths;   // [rows]; optional
  Buffer resets;    // [rows, steps]; optional. The state is zeroed before such a step
  Buffer kept;      // [rows, steps, kept_count, hidden], in the arithmetic type
  Buffer previous;  // [rows, steps, hidden]: the state before each step
  Buffer scratch;   // [3, rows, hidden]: the states between steps

  JAXDENSE_INLINE int gates() const { return GatesOf(cell); }
  JAXDENSE_INLINE int kept_count() const { return KeptOf(cell); }
  JAXDENSE_INLINE int64_t TimeOf(int64_t step) const { return reverse ? steps - 1 - step : step; }
};

struct RecurrenceArgs {
  Recurrence r;
  Buffer inputs;  // [rows, steps, gates * hidden]: x w_ih and the biases
  Buffer bias;    // the GRU's b_hh
  Buffer h, c, y, final_h, final_c;

  static RecurrenceArgs Parse(Call& call);
};

struct RecurrenceBackwardArgs {
  Recurrence r;
  Buffer dy, dfinal_h, dfinal_c;
  Buffer dinputs, dh, dc;
  Buffer dproducts;  // the gradient of h w_hh. It is dinputs, except for the GRU

  static RecurrenceBackwardArgs Parse(Call& call);
};

}  // namespace jaxdense
