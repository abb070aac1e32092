#include "ops/softmax/op.h"

#include "common/rows.h"

namespace jaxdense {

SoftmaxArgs SoftmaxArgs::Parse(Call& call) {
  SoftmaxArgs args{};
  args.log = call.Flag("log");
  args.x = ParseRowsOf(call, "x", args);
  args.y = call.Output("y", args.x.size, args.x.dtype);
  return args;
}

SoftmaxBackwardArgs SoftmaxBackwardArgs::Parse(Call& call) {
  SoftmaxBackwardArgs args{};
  args.log = call.Flag("log");
  args.y = ParseRowsOf(call, "y", args);
  args.dy = call.Input("dy", args.y.size, args.y.dtype);
  args.dx = call.Output("dx", args.y.size, args.y.dtype);
  return args;
}

}  // namespace jaxdense
