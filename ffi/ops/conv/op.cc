#include "ops/conv/op.h"

#include "common/call.h"

namespace jaxdense {
namespace {

void CheckWinograd(const Conv& conv) {
  for (int i = 0; i < kAxes; ++i) {
    const WindowAxis& axis = conv.windows.axes[i];
    const bool fits =
        i == 0 ? axis.taps == 1 && axis.positions == 1 && axis.source == 1 && axis.origin == 0
               : axis.taps == 3 && axis.step == 1 && axis.tap_step == 1;
    if (!fits) Refuse("winograd needs a 3 x 3 filter with stride and dilation 1");
  }
}

int64_t ScratchSize(const Conv& conv, bool is_filter) {
  const int64_t filter = conv.depth() * conv.outputs;
  switch (conv.algorithm) {
    case ConvAlgorithm::kGemm:
      return RoundUp(conv.chunk * conv.depth(), 4) + (is_filter ? (conv.splits + 1) * filter : 0);
    case ConvAlgorithm::kWinograd: {
      const int64_t filters = kWinogradPlanes * conv.inputs * conv.outputs;
      const int64_t chunk = kWinogradPlanes * conv.chunk * (conv.inputs + conv.outputs);
      return is_filter ? conv.splits * (filters + chunk + filter) : filters + conv.splits * chunk;
    }
    case ConvAlgorithm::kDirect:
      return is_filter ? conv.splits * filter : 0;
    default:
      return is_filter && conv.splits > 1 ? conv.splits * filter : 0;
  }
}

Conv ParseConv(Call& call, std::string_view input, std::string_view output, bool is_filter) {
  Conv conv{call.groups(), RealFor(call.TypeOf(input))};
  conv.algorithm =
      call.Choice<ConvAlgorithm>("algorithm", {"implicit_gemm", "gemm", "direct", "winograd"});
  conv.windows = Windows::Parse(call);
  conv.inputs = call.ShapeOf(input).columns;
  conv.outputs = call.ShapeOf(output).columns;
  conv.depthwise = call.Flag("depthwise");
  conv.exact = call.Flag("exact");
  conv.chunk = call.Integer("chunk", 1, 1 << 20);
  conv.splits = call.Integer("splits", 1, 1 << 16);
  if (conv.depthwise && (conv.algorithm != ConvAlgorithm::kDirect || conv.inputs != conv.outputs)) {
    Refuse("a depthwise filter needs the direct algorithm, and as many outputs as inputs");
  }
  if (double(conv.windows.taps()) * Max(conv.inputs, conv.outputs) > INT32_MAX)
    Refuse("the filter is too large");
  if (conv.algorithm == ConvAlgorithm::kWinograd) CheckWinograd(conv);
  if (const int64_t size = ScratchSize(conv, is_filter))
    conv.scratch = call.Output("scratch", size, conv.real);
  return conv;
}

}  // namespace

ConvArgs ConvArgs::Parse(Call& call) {
  ConvArgs args{ParseConv(call, "x", "y", false)};
  const Conv& conv = args.conv;
  args.x = call.Input("x", conv.windows.source_points() * conv.inputs, kFloating);
  args.w = call.Input("w", conv.depth() * conv.outputs, args.x.dtype);
  args.bias = call.OptionalInput("bias", conv.outputs, conv.real);
  args.y = call.Output("y", conv.windows.points() * conv.outputs, args.x.dtype);
  args.z = call.OptionalOutput("z", args.y.size, args.x.dtype);
  args.activation = ActivationOptions::Parse(call);
  return args;
}

ConvDataArgs ConvDataArgs::Parse(Call& call) {
  ConvArgs args{ParseConv(call, "dx", "dy", false)};
  Conv& conv = args.conv;
  const bool folds = conv.algorithm == ConvAlgorithm::kGemm;
  args.y = call.Output("dx", conv.windows.source_points() * conv.inputs,
                       folds ? kWideFloating : kFloating);
  args.x = call.Input("dy", conv.windows.points() * conv.outputs, kFloating);
  if (args.y.dtype != (folds ? RealFor(args.x.dtype) : args.x.dtype))
    Refuse("'dx' has the wrong element type");
  args.w = call.Input("w", conv.depth() * conv.outputs, args.x.dtype);
  if (folds) return {args};
  conv.windows = conv.windows.Transposed();
  std::swap(conv.inputs, conv.outputs);
  return {args};
}

ConvFilterArgs ConvFilterArgs::Parse(Call& call) {
  ConvFilterArgs args{ParseConv(call, "x", "dy", true)};
  const Conv& conv = args.conv;
  args.x = call.Input("x", conv.windows.source_points() * conv.inputs, kFloating);
  args.dy = call.Input("dy", conv.windows.points() * conv.outputs, args.x.dtype);
  args.dw = call.Output("dw", conv.depth() * conv.outputs, conv.real);
  return args;
}

}  // namespace jaxdense
