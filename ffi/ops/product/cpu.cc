#include "cpu/epilogues.h"
#include "cpu/product.h"
#include "ops/product/op.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

template <class Real, class Epilogue>
struct Problem : MatrixFactors<Real>, Epilogue {};

template <class Real>
MatrixFactors<Real> FactorsOf(const Factors& f, int64_t group) {
  const DType round_to = f.a.dtype == f.b.dtype ? DType::kAbsent : f.a.dtype;
  return {{f.a[group], f.transpose_a ? f.m : f.k, f.transpose_a},
          {f.b[group], f.transpose_b ? f.k : f.n, f.transpose_b, round_to},
          f.k};
}

ProductShape ShapeOf(const Factors& f) {
  return {f.groups,     f.m, f.n, f.k, f.splits, f.scratch, !f.transpose_b && f.a.dtype == f.real,
          f.transpose_a};
}

// A skipped step still multiplies. That is rare, and not worth a second way through the tasks.
template <class Real>
struct GatedOptimizerEpilogue : OptimizerEpilogue<Real> {
  bool skipped;

  void Finish(Range rows, Range columns, const Real* sums, int64_t stride) const {
    if (!skipped) OptimizerEpilogue<Real>::Finish(rows, columns, sums, stride);
  }
};

}  // namespace

void Run(const ProductArgs& args, const Threads& threads) {
  const Factors& f = args.factors;
  WithReal(f.real, [&](auto zero) {
    using Real = decltype(zero);
    Multiply<Real>(threads, ShapeOf(f), [&](int64_t group) {
      return Problem<Real, ActivationEpilogue<Real>>{
          FactorsOf<Real>(f, group),
          {args.y[group], args.z[group], f.n, args.bias[group].as<Real>(), args.activation}};
    });
  });
}

void Run(const ProductUpdateArgs& args, const Threads& threads) {
  const Factors& f = args.factors;
  WithReal(f.real, [&](auto zero) {
    using Real = decltype(zero);
    Multiply<Real>(threads, ShapeOf(f), [&](int64_t group) {
      const Stepper<Real> stepper{{args.optimizer, group, /*decayed=*/true},
                                  args.w[group].as<Real>(),
                                  args.moments[group].as<Real>(),
                                  args.w.size};
      return Problem<Real, GatedOptimizerEpilogue<Real>>{
          FactorsOf<Real>(f, group), {{stepper, f.n}, IsSkipped(args.optimizer, group)}};
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
