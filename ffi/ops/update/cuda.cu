// One launch serves a whole list of parameters. A thread of the update takes one quad.
#include "cuda/epilogues.h"
#include "cuda/reduce.h"
#include "ops/update/op.h"

namespace jaxdense::cuda {
namespace {

template <class Real>
struct Update {
  ParameterList list;

  JAXDENSE_FORMULA void operator()(int64_t group, int64_t item) const {
    int member = 0;
    for (; item >= CeilDiv(list.members[member].w.size, 4); ++member)
      item -= CeilDiv(list.members[member].w.size, 4);
    const Parameter& p = list.members[member];
    const Place place(4 * item, p.w.size);
    const Quad<Real> gradient = Load<Real>(p.gradient[group], place);
    const OptimizerEpilogue<Real> step(list.optimizer, group, list.IsDecayed(member), p.w,
                                       p.moments, 0);
    step.Apply(0, place, gradient);
  }
};

// A block takes one part of one gradient.
template <class Real>
JAXDENSE_KERNEL(kThreads) SquareParts(const __grid_constant__ GradientNormArgs args) {
  const ParameterList& list = args.list;
  BlockNumber block;
  const int64_t part = block.Take(args.parts);
  const int64_t member = block.Take(list.count);
  const int64_t group = block.rest();
  const Parameter& p = list.members[member];
  const GradientTerms<Real> terms(list.optimizer, group, list.IsDecayed(member));
  const Range span = Part(p.w.size, args.parts, part, 4);
  Real sum = 0;
  for (int64_t first = span.begin + 4 * threadIdx.x; first < span.end; first += 4 * kThreads) {
    const Place place(first, span.end);
    const Quad<Real> gradient = Load<Real>(p.gradient[group], place);
    const Quad<Real> w = Load<Real>(p.w[group], place);
    JAXDENSE_FOR_QUAD(i) {
      const Real shaped = terms.Apply(gradient[i], w[i]);
      sum += shaped * shaped;
    }
  }
  sum = ReduceAcross(kThreads, sum, Add{});
  if (threadIdx.x == 0) args.scratch[group].as<Real>()[member * args.parts + part] = sum;
}

template <class Real>
JAXDENSE_KERNEL(kThreads) AddSquares(Buffer scratch, Buffer squares) {
  const Real* partials = scratch[blockIdx.x].as<Real>();
  Real sum = 0;
  for (int64_t i = threadIdx.x; i < scratch.size; i += kThreads) sum += partials[i];
  sum = ReduceAcross(kThreads, sum, Add{});
  if (threadIdx.x == 0) *squares[blockIdx.x].as<Real>() = sum;
}

}  // namespace

void Run(const UpdateArgs& args, cudaStream_t stream) {
  const ParameterList& list = args.list;
  int64_t quads = 0;
  for (int member = 0; member < list.count; ++member)
    quads += CeilDiv(list.members[member].w.size, 4);
  WithReal(list.real, [&](auto zero) {
    LaunchItems(Update<decltype(zero)>{list}, list.groups, quads, stream);
  });
}

void Run(const GradientNormArgs& args, cudaStream_t stream) {
  const ParameterList& list = args.list;
  WithReal(list.real, [&](auto zero) {
    using Real = decltype(zero);
    Launch<SquareParts<Real>>({list.groups * list.count * args.parts, kThreads, kReduceBytes},
                              stream, args);
    Launch<AddSquares<Real>>({list.groups, kThreads, kReduceBytes}, stream, args.scratch,
                             args.squares);
  });
}

}  // namespace jaxdense::cuda
