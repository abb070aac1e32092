#include "cuda/epilogues.h"
#include "cuda/product.h"
#include "ops/product/op.h"

namespace jaxdense::cuda {
namespace {

template <bool kTransposeA, bool kTransposeB, class Args>
struct MatrixFactors {
  Args args;

  template <class T>
  JAXDENSE_FORMULA MatrixSource<T, !kTransposeA> A(int64_t group) const {
    const Factors& f = args.factors;
    const int64_t columns = kTransposeA ? f.m : f.k;
    return {f.a[group], kTransposeA ? f.k : f.m, columns, columns};
  }

  template <class T>
  JAXDENSE_FORMULA MatrixSource<T, kTransposeB> B(int64_t group) const {
    const Factors& f = args.factors;
    const int64_t columns = kTransposeB ? f.k : f.n;
    return {f.b[group], kTransposeB ? f.n : f.k, columns, columns};
  }
};

template <bool kTransposeA, bool kTransposeB>
struct Activating : MatrixFactors<kTransposeA, kTransposeB, ProductArgs> {
  template <class Real>
  JAXDENSE_FORMULA ActivationEpilogue<Real> Finish(int64_t group) const {
    const ProductArgs& a = this->args;
    return {a.y[group], a.z[group], a.bias[group], a.factors.n, a.activation};
  }
};

struct Updating : MatrixFactors<true, false, ProductUpdateArgs> {
  template <class Real>
  JAXDENSE_FORMULA OptimizerEpilogue<Real> Finish(int64_t group) const {
    return {args.optimizer, group, /*decayed=*/true, args.w, args.moments, args.factors.n};
  }
};

template <class Problem>
void Solve(const Problem& problem, cudaStream_t stream) {
  const Factors& f = problem.args.factors;
  if (f.a.dtype != f.b.dtype) Refuse("on CUDA 'a' and 'b' must have one type");
  Multiply({f.groups, f.m, f.n, f.k, f.splits, f.scratch}, f.a.dtype, f.exact, problem, stream);
}

}  // namespace

void Run(const ProductArgs& args, cudaStream_t stream) {
  if (args.factors.transpose_a) return Solve(Activating<true, false>{{args}}, stream);
  if (args.factors.transpose_b) return Solve(Activating<false, true>{{args}}, stream);
  Solve(Activating<false, false>{{args}}, stream);
}

void Run(const ProductUpdateArgs& args, cudaStream_t stream) { Solve(Updating{{args}}, stream); }

}  // namespace jaxdense::cuda
