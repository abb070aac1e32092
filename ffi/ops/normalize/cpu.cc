// A row is read from memory once. The further passes over it, for its mean and then its variance,
// find it in the first-level cache; so the backward pass recomputes them and nothing is kept.
#include "ops/normalize/cpu.h"

#include "cpu/activate.h"
#include "cpu/shuffle.h"
#include "math/dropout.h"
#include "math/norm.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// Normalises one row after another.
template <class Real, class Typed>
class RowNorm {
 public:
  using V = Vec<Real>;

  // `spare` has room for the patch's columns, rounded up to whole vectors.
  RowNorm(const NormalizeOptions& options, const Patch& patch, Real* spare)
      : norm_(options.norm),
        eps_(options.eps),
        columns_(patch.columns),
        bias_(options.bias[patch.group].as<Real>()),
        norm_w_(options.norm_w[patch.group].as<Real>()),
        norm_b_(options.norm_b[patch.group].as<Real>()),
        column_mean_(options.mean[patch.group].as<Real>()),
        column_inverse_(spare) {
    if (norm_ != Norm::kColumns) return;
    const Real* var = options.var[patch.group].as<Real>();
    ForVectors<Real>(columns_, [&](int64_t j, auto count) {
      Store(spare + (j - columns_.begin), InverseDeviation(Load(var + j, count), eps_));
    });
  }

  JAXDENSE_INLINE void Start(View x) {
    x_ = x;
    if (!IsRowNorm(norm_)) return;
    if (norm_ == Norm::kLayer) {
      mean_ = Mean([&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA { return Input(j, count); });
    }
    error_ = 0;
    Real variance = Variance();
    // The norm would magnify the mean's rounding error where a row is almost constant.
    if (mean_ * mean_ > 16 * variance) {
      error_ =
          Mean([&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA { return Centred(j, count); });
      variance = Variance();
    }
    inverse_ = InverseDeviation(variance, eps_);
  }

  template <class Count>
  JAXDENSE_INLINE V Normalized(int64_t j, Count count) const {
    if (column_mean_) return (Input(j, count) - Load(column_mean_ + j, count)) * Inverse(j);
    return Centred(j, count) * inverse_;
  }

  template <class Count>
  JAXDENSE_INLINE V Scaled(V value, int64_t j, Count count) const {
    return norm_w_ ? value * Load(norm_w_ + j, count) : value;
  }

  template <class Count>
  JAXDENSE_INLINE V Affine(V normalized, int64_t j, Count count) const {
    const V scaled = Scaled(normalized, j, count);
    return norm_b_ ? scaled + Load(norm_b_ + j, count) : scaled;
  }

  JAXDENSE_INLINE V Inverse(int64_t j) const {
    return column_mean_ ? Load(column_inverse_ + (j - columns_.begin)) : Splat<V>(inverse_);
  }
  JAXDENSE_INLINE Real inverse() const { return inverse_; }

 private:
  template <class Count>
  JAXDENSE_INLINE V Input(int64_t j, Count count) const {
    const V x = Load<Real>(Typed{}(x_), j, count);
    return bias_ ? x + Load(bias_ + j, count) : x;
  }

  template <class Term>
  JAXDENSE_INLINE Real Mean(const Term& term) const {
    return SumOver<Real>(columns_, term) / columns_.size();
  }

  template <class Count>
  JAXDENSE_INLINE V Centred(int64_t j, Count count) const {
    return Input(j, count) - mean_ - error_;
  }

  JAXDENSE_INLINE Real Variance() const {
    return Mean([&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
      const V deviation = Centred(j, count);
      return deviation * deviation;
    });
  }

  Norm norm_;
  double eps_;
  Range columns_;
  const Real *bias_, *norm_w_, *norm_b_, *column_mean_, *column_inverse_;
  View x_{};
  Real mean_ = 0, error_ = 0, inverse_ = 1;
};

template <class Real>
JAXDENSE_INLINE LanesOf<uint32_t, Real> ColumnNumbers(int64_t first) {
  return Iota<LanesOf<uint32_t, Real>>() + static_cast<uint32_t>(first);
}

// The hardware's own prefetch stalls while the cached passes run, so each pass asks for what a
// later one needs, in this row or the next.
JAXDENSE_INLINE void Prefetch(View row, int64_t index) { __builtin_prefetch((row + index).data); }

bool OnlyActivates(const NormalizeOptions& options) {
  return options.norm == Norm::kNone && !options.bias && !options.norm_w && !options.norm_b;
}

// The same for values and for their gradients.
template <class Real>
JAXDENSE_INLINE void Drop(const Dropout<Real> dropout, int64_t row, Range columns, View from,
                          View to) {
  const auto key = dropout.Row(row);
  ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
    Store(to, j, dropout.Apply(Load<Real>(from, j, count), key, ColumnNumbers<Real>(j)), count);
  });
}

