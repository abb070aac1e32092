#include "ops/loss/op.h"

#include "common/rows.h"

namespace jaxdense {

LossOptions LossOptions::Parse(Call& call, int64_t rows, int64_t columns, DType real) {
  LossOptions options{};
  options.kind = call.Choice<LossKind>("kind", {JAXDENSE_LOSS_NAMES});
  options.label_smoothing = call.Number("label_smoothing");
  options.delta = call.Number("delta");
  options.factor = call.Number("factor");
  if (options.kind == LossKind::kCrossEntropy && call.Has("labels")) {
    options.labels = call.Input("labels", rows, DType::kS32);
  } else {
    options.targets = call.Input("targets", rows * columns, kFloating);
  }
  options.weights = call.OptionalInput("weights", rows, real);
  return options;
}

LossArgs LossArgs::Parse(Call& call) {
  LossArgs args{};
  args.outputs = ParseRowsOf(call, "outputs", args);
  args.options = LossOptions::Parse(call, args.rows, args.columns, args.real);
  const int64_t statistics = args.rows * LossStatisticsFor(bool(args.options.targets));
  if (call.Has("losses")) {
    args.losses = call.Output("losses", args.rows, args.real);
    args.gradient = call.OptionalOutput("gradient", args.outputs.size, kFloating);
    if (args.options.kind == LossKind::kCrossEntropy)
      args.statistics = call.OptionalOutput("statistics", statistics, args.real);
  } else {
    args.options.dtotal = call.OptionalInput("dtotal", 1, args.real);
    args.gradient = call.Output("gradient", args.outputs.size, kFloating);
    call.OptionalInput("statistics", statistics, args.real);  // only a generated kernel reads them
  }
  return args;
}

}  // namespace jaxdense
