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
  for (int i = 0; i < network.count; ++i) {
    const std::string name = Numbered("w", i), suffix = std::to_string(i);
    const int64_t outputs = call.ShapeOf(name).columns;
    NetworkLayer& layer = network.layers[i];
    const bool measures = training && call.Has(Numbered("batch_mean", i));
    layer = {inputs, outputs, call.Input(name, inputs * outputs, network.real),
             NormalizeOptions::Parse(call, outputs, network.real, suffix.c_str(), measures),
             measures};
    network.measures |= measures;
    inputs = outputs;
  }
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
