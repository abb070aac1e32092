// Cuts the batch into parts for the threads, and adds the parts' gradients in their order.
#include "ops/loss/cpu.h"
#include "ops/network/cpu_pass.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

template <class Real>
double CostOfForward(const Network& network) {
  double per_row = 0;
  for (int i = 0; i < network.count; ++i) {
    per_row += (network.layers[i].inputs + 20) * CeilDiv(network.layers[i].outputs, kLanes<Real>);
  }
  return per_row * network.rows * network.groups;
}

// Calls visit(result, offset, layer, which) for each gradient, with its offset in a part's scratch.
// `which` is a ColumnSum, or kColumnSums for the weights.
template <class Visit>
void ForEachGradient(const NetworkGradientArgs& args, const Visit& visit) {
  int64_t offset = 1;  // after the loss
  for (int i = 0; i < args.network.count; ++i) {
    for (int which = 0; which <= kColumnSums; ++which) {
      const Buffer& result =
          which < kColumnSums ? args.gradients[i].columns[which] : args.gradients[i].w;
      if (result) visit(result, offset, i, which);
      offset += result.size;
    }
  }
}

template <class Real>
void RunPart(const NetworkGradientArgs& args, int64_t group, int64_t part) {
  const Network& network = args.network;
  const Range batch = Part(network.rows, args.parts, part);
  const int64_t width = network.layers[network.count - 1].outputs;
  // The first part writes the results themselves.
  const int64_t size = args.scratch.size / Max<int64_t>(1, args.parts - 1);
  const View partials = part > 0 ? args.scratch[group] + (part - 1) * size : View{};
  if (batch.size() == 0) {
    __builtin_memset(partials.data, 0, size * sizeof(Real));
    return;
  }
  const auto place = [&](const Buffer& result, int64_t offset) {
    return (partials ? partials + offset : result[group]).template as<Real>();
  };
  Real* gradients[kMaxLayers];
  ForEachGradient(args, [&](const Buffer& result, int64_t offset, int layer, int which) {
    if (which == kColumnSums) gradients[layer] = place(result, offset);
  });
  Pass<Real> pass(network, group, batch.size(), gradients);
  const int64_t tile = TileRowsOf(network);
  Real value = 0;
  for (int64_t first = batch.begin; first < batch.end; first += tile) {
    const Range rows{first, Min(batch.end, first + tile)};
    const Real* outputs = pass.Forward(rows);
    Real of_tile = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t offset = (row - first) * pass.output_stride();
      Real* const gradient = pass.output_gradient() + offset;
      if (args.dy) {
        Convert<Real>(args.dy[group] + row * width, ViewOf(gradient), width);
      } else {
        of_tile += LossOfRow(args.loss, group, row, width, ViewOf(outputs + offset), gradient);
      }
    }
    value += of_tile;
    pass.Backward(rows, first == batch.begin);
  }
  if (args.value || partials) *place(args.value, 0) = value;
  ForEachGradient(args, [&](const Buffer& result, int64_t offset, int layer, int which) {
    if (which == kColumnSums) return pass.StoreWeightGradient(layer, place(result, offset));
    pass.StoreColumnSum(layer, which, place(result, offset));
  });
}

template <class Real>
void SumParts(const NetworkGradientArgs& args, const Threads& threads) {
  const int64_t others = args.parts - 1, size = args.scratch.size / others;
  ForEachSpan<Real>(
      threads, args.network.groups, size, 4 * args.parts, [&](int64_t group, Range span) {
        const Real* partials = args.scratch[group].as<Real>();
        const auto sum_into = [&](const Buffer& result, int64_t offset, auto...) {
          const Range mine{Max(span.begin, offset), Min(span.end, offset + result.size)};
          Real* const to = result[group].as<Real>();
          ForVectors<Real>(mine, [&](int64_t i, auto count) JAXDENSE_INLINE_LAMBDA {
            Real* const sum = to + (i - offset);
            Store(sum, Load(sum, count) + SumOfParts(partials + i, others, size, count), count);
          });
        };
        if (args.value) sum_into(args.value, 0);
        ForEachGradient(args, sum_into);
      });
}

}  // namespace

void Run(const NetworkArgs& args, const Threads& threads) {
  const Network& network = args.network;
  WithReal(network.real, [&](auto zero) {
    using Real = decltype(zero);
    const double cost = CostOfForward<Real>(network);
    // Nothing is summed across rows here, so the parts may follow the threads.
    const int64_t tile = TileRowsOf(network);
    const int helpers = threads.For(cost);
    const int64_t parts =
        helpers == 1 ? 1
                     : Min<int64_t>(Max<int64_t>(helpers, network.rows / (4 * tile)), 4 * helpers);
    const int64_t width = network.layers[network.count - 1].outputs;
    ParallelFor(threads, network.groups * parts, cost, [&](int64_t item) {
      const Range batch = Part(network.rows, parts, item % parts);
      if (batch.size() == 0) return;
      Pass<Real> pass(network, item / parts, batch.size(), nullptr);
      for (int64_t first = batch.begin; first < batch.end; first += tile) {
        const Range rows{first, Min(batch.end, first + tile)};
        const Real* outputs = pass.Forward(rows);
        for (int64_t row = rows.begin; row < rows.end; ++row, outputs += pass.output_stride()) {
          Convert<Real>(ViewOf(outputs), args.y[item / parts] + row * width, width);
        }
      }
    });
  });
}

void Run(const NetworkGradientArgs& args, const Threads& threads) {
  WithReal(args.network.real, [&](auto zero) {
    using Real = decltype(zero);
    ParallelFor(threads, args.network.groups * args.parts, 3 * CostOfForward<Real>(args.network),
                [&](int64_t item) { RunPart<Real>(args, item / args.parts, item % args.parts); });
    if (args.scratch) SumParts<Real>(args, threads);
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
