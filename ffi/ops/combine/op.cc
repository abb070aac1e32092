#include "ops/combine/op.h"

#include "common/call.h"

namespace jaxdense {

CombineArgs CombineArgs::Parse(Call& call) {
  CombineArgs args{};
  args.groups = call.groups();
  args.y = call.Output("y", call.SizeOf("y"), kFloating);
  args.a = call.OptionalInput("a", args.y.size, kFloating);
  args.b = call.OptionalInput("b", args.y.size, kFloating);
  args.alpha = call.OptionalInput("alpha", 1, kWideFloating);
  args.beta = call.OptionalInput("beta", 1, kWideFloating);
  args.real = RealFor(args.y.dtype);
  if (args.a.dtype == DType::kF64 || args.b.dtype == DType::kF64) args.real = DType::kF64;
  return args;
}

}  // namespace jaxdense
