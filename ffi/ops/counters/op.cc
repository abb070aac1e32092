#include "ops/counters/op.h"

#include "common/call.h"

namespace jaxdense {

CountArgs CountArgs::Parse(Call& call) {
  return {call.groups(),
          call.Input("step", 1, DType::kS32),
          call.Input("skipped", 1, DType::kS32),
          call.Input("finite", 1, DType::kBool),
          call.Output("new_step", 1, DType::kS32),
          call.Output("new_skipped", 1, DType::kS32)};
}

FoldInArgs FoldInArgs::Parse(Call& call) {
  return {call.groups(), call.Input("seed", 2, DType::kU32), call.Input("step", 1, DType::kS32),
          call.Output("folded", 2, DType::kU32)};
}

}  // namespace jaxdense
