// A team takes a row; see cuda/rows.h. Where columns are independent, a block takes only as many as
// its teams can hold.
#include "cuda/access.h"
#include "cuda/rows.h"
#include "math/dropout.h"
#include "math/norm.h"

namespace jaxdense::cuda {
namespace {

template <class Args>
JAXDENSE_INLINE int64_t SegmentOf(const Args& args, const Teams& teams) {
  return IsRowNorm(args.options.norm) ? args.columns : teams.held_columns();
}

template <class Access>
class RowNorm {
 public:
  using Real = typename Access::Real;

  JAXDENSE_FORMULA RowNorm(const NormalizeOptions& options, int64_t group)
      : options_(options), group_(group), dropout_(options.dropout, group) {}

  JAXDENSE_FORMULA Quad<Real> Shifted(Quad<Real> x, Place place) const {
    return Plus(x, options_.bias, place);
  }

  template <class Row>
  JAXDENSE_FORMULA void Measure(const Teams& teams, Range columns, int64_t width, const Row& row) {
    if (!IsRowNorm(options_.norm)) return;
    if (options_.norm == Norm::kLayer)
      mean_ = SumOver<Real, Access::kStreams>(teams, columns, row, [](Real x) { return x; }) /
              Real(width);
    // The norm would magnify the mean's rounding error where a row is almost constant.
    const auto [gaps, squares] = SumOver<Real, Access::kStreams>(teams, columns, row, [&](Real x) {
      return Pair<Real>{x - mean_, (x - mean_) * (x - mean_)};
    });
    if (options_.norm == Norm::kLayer) error_ = gaps / Real(width);
    inverse_ = InverseDeviation(Abs(squares - gaps * error_) / Real(width), options_.eps);
  }

  JAXDENSE_FORMULA Quad<Real> Inverse(Place place) const {
    Quad<Real> inverse{inverse_, inverse_, inverse_, inverse_};
    if (!options_.var) return inverse;
    const Quad<Real> var = Column(options_.var, place);
    JAXDENSE_FOR_QUAD(i) inverse[i] = InverseDeviation(var[i], options_.eps);
    return inverse;
  }

  JAXDENSE_FORMULA Quad<Real> Normalized(Quad<Real> x, Place place) const {
    const Quad<Real> mean =
        options_.mean ? Column(options_.mean, place) : Quad<Real>{mean_, mean_, mean_, mean_};
    const Quad<Real> inverse = Inverse(place);
    JAXDENSE_FOR_QUAD(i) x[i] = i < place.count ? (x[i] - mean[i] - error_) * inverse[i] : 0;
    return x;
  }

  JAXDENSE_FORMULA Quad<Real> Scaled(Quad<Real> x, Place place) const {
    if (!options_.norm_w) return x;
    const Quad<Real> norm_w = Column(options_.norm_w, place);
    JAXDENSE_FOR_QUAD(i) x[i] *= norm_w[i];
    return x;
  }

  JAXDENSE_FORMULA Quad<Real> Affine(const Quad<Real>& normalized, Place place) const {
    return Plus(Scaled(normalized, place), options_.norm_b, place);
  }

  JAXDENSE_FORMULA Quad<Real> Dropped(Quad<Real> x, int64_t row, Place place) const {
    if (!dropout_.active()) return x;
    const auto key = dropout_.Row(row);
    JAXDENSE_FOR_QUAD(i) x[i] = dropout_.Apply(x[i], key, static_cast<uint32_t>(place.first + i));
    return x;
  }

 private:
  JAXDENSE_FORMULA Quad<Real> Column(const Buffer& vector, Place place) const {
    return Access::Columns::Get(vector, group_, 0, place);
  }

  JAXDENSE_FORMULA Quad<Real> Plus(Quad<Real> x, const Buffer& vector, Place place) const {
    if (!vector) return x;
    const Quad<Real> terms = Column(vector, place);
    JAXDENSE_FOR_QUAD(i) x[i] += terms[i];
    return x;
  }

