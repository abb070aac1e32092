// A team takes a row; see cuda/rows.h.
#include "cuda/rows.h"
#include "math/softmax.h"
#include "ops/softmax/op.h"

namespace jaxdense::cuda {
namespace {

template <class Real>
JAXDENSE_KERNEL(kMaxTeam) Softmax(const __grid_constant__ SoftmaxArgs args, Teams teams) {
  const TeamRow at(args, teams);
  const auto x =
      Hold<Real>(teams, at.columns, [&](Place place) { return Load<Real>(at.In(args.x), place); });
  const Real largest = MaxOver<Real>(teams, at.columns, x);
  const Real excess = Excess(SumOver<Real>(teams, at.columns, x, [&](Real value) {
    return ExpTerms(value - largest, Exp(value - largest));
  }));
  const Real inverse = 1 / (1 + excess), log_total = Log1p(excess);
  teams.ForAll(at.columns, [&](int slot, Place place) {
    Quad<Real> y = x.At(slot, place);
    JAXDENSE_FOR_QUAD(i)
      y[i] = args.log ? y[i] - largest - log_total : Exp(y[i] - largest) * inverse;
    Store(at.In(args.y), place, y);
  });
}

template <class Real>
JAXDENSE_KERNEL(kMaxTeam) SoftmaxGradient(const __grid_constant__ SoftmaxBackwardArgs args,
                                          Teams teams) {
  const TeamRow at(args, teams);
  const auto ys =
      Hold<Real>(teams, at.columns, [&](Place place) { return Load<Real>(at.In(args.y), place); });
  const auto dys =
      Hold<Real>(teams, at.columns, [&](Place place) { return Load<Real>(at.In(args.dy), place); });
  const auto sum_of = [&](const auto& term) {
    Real sum = 0;
    teams.ForAll(at.columns, [&](int slot, Place place) {
      const Quad<Real> y = ys.At(slot, place), dy = dys.At(slot, place);
      JAXDENSE_FOR_QUAD(i) sum += term(y[i], dy[i]);
    });
    return teams.Sum(sum);
  };
  const Real pivot = args.log ? 0 : sum_of([](Real y, Real dy) { return DominantTerm(y, dy); });
  const Real sum =
      sum_of([&](Real y, Real dy) { return SoftmaxBackwardTerm(args.log, y, dy - pivot); });
  teams.ForAll(at.columns, [&](int slot, Place place) {
    const Quad<Real> y = ys.At(slot, place);
    Quad<Real> dx = dys.At(slot, place);
    JAXDENSE_FOR_QUAD(i) dx[i] = SoftmaxBackward(args.log, y[i], dx[i] - pivot, sum);
    Store(at.In(args.dx), place, dx);
  });
}

}  // namespace

void Run(const SoftmaxArgs& args, cudaStream_t stream) {
  WithReal(args.real, [&](auto zero) { LaunchRows<Softmax<decltype(zero)>>(args, stream); });
}

void Run(const SoftmaxBackwardArgs& args, cudaStream_t stream) {
  WithReal(args.real,
           [&](auto zero) { LaunchRows<SoftmaxGradient<decltype(zero)>>(args, stream); });
}

}  // namespace jaxdense::cuda
