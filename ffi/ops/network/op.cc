#include "ops/network/op.h"

#include "common/call.h"

namespace jaxdense {
namespace {

Network ParseNetwork(Call& call, bool training) {
  Network network{};
  const Shape x = call.ShapeOf("x");
  network.groups = call.groups();
  network.rows = x.rows;
  network.x = call.Input("x", x.rows * x.columns, kWideFloating);
  network.real = network.x.dtype;
  network.count = call.CountOf("w", kMaxLayers);
  int64_t inputs = x.columns;
  std::vector<int> kept;
  for (int i = 0; i < network.count; ++i) {
    const std::string name = Numbered("w", i), suffix = std::to_string(i);
    const int64_t outputs = call.ShapeOf(name).columns;
    NetworkLayer& layer = network.layers[i];
    const bool gates = call.Flag(Numbered("gates", i));
    if (gates) {
      const NetworkLayer* const side = i > 0 ? &layer - 1 : nullptr;
      if (!side || side->gates || side->is_on_stream() || side->outputs != outputs)
        Refuse("a gate must follow a bare layer of its own size");
      inputs = side->inputs;
    }
    const bool measures = training && call.Has(Numbered("batch_mean", i));
    layer = {inputs,
             outputs,
             call.Input(name, inputs * outputs, network.real),
             NormalizeOptions::Parse(call, outputs, network.real, suffix.c_str(), measures),
             measures,
             -1,
             call.Flag(Numbered("keeps", i)),
             gates};
    if (call.Flag(Numbered("adds", i))) {
      if (kept.empty() || network.layers[kept.back()].outputs != outputs)
        Refuse("a layer adds what no layer of its size has kept");
      layer.adds = kept.back();
      kept.pop_back();
    }
    if (layer.keeps) kept.push_back(i);
    network.measures |= measures;
    inputs = outputs;
  }
  if (!kept.empty()) Refuse("a layer keeps what none adds");
  return network;
}

}  // namespace

NetworkArgs NetworkArgs::Parse(Call& call) {
  NetworkArgs args{ParseNetwork(call, /*training=*/false)};
  const Network& network = args.network;
  const int64_t outputs = network.layers[network.count - 1].outputs;
  args.y = call.Output("y", network.rows * outputs, network.real);
  return args;
}

NetworkGradientArgs NetworkGradientArgs::Parse(Call& call) {
  NetworkGradientArgs args{ParseNetwork(call, /*training=*/true)};
  Network& network = args.network;
  const int64_t outputs = network.layers[network.count - 1].outputs;
  network.dx = call.OptionalOutput("dx", network.x.size, network.real);
  args.dy = call.OptionalInput("dy", network.rows * outputs, network.real);
  if (!args.dy) {
    args.loss = LossOptions::Parse(call, network.rows, outputs, network.real);
    args.value = call.Output("value", 1, network.real);
  }
  int64_t total = 1;
  for (int i = 0; i < network.count; ++i) {
    const NetworkLayer& layer = network.layers[i];
    const auto gradient_of = [&](const Buffer& operand, const char* name) {
      total += operand.size;
      return operand ? call.Output(Numbered(name, i), operand.size, network.real) : Buffer{};
    };
    LayerGradients& gradients = args.gradients[i];
    gradients.w = gradient_of(layer.w, "dw");
    gradients.columns[kNormWSum] = gradient_of(layer.after.norm_w, "dnorm_w");
    gradients.columns[kNormBSum] = gradient_of(layer.after.norm_b, "dnorm_b");
    gradients.columns[kBiasSum] = gradient_of(layer.after.bias, "dbias");
  }
  if (call.Has("scratch") && !network.measures)
    args.scratch = call.Scratch(total, network.real, &args.parts);
  ++args.parts;
  return args;
}

}  // namespace jaxdense