// Buffers for the patch's columns, each indexed by column like a row.
template <class Real>
class RowBuffers {
 public:
  RowBuffers(Range columns, int count)
      : first_(columns.begin),
        size_(RoundUp(columns.size(), kLanes<Real>)),
        memory_(Workspace<Real>(WorkspaceUse::kRow, count * size_)) {}

  JAXDENSE_INLINE Real* start(int index) const { return memory_ + index * size_; }
  JAXDENSE_INLINE View operator[](int index) const { return ViewOf(start(index)) + -first_; }

 private:
  int64_t first_, size_;
  Real* memory_;
};

// Each stage that is present reads the one before it from the cache, and the last writes y.
template <class Real, class Typed>
JAXDENSE_OUTLINED void Forward(const NormalizeOptions& options, const Patch& patch,
                               const ForwardRows at, Typed typed) {
  const Range columns = patch.columns;
  const RowBuffers<Real> buffers(columns, 2);
  RowNorm<Real, Typed> norm(options, patch, buffers.start(1));
  const Dropout<Real> dropout(options.dropout, patch.group);
  const bool activates = options.activation.kind != Activation::kIdentity;
  const bool normalizes = !OnlyActivates(options) || !(activates || dropout.active());
  for (int64_t row = 0; row < patch.rows.size(); ++row) {
    const int64_t offset = row * at.stride;
    const View x = typed(at.x) + offset, y = typed(at.y) + offset;
    const View residual = at.residual + offset, pre_norm = at.pre_norm + offset;
    if (residual) {
      ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        Prefetch(typed(pre_norm), at.stride + j);
        Prefetch(y, j);
        Store(typed(pre_norm), j, Load<Real>(x, j, count) + Load<Real>(typed(residual), j, count),
              count);
      });
    }
    View from = residual ? pre_norm : x;
    if (normalizes) {
      norm.Start(from);
      const View to = from = activates || dropout.active() ? buffers[0] : y;
      ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        Prefetch(x, at.stride + j);
        if (residual) Prefetch(typed(residual), at.stride + j);
        Store(typed(to), j, norm.Affine(norm.Normalized(j, count), j, count), count);
      });
    }
    if (activates) {
      const View to = dropout.active() ? buffers[0] : y;
      ActivateRun<Real>(options.activation, columns.size(), from + columns.begin,
                        to + columns.begin);
      from = to;
    }
    if (dropout.active()) Drop(dropout, patch.rows.begin + row, columns, typed(from), y);
  }
}