  const NormalizeOptions& options_;
  int64_t group_;
  Dropout<Real> dropout_;
  Real mean_ = 0, error_ = 0, inverse_ = 1;
};

template <class Access, class Real = typename Access::Real>
JAXDENSE_KERNEL(kMaxTeam) Normalize(const __grid_constant__ NormalizeArgs args, Teams teams,
                                    int64_t segments) {
  BlockNumber block;
  const Range segment = Slice(args.columns, SegmentOf(args, teams), block.Take(segments));
  const TeamRow at(args, teams, block);
  const Range columns{segment.begin, Min(segment.end, at.columns.end)};
  RowNorm<Access> norm(args.options, at.group);
  const auto row = Hold<Real>(teams, columns, [&](Place place) {
    Quad<Real> sum = Access::Get(args.x, at.group, at.offset, place);
    if (args.residual) {
      const Quad<Real> other = Access::Get(args.residual, at.group, at.offset, place);
      JAXDENSE_FOR_QUAD(i) sum[i] = RoundedTo(args.residual.dtype, sum[i] + other[i]);
      Access::Set(args.pre_norm, at.group, at.offset, place, sum);
    }
    return norm.Shifted(sum, place);
  });
  norm.Measure(teams, columns, args.columns, row);
  teams.ForAll<Access::kStreams>(columns, [&](int slot, Place place) {
    const Quad<Real> affine = norm.Affine(norm.Normalized(row.At(slot, place), place), place);
    Access::Set(args.y, at.group, at.offset, place,
                norm.Dropped(Activated(args.options.activation, affine), at.index, place));
  });
}

// One block's sums over its rows. Those of held columns stay in registers. The others go straight
// to the scratch buffer: they exist only where the block is one team, so each has one owner.
template <class Real>
class BlockSums {
 public:
  JAXDENSE_FORMULA BlockSums(View partials, int64_t width) : partials_(partials), width_(width) {}

  JAXDENSE_FORMULA void Add(ColumnSum which, int slot, Place place, Quad<Real> terms,
                            bool is_first_row) {
    if (slot != kStreamed) {
      held_.quads[slot][which].Merge(terms);
    } else if (partials_) {
      const Quad<Real> before =
          is_first_row ? Quad<Real>{} : Load<Real>(partials_ + which * width_, place);
      JAXDENSE_FOR_QUAD(i) terms[i] += before[i];
      Store(partials_ + which * width_, place, terms);
    }
  }

  // Adds the teams' held sums in a fixed order, and stores them.
  JAXDENSE_FORMULA void Finish(const Teams& teams, Range columns) {
    if (!partials_) return;
    __syncthreads();  // the last reduction's readers are done
    MergeDown(held_, teams.size);
    if (teams.index() > 0) return;
    teams.ForHeld(columns, [&](int slot, Place place) {
#pragma unroll
      for (int which = 0; which < kColumnSums; ++which)
        Store(partials_ + which * width_, place, held_.quads[slot][which]);
    });
  }

  struct Held {
    Quad<Real> quads[kHeld][kColumnSums];

    JAXDENSE_FORMULA void Merge(const Held& other) {
#pragma unroll
      for (int i = 0; i < kHeld * kColumnSums; ++i)
        quads[i % kHeld][i / kHeld].Merge(other.quads[i % kHeld][i / kHeld]);
    }
  };

