#include "ops/normalize/op.h"

#include "common/rows.h"

namespace jaxdense {
namespace {

// Reads what both passes share. `other` names a second operand that may widen the arithmetic.
template <class Args>
Args ParseRows(Call& call, std::string_view other) {
  Args args{};
  args.x = ParseRowsOf(call, "x", args);
  if (call.Has(other) && call.TypeOf(other) == DType::kF64) args.real = DType::kF64;
  args.options = NormalizeOptions::Parse(call, args.columns, args.real);
  return args;
}

// If no step knows of rows or columns, one long row keeps every lane busy whatever the width.
template <class Args>
void FlattenIfElementwise(Args& args) {
  const NormalizeOptions& o = args.options;
  if (o.norm != Norm::kNone || o.bias || o.norm_w || o.norm_b || o.dropout.seed) return;
  args.columns *= args.rows;
  args.rows = 1;
}

}  // namespace

NormalizeOptions NormalizeOptions::Parse(Call& call, int64_t columns, DType real,
                                         const char* suffix, bool measures) {
  const auto name = [&](const char* stem) { return std::string(stem) + suffix; };
  NormalizeOptions options{};
  options.norm = call.Choice<Norm>(name("norm"), {"none", "rms", "layer", "columns"});
  options.eps = call.Number(name("eps"));
  options.bias = call.OptionalInput(name("bias"), columns, real);
  options.norm_w = call.OptionalInput(name("norm_w"), columns, real);
  options.norm_b = call.OptionalInput(name("norm_b"), columns, real);
  if (options.norm == Norm::kColumns) {
    const auto fetch = measures ? &Call::Output : &Call::Input;
    options.mean = (call.*fetch)(name(measures ? "batch_mean" : "mean"), columns, real);
    options.var = (call.*fetch)(name(measures ? "batch_var" : "var"), columns, real);
  }
  options.activation = ActivationOptions::Parse(call, suffix);
  options.dropout = DropoutOptions::Parse(call, suffix);
  return options;
}

NormalizeArgs NormalizeArgs::Parse(Call& call) {
  auto args = ParseRows<NormalizeArgs>(call, "residual");
  args.y = call.Output("y", args.x.size, args.x.dtype);
  args.residual = call.OptionalInput("residual", args.x.size, kFloating);
  if (args.residual) args.pre_norm = call.Output("pre_norm", args.x.size, args.residual.dtype);
  FlattenIfElementwise(args);
  return args;
}

NormalizeBackwardArgs NormalizeBackwardArgs::Parse(Call& call) {
  auto args = ParseRows<NormalizeBackwardArgs>(call, "dy");
  args.dy = call.Input("dy", args.x.size, kFloating);
  args.dpre_norm = call.OptionalInput("dpre_norm", args.x.size, args.x.dtype);
  args.dx = call.OptionalOutput("dx", args.x.size, args.dy.dtype);
  args.dresidual = call.OptionalOutput("dresidual", args.x.size, args.x.dtype);
  if (args.options.bias) args.dbias = call.OptionalOutput("dbias", args.columns, args.real);
  if (args.options.norm_w) args.dnorm_w = call.OptionalOutput("dnorm_w", args.columns, args.real);
  args.dnorm_b = call.OptionalOutput("dnorm_b", args.columns, args.real);
  if (args.options.norm == Norm::kColumns) {
    args.dmean = call.OptionalOutput("dmean", args.columns, args.real);
    args.dvar = call.OptionalOutput("dvar", args.columns, args.real);
  }
  if (args.dbias || args.dnorm_w || args.dnorm_b || args.dmean || args.dvar) {
    args.scratch = call.Scratch(kColumnSums * args.columns, args.real, &args.parts);
  } else {
    FlattenIfElementwise(args);
  }
  return args;
}

}  // namespace jaxdense
