#include "ops/gate/op.h"

#include "common/rows.h"

namespace jaxdense {

GateArgs GateArgs::Parse(Call& call) {
  GateArgs args{};
  args.activation = ActivationOptions::Parse(call);
  args.x = ParseRowsOf(call, "x", args);
  args.side = call.Input("side", args.x.size, args.x.dtype);
  args.y = call.Output("y", args.x.size, args.x.dtype);
  return args;
}

GateBackwardArgs GateBackwardArgs::Parse(Call& call) {
  GateBackwardArgs args{};
  args.activation = ActivationOptions::Parse(call);
  args.dy = ParseRowsOf(call, "dy", args);
  args.x = call.InPlace("x", args.dy.size, args.dy.dtype);
  args.side = call.InPlace("side", args.dy.size, args.dy.dtype);
  return args;
}

}  // namespace jaxdense
