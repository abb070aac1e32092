#include "ops/frequencies/op.h"

#include "common/call.h"

namespace jaxdense {

FrequenciesArgs FrequenciesArgs::Parse(Call& call) {
  FrequenciesArgs args{call.groups(), call.SizeOf("x")};
  args.count = call.Integer("count", 1, kMaxFrequencies);
  args.x = call.Input("x", args.coordinates, kWideFloating);
  const int64_t size = 2 * args.count * args.coordinates;
  args.dy = call.OptionalInput("dy", size, kFloating);
  if (args.dy) {
    args.dx = call.Output("dx", args.coordinates, args.x.dtype);
  } else {
    args.y = call.Output("y", size, kFloating);
  }
  return args;
}

}  // namespace jaxdense
