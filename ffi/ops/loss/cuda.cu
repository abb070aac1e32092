// A team takes a row; see cuda/rows.h.
#include "cuda/rows.h"
#include "math/loss.h"

namespace jaxdense::cuda {
namespace {

template <class Real>
JAXDENSE_KERNEL(kMaxTeam) Loss(const __grid_constant__ LossArgs args, Teams teams) {
  const TeamRow at(args, teams);
  const RowLoss<Real> row(args.options, at.group, at.index, args.columns);
  const View given = at.In(args.options.targets), gradient = at.In(args.gradient);
  const auto outputs = Hold<Real>(
      teams, at.columns, [&](Place place) { return Load<Real>(at.In(args.outputs), place); });
  const auto targets = Hold<Real>(teams, at.columns, [&](Place place) {
    Quad<Real> t = LoadOr<Real>(given, place, 0);
    JAXDENSE_FOR_QUAD(i) t[i] = row.Smooth(given ? t[i] : Real(place.first + i == row.label));
    return t;
  });

  const bool categorical = args.options.kind == LossKind::kCrossEntropy;
  Real largest = 0, total_target = 0;
  Pair<Real> exp_sums{1, 0};
  if (categorical) {
    largest = MaxOver<Real>(teams, at.columns, outputs);
    exp_sums = SumOver<Real>(teams, at.columns, outputs,
                             [&](Real z) { return ExpTerms(z - largest, Exp(z - largest)); });
    total_target = SumOver<Real>(teams, at.columns, targets, [](Real t) { return t; });
  }
  const Categorical<Real> all(exp_sums, total_target);
  Real sum = 0;
  teams.ForAll(at.columns, [&](int slot, Place place) {
    const Quad<Real> z = outputs.At(slot, place), t = targets.At(slot, place);
    Quad<Real> slopes;
    JAXDENSE_FOR_QUAD(i) {
      const Curve<Real> term =
          categorical ? all.Term(z[i] - largest, t[i])
                      : ElementLoss(args.options.kind, Real(args.options.delta), z[i], t[i]);
      sum += i < place.count ? term.value : 0;
      slopes[i] = row.ignored ? 0 : term.slope * row.factor;
    }
    if (gradient) Store(gradient, place, slopes);
  });
  const Real loss = (teams.Sum(sum) + all.Shared()) * row.factor;
  if (teams.member() != 0 || at.columns.size() == 0) return;
  if (args.losses) args.losses[at.group].as<Real>()[at.index] = row.ignored ? 0 : loss;
  if (args.statistics)
    all.Keep(args.StatisticsOf(at.group, at.index).as<Real>(), largest, bool(given));
}

}  // namespace

void Run(const LossArgs& args, cudaStream_t stream) {
  WithReal(args.real, [&](auto zero) { LaunchRows<Loss<decltype(zero)>>(args, stream); });
}

}  // namespace jaxdense::cuda