template <class Real, class Typed>
JAXDENSE_OUTLINED void Backward(const NormalizeOptions& options, const Patch& patch,
                                const BackwardRows at, Typed typed) {
  using V = Vec<Real>;
  const Range columns = patch.columns;
  const RowBuffers<Real> buffers(columns, 4);
  Real* const normalized = buffers[0].template as<Real>();
  Real* const kept = buffers[1].template as<Real>();
  RowNorm<Real, Typed> norm(options, patch, buffers.start(3));
  const Dropout<Real> dropout(options.dropout, patch.group);
  const bool activates = options.activation.kind != Activation::kIdentity;
  const bool normalizes = !OnlyActivates(options);
  // Without a norm, the stages below leave only norm_b's gradient to do.
  const bool ends_early =
      !normalizes && !at.dpre_norm && !at.dresidual &&
      (!at.dx || ((activates || dropout.active()) && (!at.sums || at.dx.dtype == kTypeOf<Real>)));
  const bool couples_columns = IsRowNorm(options.norm), centred = options.norm == Norm::kLayer;
  const bool has_scale = options.norm_w || options.var, has_shift = options.bias || options.mean;
  Real* const sums = static_cast<Real*>(at.sums);
  const auto add_to = [&](ColumnSum which, int64_t j, V term, auto count) JAXDENSE_INLINE_LAMBDA {
    Real* const sum = sums + which * at.sums_stride + j;
    Store(sum, Load(sum, count) + term, count);
  };

  for (int64_t row = 0; row < patch.rows.size(); ++row) {
    const int64_t offset = row * at.stride;
    const View x = typed(at.x) + offset, dy = typed(at.dy) + offset,
               dpre_norm = at.dpre_norm + offset;
    const View dx = at.dx + offset, dresidual = at.dresidual + offset;
    const auto emit = [&](int64_t j, V gradient, auto count) JAXDENSE_INLINE_LAMBDA {
      if (sums && has_shift) add_to(kBiasSum, j, gradient, count);
      if (dpre_norm) gradient += Load<Real>(typed(dpre_norm), j, count);
      if (dx) Store(typed(dx), j, gradient, count);
      if (dresidual) Store(typed(dresidual), j, gradient, count);
    };

    if (normalizes) {
      norm.Start(x);
      Real* const affine = buffers[2].template as<Real>();
      ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        Prefetch(x, at.stride + j);
        if (dpre_norm) Prefetch(typed(dpre_norm), j);
        const V value = Masked(norm.Normalized(j, count), count);
        Store(normalized + j, value);
        if (activates) Store(affine + j, norm.Affine(value, j, count));
      });
    }
    View from = dy;
    const View to = typed(ends_early && dx ? dx : buffers[1]);
    if (dropout.active())
      Drop(dropout, patch.rows.begin + row, columns, dy, from = activates ? buffers[1] : to);
    if (activates) {
      const View input = normalizes ? buffers[2] : x;
      ActivateRunBackward<Real>(options.activation, columns.size(), input + columns.begin,
                                from + columns.begin, to + columns.begin);
      from = to;
    }
    if (ends_early) {
      if (!sums) continue;
      ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
        add_to(kNormBSum, j, Load<Real>(typed(from), j, count), count);
      });
      continue;
    }

    V sum_g{}, sum_g_normalized{};
    ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
      Prefetch(dy, at.stride + j);
      if (dx) Prefetch(typed(dx), j);
      V g = Load<Real>(typed(from), j, count);
      if (sums) add_to(kNormBSum, j, g, count);
      if (sums && has_scale) add_to(kNormWSum, j, g * Load(normalized + j), count);
      g = norm.Scaled(g, j, count);
      if (!couples_columns) return emit(j, g * norm.Inverse(j), count);
      Store(kept + j, g);
      sum_g += g;
      sum_g_normalized += g * Load(normalized + j);
    });
    if (!couples_columns) continue;

    const RowCorrection<Real> correction{centred ? SumLanes(sum_g) / columns.size() : 0,
                                         SumLanes(sum_g_normalized) / columns.size()};
    ForVectors<Real>(columns, [&](int64_t j, auto count) JAXDENSE_INLINE_LAMBDA {
      emit(j, correction.Apply(Load(kept + j), Load(normalized + j), norm.inverse()), count);
    });
  }
}

