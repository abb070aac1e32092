#include "cpu/shuffle.h"
#include "cpu/tasks.h"
#include "math/softmax.h"
#include "ops/softmax/op.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

template <class Real>
void SoftmaxOfRow(bool log, Range columns, View x, View y) {
  const auto input = [&](int64_t j, auto count)
                         JAXDENSE_INLINE_LAMBDA { return Load<Real>(x, j, count); };
  const Real largest = MaxOver<Real>(columns, input);
  const auto shifted = [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    return Masked(input(j, count) - largest, count, -kInfinity<Real>);
  };
  // A 16-bit y cannot hold the exponentials until their sum is known, so they are taken twice.
  const bool keeps_exponentials = !log && y.dtype == kTypeOf<Real>;
  Vec<Real> tops{};
  const Real total = SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    __builtin_prefetch((x + (columns.end + j)).data);  // the next row
    const Vec<Real> own = shifted(j, count), e = Exp(own);
    if (keeps_exponentials) Store(y.as<Real>() + j, e, count);
    if (!log) return e;
    const auto [top, other] = ExpTerms(own, e);
    tops += top;
    return other;
  });
  const Real inverse = 1 / total;
  const Real log_total = log ? Log1p(Excess<Real>({SumLanes(tops), total})) : 0;
  ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    if (keeps_exponentials) return Store(y, j, Load(y.as<Real>() + j, count) * inverse, count);
    Store(y, j, log ? shifted(j, count) - log_total : Exp(shifted(j, count)) * inverse, count);
  });
}

}  // namespace

void Run(const SoftmaxArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRow<Real>(threads, args, 25, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      SoftmaxOfRow<Real>(args.log, {0, args.columns}, args.x[group] + offset,
                         args.y[group] + offset);
    });
  });
}

void Run(const SoftmaxBackwardArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    ForEachRow<Real>(threads, args, 12, [&](int64_t group, int64_t row) {
      const int64_t offset = row * args.columns;
      const View y = args.y[group] + offset, dy = args.dy[group] + offset;
      const View dx = args.dx[group] + offset;
      const Range columns{0, args.columns};
      const bool log = args.log;
      Real pivot = 0;
      const auto at = [&](View from, int64_t j, auto count)
                          JAXDENSE_INLINE_LAMBDA { return Load<Real>(from, j, count); };
      if (!log) {
        pivot = SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
          return DominantTerm(at(y, j, count), at(dy, j, count));
        });
      }
      const Real sum = SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        return SoftmaxBackwardTerm(log, at(y, j, count), at(dy, j, count) - pivot);
      });
      ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        Store(dx, j, SoftmaxBackward(log, at(y, j, count), at(dy, j, count) - pivot, sum), count);
      });
    });
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
