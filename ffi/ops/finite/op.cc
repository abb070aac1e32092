#include "ops/finite/op.h"

#include "common/call.h"

namespace jaxdense {

FiniteArgs FiniteArgs::Parse(Call& call) {
  FiniteArgs args{};
  args.groups = call.groups();
  args.count = call.CountOf("array", kMaxChecked);
  args.pairs = call.Integer("pairs", 0, args.count / 2);
  args.gradients = call.Integer("gradients", 2 * args.pairs, args.count);
  args.limit = call.OptionalInput("limit", 1, kWideFloating);
  if (!args.limit) args.optimizer = OptimizerOptions::ParseSettings(call);
  args.real = RealFor(call.TypeOf("array0"));
  for (int i = 0; i < args.count; ++i) {
    const std::string name = Numbered("array", i);
    args.arrays[i] = call.Input(name, call.SizeOf(name), kFloating);
    if (RealFor(args.arrays[i].dtype) != args.real) Refuse("float64 arrays need their own call");
    if (i < 2 * args.pairs) args.pair_rows[i / 2] = call.ShapeOf(name).rows;
  }
  args.finite = call.Output("finite", 1, DType::kBool);
  args.scratch = call.Scratch(args.count, args.real, &args.parts);
  return args;
}

}  // namespace jaxdense
