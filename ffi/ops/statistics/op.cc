#include "ops/statistics/op.h"

#include "common/rows.h"

namespace jaxdense {

StatisticsArgs StatisticsArgs::Parse(Call& call) {
  StatisticsArgs args{};
  args.x = ParseRowsOf(call, "x", args);
  args.mean = call.Output("mean", args.columns, args.real);
  args.var = call.Output("var", args.columns, args.real);
  args.scratch = call.Scratch(2 * args.columns, args.real, &args.parts);
  return args;
}

StatisticsBackwardArgs StatisticsBackwardArgs::Parse(Call& call) {
  StatisticsBackwardArgs args{};
  args.x = ParseRowsOf(call, "x", args);
  args.batch_rows = args.rows * call.Integer("pieces", 1, INT32_MAX);
  args.mean = call.Input("mean", args.columns, args.real);
  args.dmean = call.Input("dmean", args.columns, args.real);
  args.dvar = call.Input("dvar", args.columns, args.real);
  args.direct = call.Input("direct", args.x.size, args.x.dtype);
  args.dx = call.Output("dx", args.x.size, args.x.dtype);
  return args;
}

}  // namespace jaxdense
