#include "ops/recurrence/op.h"

#include "common/call.h"

namespace jaxdense {
namespace {

// `state` and `sequence` name an operand [rows, hidden] and one [rows, steps, ...].
Recurrence ParseRecurrence(Call& call, std::string_view state, std::string_view sequence) {
  const Shape shape = call.ShapeOf(state);
  Recurrence r{call.groups(), shape.rows, Max<int64_t>(1, call.ShapeOf(sequence).rows / shape.rows),
               shape.columns};
  r.real = RealFor(call.TypeOf(sequence));
  r.cell = call.Choice<Cell>("cell", {"relu", "tanh", "lstm", "gru"});
  r.reverse = call.Flag("reverse");
  r.persistent = call.Flag("persistent");
  r.exact = call.Flag("exact");
  r.w = call.Input("w", r.hidden * r.gates() * r.hidden, call.TypeOf(sequence));
  r.lengths = call.OptionalInput("lengths", r.rows, DType::kS32);
  r.resets = call.OptionalInput("resets", r.rows * r.steps, DType::kBool);
  r.scratch = call.Output("scratch", 3 * r.rows * r.hidden, r.real);
  return r;
}

}  // namespace

RecurrenceArgs RecurrenceArgs::Parse(Call& call) {
  RecurrenceArgs args{ParseRecurrence(call, "h", "inputs")};
  Recurrence& r = args.r;
  const int64_t state = r.rows * r.hidden, sequence = state * r.steps;
  args.inputs = call.Input("inputs", sequence * r.gates(), kFloating);
  const DType type = args.inputs.dtype;
  args.h = call.Input("h", state, type);
  args.y = call.Output("y", sequence, type);
  args.final_h = call.Output("final_h", state, type);
  if (r.cell == Cell::kGru) args.bias = call.Input("bias", r.gates() * r.hidden, r.real);
  if (r.cell == Cell::kLstm) {
    args.c = call.Input("c", state, type);
    args.final_c = call.Output("final_c", state, type);
  }
  r.kept = call.OptionalOutput("kept", sequence * r.kept_count(), r.real);
  if (r.kept) r.previous = call.Output("previous", sequence, type);
  return args;
}

RecurrenceBackwardArgs RecurrenceBackwardArgs::Parse(Call& call) {
  RecurrenceBackwardArgs args{ParseRecurrence(call, "dfinal_h", "dy")};
  Recurrence& r = args.r;
  const int64_t state = r.rows * r.hidden, sequence = state * r.steps;
  args.dy = call.Input("dy", sequence, kFloating);
  const DType type = args.dy.dtype;
  r.kept = call.Input("kept", sequence * r.kept_count(), r.real);
  r.previous = call.Input("previous", sequence, type);
  args.dfinal_h = call.Input("dfinal_h", state, type);
  args.dh = call.Output("dh", state, type);
  args.dproducts = args.dinputs = call.Output("dinputs", sequence * r.gates(), type);
  if (r.cell == Cell::kGru) args.dproducts = call.Output("dproducts", args.dinputs.size, type);
  if (r.cell == Cell::kLstm) {
    args.dfinal_c = call.Input("dfinal_c", state, type);
    args.dc = call.Output("dc", state, type);
  }
  return args;
}

}  // namespace jaxdense
