// A vector takes some results of one coordinate. A cosine is a sine that is pi / 2 ahead.
#include "cpu/shuffle.h"
#include "cpu/tasks.h"
#include "cpu/vector_math.h"
#include "ops/frequencies/op.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// t less an even number, in [-1, 1]. Nothing is rounded.
template <class V>
JAXDENSE_INLINE V WithinATurn(V t) {
  constexpr ScalarOf<V> kWhole = kIsDouble<V> ? 0x1p52 : 0x1p23;  // from here on, all numbers are
  const V size = Abs(t / 2), nearest = size < kWhole ? size + kWhole - kWhole : size;
  return t < 0 ? t + 2 * nearest : t - 2 * nearest;
}

// sin(pi (t + phase)), for a phase in [0, 1].
template <class V>
JAXDENSE_INLINE V SinPi(V t, V phase) {
  constexpr ScalarOf<V> kHalf = 0.5;
  const V r = WithinATurn(t) + phase;
  return SinPiNearZero(r > 1 + kHalf ? r - 2 : r > kHalf ? 1 - r : r < -kHalf ? -1 - r : r);
}

template <class Real>
void Encode(const FrequenciesArgs& args, const Threads& threads) {
  const Range columns{0, 2 * args.count};
  Real scales[2 * kMaxFrequencies], phases[2 * kMaxFrequencies];
  for (int j = 0; j < 2 * kMaxFrequencies; ++j)
    scales[j] = Real(1ull << j / 2), phases[j] = Real(j % 2 + (args.dy ? 1 : 0)) / 2;
  const Patches patches{args.groups, args.coordinates, columns.end,
                        CeilDiv(args.coordinates * columns.end, kItemElements), columns.end};
  patches.ForEach<Real>(threads, 30, [&](const Patch& patch) {
    for (int64_t i = patch.rows.begin; i < patch.rows.end; ++i) {
      const Real x = args.x[patch.group].as<Real>()[i];
      const auto wave = [&](int64_t j) JAXDENSE_INLINE_LAMBDA {
        return SinPi(x * Load(scales + j), Load(phases + j));
      };
      const View y = args.y[patch.group] + i * columns.end,
                 dy = args.dy[patch.group] + i * columns.end;
      if (y) {
        ForVectors<Real>(columns, [&](int64_t j, auto count)
                                      JAXDENSE_INLINE_LAMBDA { Store(y, j, wave(j), count); });
        continue;
      }
      args.dx[patch.group].as<Real>()[i] =
          Real(3.141592653589793) *
          SumOver<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
            return wave(j) * Load(scales + j) * Load<Real>(dy, j, count);
          });
    }
  });
}

}  // namespace

void Run(const FrequenciesArgs& args, const Threads& threads) {
  WithReal(args.x.dtype, [&](auto zero) { Encode<decltype(zero)>(args, threads); });
}

}  // namespace jaxdense::JAXDENSE_TARGET