 private:
  View partials_;
  int64_t width_;
  Held held_ = {};
};

// A block takes one of `parts` runs of rows. In the usual case two blocks share a multiprocessor.
template <class Access, class Real = typename Access::Real>
__global__ void __launch_bounds__(kThreads, Access::kStreams ? 1 : 2)
    NormalizeBackward(const __grid_constant__ NormalizeBackwardArgs args, Teams teams,
                      int64_t segments, int64_t parts) {
  BlockNumber block;
  const Range segment = Slice(args.columns, SegmentOf(args, teams), block.Take(segments));
  const int64_t part = block.Take(parts), group = block.rest();
  const Range rows = Part(args.rows, parts, part);
  const NormalizeOptions& options = args.options;
  RowNorm<Access> norm(options, group);
  BlockSums<Real> sums(args.scratch[group] + part * kColumnSums * args.columns, args.columns);

  for (int64_t first = rows.begin; first < rows.end; first += teams.per_block) {
    const int64_t index = first + teams.index();
    const Range columns{segment.begin, index < rows.end ? segment.end : 0};
    const int64_t offset = index * args.columns;
    const auto row = Hold<Real>(teams, columns, [&](Place place) {
      return norm.Shifted(Access::Get(args.x, group, offset, place), place);
    });
    const auto dy = Hold<Real>(
        teams, columns, [&](Place place) { return Access::Get(args.dy, group, offset, place); });
    norm.Measure(teams, columns, args.columns, row);
    // The gradient before the activation.
    const auto gradient_at = [&](int slot, Place place, const Quad<Real>& normalized) {
      const Quad<Real> g = norm.Dropped(dy.At(slot, place), index, place);
      if (options.activation.kind == Activation::kIdentity) return g;
      return ActivateQuadBackward(options.activation.kind, Real(options.activation.coefficient),
                                  norm.Affine(normalized, place), g);
    };

    Quad<Real> held[kHeld];
    RowCorrection<Real> correction{};
    teams.ForAll<Access::kStreams>(columns, [&](int slot, Place place) {
      const Quad<Real> normalized = norm.Normalized(row.At(slot, place), place);
      Quad<Real> g = gradient_at(slot, place, normalized), product;
      JAXDENSE_FOR_QUAD(i) product[i] = g[i] * normalized[i];
      sums.Add(kNormBSum, slot, place, g, first == rows.begin);
      sums.Add(kNormWSum, slot, place, product, first == rows.begin);
      g = norm.Scaled(g, place);
      if (slot != kStreamed) held[slot] = g;
      JAXDENSE_FOR_QUAD(i) {
        correction.mean_g += g[i];
        correction.mean_g_normalized += g[i] * normalized[i];
      }
    });
    // This takes the registers of dy, and arrives during the sums.
    const auto direct = Hold<Real>(teams, columns, [&](Place place) {
      return args.dpre_norm ? Access::Get(args.dpre_norm, group, offset, place) : Quad<Real>{};
    });
    const bool couples_columns = IsRowNorm(options.norm);
    correction.mean_g =
        options.norm == Norm::kLayer ? teams.Sum(correction.mean_g) / Real(args.columns) : 0;
    if (couples_columns)
      correction.mean_g_normalized = teams.Sum(correction.mean_g_normalized) / Real(args.columns);

    teams.ForAll<Access::kStreams>(columns, [&](int slot, Place place) {
      const Quad<Real> normalized = norm.Normalized(row.At(slot, place), place);
      const Quad<Real> inverse = norm.Inverse(place);
      Quad<Real> g =
          slot == kStreamed ? norm.Scaled(gradient_at(slot, place, normalized), place) : held[slot];
      JAXDENSE_FOR_QUAD(i) {
        g[i] = i >= place.count  ? 0
               : couples_columns ? correction.Apply(g[i], normalized[i], inverse[i])
                                 : g[i] * inverse[i];
      }
      sums.Add(kBiasSum, slot, place, g, first == rows.begin);
      g.Merge(direct.At(slot, place));
      if (args.dx) Access::Set(args.dx, group, offset, place, g);
      if (args.dresidual) Access::Set(args.dresidual, group, offset, place, g);
    });
  }
  sums.Finish(teams, segment);
}

template <class Real>
struct ColumnTotals {
  Real sums[kColumnSums];

