#include "ops/lrn/op.h"

#include "common/rows.h"

namespace jaxdense {
namespace {

Lrn ParseLrn(Call& call) {
  Lrn lrn{};
  lrn.x = ParseRowsOf(call, "x", lrn);
  const int64_t size = call.Integer("size", 1, INT32_MAX);
  lrn.before = Min((size - 1) / 2, lrn.columns);
  lrn.after = Min(size / 2, lrn.columns);
  lrn.alpha_over_size = call.Number("alpha") / size;
  lrn.beta = call.Number("beta");
  lrn.k = call.Number("k");
  return lrn;
}

}  // namespace

LrnArgs LrnArgs::Parse(Call& call) {
  Lrn lrn = ParseLrn(call);
  lrn.scale = call.OptionalOutput("scale", lrn.x.size, lrn.real);
  if (lrn.scale) lrn.ratio = call.Output("ratio", lrn.x.size, lrn.real);
  return {lrn, call.Output("y", lrn.x.size, lrn.x.dtype)};
}

LrnBackwardArgs LrnBackwardArgs::Parse(Call& call) {
  Lrn lrn = ParseLrn(call);
  lrn.scale = call.Input("scale", lrn.x.size, lrn.real);
  lrn.ratio = call.Input("ratio", lrn.x.size, lrn.real);
  return {lrn, call.Input("dy", lrn.x.size, lrn.x.dtype),
          call.Output("dx", lrn.x.size, lrn.x.dtype)};
}

}  // namespace jaxdense
