#include "ops/product/op.h"

#include "common/call.h"

namespace jaxdense {
namespace {

Factors ParseFactors(Call& call) {
  Factors f{};
  f.groups = call.groups();
  f.transpose_a = call.Flag("transpose_a");
  f.transpose_b = call.Flag("transpose_b");
  if (f.transpose_a && f.transpose_b) Refuse("at most one factor may be transposed");
  f.exact = call.Flag("exact");
  const Shape a = call.ShapeOf("a"), b = call.ShapeOf("b");
  f.m = f.transpose_a ? a.columns : a.rows;
  f.k = f.transpose_a ? a.rows : a.columns;
  f.n = f.transpose_b ? b.rows : b.columns;
  f.a = call.Input("a", f.m * f.k, kFloating);
  f.real = RealFor(f.a.dtype);
  f.b = call.Input("b", f.k * f.n, {f.a.dtype, f.real});
  f.splits = 1;
  if (call.Has("scratch")) f.scratch = call.Scratch(f.m * f.n, f.real, &f.splits);
  return f;
}

}  // namespace

ProductArgs ProductArgs::Parse(Call& call) {
  ProductArgs args{};
  const Factors& f = args.factors = ParseFactors(call);
  args.bias = call.OptionalInput("bias", f.n, f.real);
  args.activation = ActivationOptions::Parse(call);
  args.y = call.Output("y", f.m * f.n, kFloating);
  args.z = call.OptionalOutput("z", f.m * f.n, args.y.dtype);
  return args;
}

ProductUpdateArgs ProductUpdateArgs::Parse(Call& call) {
  ProductUpdateArgs args{};
  const Factors& f = args.factors = ParseFactors(call);
  if (!f.transpose_a) Refuse("a weight gradient needs 'transpose_a'");
  args.optimizer = OptimizerOptions::Parse(call);
  args.w = call.InPlace("w", f.m * f.n, f.real);
  if (const int moments = args.optimizer.rows()) {
    args.moments = call.InPlace("moments", moments * f.m * f.n, f.real);
  }
  return args;
}

}  // namespace jaxdense
