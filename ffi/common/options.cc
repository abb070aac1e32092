#include "common/options.h"

#include "common/call.h"

namespace jaxdense {

ActivationOptions ActivationOptions::Parse(Call& call, const char* suffix) {
  return {call.Choice<Activation>(std::string("activation") + suffix, {JAXDENSE_ACTIVATION_NAMES}),
          call.Number(std::string("coefficient") + suffix)};
}

DropoutOptions DropoutOptions::Parse(Call& call, const char* suffix) {
  DropoutOptions options{};
  options.rate = call.Number(std::string("dropout") + suffix);
  if (!(options.rate >= 0 && options.rate < 1)) Refuse("'dropout' must be in [0, 1)");
  if (options.rate == 0) return options;
  options.seed = call.Input("seed", 2, DType::kU32);
  options.first_row = call.OptionalInput("first_row", 1, DType::kU32);
  options.stream = call.Integer(std::string("stream") + suffix, 0, UINT32_MAX);
  return options;
}

OptimizerOptions OptimizerOptions::ParseGradientTerms(Call& call) {
  OptimizerOptions options{};
  options.settings = call.Input("settings", kSettings, kWideFloating);
  options.loss_scale = call.OptionalInput("loss_scale", 1, kWideFloating);
  return options;
}

OptimizerOptions OptimizerOptions::ParseSettings(Call& call) {
  OptimizerOptions options = ParseGradientTerms(call);
  options.learning_rate = call.OptionalInput("learning_rate", 1, kWideFloating);
  options.lr_scale = call.Input("lr_scale", 1, kWideFloating);
  options.moments = call.Integer("moment_count", 0, 2);
  return options;
}

OptimizerOptions OptimizerOptions::Parse(Call& call) {
  OptimizerOptions options = ParseSettings(call);
  options.clip_scale = call.OptionalInput("clip_scale", 1, kWideFloating);
  options.step = call.Input("step", 1, DType::kS32);
  options.skipped = call.Input("skipped", 1, DType::kS32);
  options.finite = call.Input("finite", 1, DType::kBool);
  options.nesterov = call.Flag("nesterov");
  options.ema = call.OptionalInput("ema", 1, kWideFloating);
  return options;
}

}  // namespace jaxdense