template <class Args>
int64_t SegmentOf(const Args& args) {
  if (IsRowNorm(args.options.norm)) return args.columns;
  return Max(kSegmentColumns, RoundUp(kItemElements / args.rows, kSegmentColumns));
}

// Instructions for one vector: the smooth activations take an exponential and a division.
double CostOf(const NormalizeOptions& options) {
  return 12 + (options.activation.kind > Activation::kLeakyRelu ? 25 : 0) +
         (options.dropout.seed ? 12 : 0);
}

template <class Real>
void SumParts(const NormalizeBackwardArgs& args, const Threads& threads) {
  const Patches patches{args.groups, 1, args.columns, 1, kSegmentColumns};
  patches.ForEach<Real>(threads, 6 * args.parts + 100, [&](const Patch& patch) {
    const Real* partials = args.scratch[patch.group].as<Real>();
    ForVectors<Real>(patch.columns, [&](int64_t j, auto count) {
      Vec<Real> sums[kColumnSums];
      for (int i = 0; i < kColumnSums; ++i) {
        sums[i] = SumOfParts(partials + i * args.columns + j, args.parts,
                             kColumnSums * args.columns, count);
      }
      StoreColumnGradients(
          args, patch.group, sums, [&](View from) { return Load<Real>(from, j, count); },
          [&](View to, Vec<Real> value) { Store(to, j, value, count); });
    });
  });
}

}  // namespace

template <class Real>
void NormalizeRows(const NormalizeOptions& options, const Patch& patch, const ForwardRows& rows) {
  WithTypesOf<Real>({rows.x, rows.residual, rows.pre_norm, rows.y},
                    [&](auto typed) { Forward<Real>(options, patch, rows, typed); });
}

template <class Real>
void NormalizeRowsBackward(const NormalizeOptions& options, const Patch& patch,
                           const BackwardRows& rows) {
  WithTypesOf<Real>({rows.x, rows.dy, rows.dpre_norm, rows.dx, rows.dresidual},
                    [&](auto typed) { Backward<Real>(options, patch, rows, typed); });
}

template void NormalizeRows<float>(const NormalizeOptions&, const Patch&, const ForwardRows&);
template void NormalizeRows<double>(const NormalizeOptions&, const Patch&, const ForwardRows&);
template void NormalizeRowsBackward<float>(const NormalizeOptions&, const Patch&,
                                           const BackwardRows&);
template void NormalizeRowsBackward<double>(const NormalizeOptions&, const Patch&,
                                            const BackwardRows&);

void Run(const NormalizeArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    const Patches patches = Patches::OfRows(args, SegmentOf(args));
    patches.ForEach<Real>(threads, CostOf(args.options), [&](const Patch& patch) {
      const auto at = [&](const Buffer& b) {
        return b[patch.group] + patch.rows.begin * args.columns;
      };
      NormalizeRows<Real>(
          args.options, patch,
          {at(args.x), at(args.residual), at(args.pre_norm), at(args.y), args.columns});
    });
  });
}

void Run(const NormalizeBackwardArgs& args, const Threads& threads) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    Patches patches = Patches::OfRows(args, SegmentOf(args));
    if (args.scratch) patches.parts = args.parts;
    patches.ForEach<Real>(threads, 2 * CostOf(args.options), [&](const Patch& patch) {
      const auto at = [&](const Buffer& b) {
        return b[patch.group] + patch.rows.begin * args.columns;
      };
      const View sums = args.scratch[patch.group] + patch.part * kColumnSums * args.columns;
      for (int i = 0; sums && i < kColumnSums; ++i) {
        __builtin_memset((sums + (i * args.columns + patch.columns.begin)).data, 0,
                         patch.columns.size() * sizeof(Real));
      }
      NormalizeRowsBackward<Real>(args.options, patch,
                                  {at(args.x), at(args.dy), at(args.dpre_norm), at(args.dx),
                                   at(args.dresidual), args.columns, sums.data, args.columns});
    });
    if (args.scratch) SumParts<Real>(args, threads);
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