  JAXDENSE_FORMULA void Merge(const ColumnTotals& other) {
#pragma unroll
    for (int i = 0; i < kColumnSums; ++i) sums[i] += other.sums[i];
  }
};

// What follows a product has only a bias and an activation. The general kernel would spend its time
// on fetching its own instructions. A column here is a quad.
template <class Access, class Real = typename Access::Real>
JAXDENSE_KERNEL(kThreads) BiasBackward(const __grid_constant__ NormalizeBackwardArgs args,
                                       ColumnStrips strips, int64_t parts) {
  BlockNumber block;
  const int64_t strip = block.Take(strips.count), part = block.Take(parts), group = block.rest();
  const ActivationOptions& activation = args.options.activation;
  strips.Reduce<Quad<Real>>(
      strip, Part(args.rows, parts, part), CeilDiv(args.columns, 4),
      [&](int64_t row, int64_t quad) {
        const Place place(4 * quad, args.columns);
        Quad<Real> g = Access::Get(args.dy, group, row * args.columns, place);
        if (activation.kind != Activation::kIdentity) {
          g = ActivateQuadBackward(activation.kind, Real(activation.coefficient),
                                   Access::Get(args.x, group, row * args.columns, place), g);
        }
        if (args.dx) Access::Set(args.dx, group, row * args.columns, place, g);
        return g;
      },
      [&](int64_t quad, const Quad<Real>& sums) {
        const View partial = args.scratch[group] + (part * kColumnSums + kNormBSum) * args.columns;
        Store(parts == 1 ? args.dnorm_b[group] : partial, Place(4 * quad, args.columns), sums);
      });
}

bool IsOnlyBiasAndActivation(const NormalizeBackwardArgs& args) {
  const NormalizeOptions& o = args.options;
  return args.dnorm_b && !args.dpre_norm && !args.dresidual && o.norm == Norm::kNone && !o.bias &&
         !o.norm_w && !o.norm_b && !o.dropout.seed;
}

template <class Real>
JAXDENSE_KERNEL(kThreads) SumParts(const __grid_constant__ NormalizeBackwardArgs args,
                                   ColumnStrips strips, int64_t parts) {
  BlockNumber block;
  const int64_t strip = block.Take(strips.count), group = block.rest();
  const Real* partials = args.scratch[group].as<Real>();
  strips.Reduce<ColumnTotals<Real>>(
      strip, {0, parts}, args.columns,
      [&](int64_t part, int64_t column) {
        const Real* first = partials + part * kColumnSums * args.columns + column;
        return ColumnTotals<Real>{{first[0], first[args.columns], first[2 * args.columns]}};
      },
      [&](int64_t column, const ColumnTotals<Real>& total) {
        StoreColumnGradients(
            args, group, total.sums, [&](View from) { return from.as<Real>()[column]; },
            [&](View to, Real value) { to.as<Real>()[column] = value; });
      });
}

template <class Real>
void LaunchSumParts(const NormalizeBackwardArgs& args, int64_t parts, cudaStream_t stream) {
  const ColumnStrips strips(parts, args.columns);
  Launch<SumParts<Real>>(strips.GridFor<ColumnTotals<Real>>(args.groups), stream, args, strips,
                         parts);
}

void RunBiasBackward(const NormalizeBackwardArgs& args, cudaStream_t stream) {
  // A second launch costs as much as about eight rows for each thread.
  const int64_t parts = args.rows <= 256 ? 1 : Min(args.parts, CeilDiv(args.rows, 64));
  const ColumnStrips strips(CeilDiv(args.rows, parts), CeilDiv(args.columns, 4));
  WithAccess(args, true, {args.x, args.dy, args.dx}, {}, [&](auto access) {
    using Real = typename decltype(access)::Real;
    Launch<BiasBackward<decltype(access)>>(strips.GridFor<Quad<Real>>(args.groups * parts), stream,
                                           args, strips, parts);
    if (parts > 1) LaunchSumParts<Real>(args, parts, stream);
  });
}

}  // namespace

void Run(const NormalizeArgs& args, cudaStream_t stream) {
  const NormalizeOptions& o = args.options;
  const Teams teams(args.columns, IsRowNorm(o.norm) ? kMaxTeam : kThreads);
  const int64_t segment = SegmentOf(args, teams), segments = CeilDiv(args.columns, segment);
  const Grid grid = teams.GridOf(args.groups * CeilDiv(args.rows, teams.per_block) * segments);
  WithAccess(args, segment <= teams.held_columns(), {args.x, args.residual, args.pre_norm, args.y},
             {o.bias, o.norm_w, o.norm_b, o.mean, o.var}, [&](auto access) {
               Launch<Normalize<decltype(access)>>(grid, stream, args, teams, segments);
             });
}

void Run(const NormalizeBackwardArgs& args, cudaStream_t stream) {
  if (IsOnlyBiasAndActivation(args)) return RunBiasBackward(args, stream);
  const NormalizeOptions& o = args.options;
  const Teams teams(args.columns, kThreads);
  const int64_t segment = SegmentOf(args, teams), segments = CeilDiv(args.columns, segment);
  WithAccess(args, segment <= teams.held_columns(),
             {args.x, args.dy, args.dpre_norm, args.dx, args.dresidual},
             {o.bias, o.norm_w, o.norm_b, o.mean, o.var}, [&](auto access) {
               using Real = typename decltype(access)::Real;
               // Leaves out the parts that would get no row.
               const int64_t rows_per_part =
                   args.scratch ? CeilDiv(args.rows, args.parts) : teams.per_block;
               const int64_t parts = CeilDiv(args.rows, rows_per_part);
               Launch<NormalizeBackward<decltype(access)>>(
                   teams.GridOf(args.groups * parts * segments,
                                kThreads * sizeof(typename BlockSums<Real>::Held)),
                   stream, args, teams, segments, parts);
               if (args.scratch) LaunchSumParts<Real>(args, parts, stream);
             });
}

}  // namespace jaxdense::cuda
