// The tiled matrix product, with its sources and its epilogue as parameters.
//
// A block owns a 64 x 64 tile of C. Asynchronous copies fill two stages of shared memory while it
// multiplies a third. The finished tile passes through shared memory, so that the epilogue sees
// whole quads of a row whatever the layout of the sums was.
//
// A problem is a class with these members:
//   template <class T> Source A(group) const, and B;
//   template <class Real> Epilogue Finish(group) const, as in epilogues.h.
#pragma once

#include "cuda/accumulators.h"
#include "cuda/epilogues.h"
#include "cuda/reduce.h"

namespace jaxdense::cuda {

inline constexpr int kStages = 3;
inline constexpr int kProductSharedBytes = kStages * 2 * kStageBytes;

struct ProductShape {
  int64_t groups, m, n, k;
  int64_t splits = 1;
  Buffer scratch = {};  // [splits, m, n]
};

// A tile's whole depth of B, which stays in shared memory from one product to the next.
template <class T, bool kInner>
struct Resident {
  static constexpr bool kDepthInner = kInner;
  char* memory;

  static JAXDENSE_INLINE int64_t Bytes(int64_t depth) {
    return CeilDiv(depth, Stage<T, kInner>::kDepth) * kStageBytes;
  }

  JAXDENSE_FORMULA Stage<T, kInner> At(int64_t k) const {
    return {reinterpret_cast<T*>(memory + Bytes(k))};
  }

  template <class Source>
  JAXDENSE_FORMULA void Fill(const Source& source, int64_t depth) const {
    for (int64_t k = 0; k < depth; k += Stage<T, kInner>::kDepth) At(k).Fill(source, 0, k, depth);
  }
};

inline constexpr int kSumsPitch = kTile + 8;
// A's stages, and the finished tile that takes their place.
template <class Sums>
inline constexpr int kBytesBeforeResident =
    Max<int>(kStages * kStageBytes, kTile * kSumsPitch * sizeof(typename Sums::Real));

// Sums `depth` for one tile, and returns it in shared memory, with rows kSumsPitch apart.
template <class Sums, class SourceA, class SourceB>
JAXDENSE_FORMULA const typename Sums::Real* SumTile(const SourceA& a, const SourceB& b, int64_t row,
                                                    int64_t column, Range depth) {
  using T = typename Sums::Element;
  using Real = typename Sums::Real;
  using A = Stage<T, SourceA::kDepthInner>;
  using B = Stage<T, SourceB::kDepthInner>;
  constexpr bool kResident = std::is_same_v<SourceB, Resident<T, SourceB::kDepthInner>>;
  constexpr int kLead = (kStages - 1) * A::kDepth;
  const auto stage = [](int index) {
    return reinterpret_cast<T*>(SharedMemory() + index * kStageBytes);
  };

  Sums sums;
  Feeder<T, SourceA> feed_a(a, row, depth);
  [[maybe_unused]] Feeder<T, SourceB> feed_b(b, column, depth);
  int filled = 0;  // the stage that the next copy goes to; the one after it is complete
#pragma unroll 1
  for (int64_t k = depth.begin; k < depth.end + kLead; k += A::kDepth) {
    WaitForCopies<kStages - 2>();
    __syncthreads();  // one stage has landed whole, and nobody still reads the one to refill
    if (k < depth.end) {
      feed_a.Fill(A{stage(filled)}, k);
      if constexpr (!kResident) feed_b.Fill(B{stage(kStages + filled)}, k);
    }
    CommitCopies();
    filled = filled + 1 == kStages ? 0 : filled + 1;
    if (k < depth.begin + kLead) continue;
    if constexpr (kResident) {
      sums.Add(A{stage(filled)}, b.At(k - kLead));
    } else {
      sums.Add(A{stage(filled)}, B{stage(kStages + filled)});
    }
  }

  Real* const tile = reinterpret_cast<Real*>(SharedMemory());
  __syncthreads();
  sums.template Visit<A, B>([&](int i, int j, Real sum) { tile[i * kSumsPitch + j] = sum; });
  __syncthreads();
  return tile;
}

template <class Sums, class Problem>
JAXDENSE_KERNEL(kTileThreads) MultiplyTiles(const __grid_constant__ ProductShape shape,
                                            const __grid_constant__ Problem problem) {
  using T = typename Sums::Element;
  using Real = typename Sums::Real;
  BlockNumber block;
  const Range columns = Slice(shape.n, kTile, block.Take(CeilDiv(shape.n, kTile)));
  const Range rows = Slice(shape.m, kTile, block.Take(CeilDiv(shape.m, kTile)));
  const int64_t split = block.Take(shape.splits), group = block.rest();
  // Splits begin at whole stages, which keeps their copies aligned.
  const Range depth = Part(shape.k, shape.splits, split, Stage<T, true>::kDepth);
  const int column = threadIdx.x % (kTile / 4) * 4;
  const Place place(columns.begin + column, columns.end);
  // Two threads for each row ask for what the epilogue will read, so that it arrives meanwhile.
  if (const int row = threadIdx.x / 2; shape.splits == 1 && row < rows.size()) {
    problem.template Finish<Real>(group).Prefetch(
        rows.begin + row, Min(columns.end - 1, columns.begin + threadIdx.x % 2 * kTile / 2));
  }
  const Real* tile = SumTile<Sums>(problem.template A<T>(group), problem.template B<T>(group),
                                   rows.begin, columns.begin, depth);

  if (place.count == 0) return;
  constexpr int kRowsApart = kTileThreads / (kTile / 4);
  const int first = threadIdx.x / (kTile / 4);
  const SpacedRows<kTile / kRowsApart, kRowsApart> mine{
      rows.begin + first, (int(rows.size()) - first + kRowsApart - 1) / kRowsApart};
  const auto quad_of = [&](int i) {
    return LoadWhole<Real>(ViewOf(tile + (first + i * kRowsApart) * kSumsPitch + column));
  };
  if (shape.splits > 1) {
    const View partial = ViewOf(shape.scratch[group].as<Real>() + split * shape.m * shape.n);
    ActivationEpilogue<Real>{partial, {}, {}, shape.n}.ApplyToRows(mine, place, quad_of);
  } else {
    problem.template Finish<Real>(group).ApplyToRows(mine, place, quad_of);
  }
}

// Adds the splits' partial products in a fixed order, and finishes the sums. A column here is a
// quad.
template <class Real, class Problem>
JAXDENSE_KERNEL(kThreads) SumSplits(const __grid_constant__ ProductShape shape,
                                    const __grid_constant__ Problem problem, ColumnStrips strips) {
  BlockNumber block;
  const int64_t strip = block.Take(strips.count), group = block.rest();
  const uint32_t quads = CeilDiv(shape.n, 4);
  const Real* partials = shape.scratch[group].as<Real>();
  const auto place_of = [&](int64_t quad) { return Place(quad % quads * 4, shape.n); };
  strips.Reduce<Quad<Real>>(
      strip, {0, shape.splits}, shape.m * quads,
      [&](int64_t split, int64_t quad) {
        return Load<Real>(ViewOf(partials + (split * shape.m + quad / quads) * shape.n),
                          place_of(quad));
      },
      [&](int64_t quad, const Quad<Real>& sums) {
        problem.template Finish<Real>(group).Apply(quad / quads, place_of(quad), sums);
      });
}

template <class Problem>
void Multiply(const ProductShape& shape, DType type, bool exact, const Problem& problem,
              cudaStream_t stream) {
  const int64_t tiles = CeilDiv(shape.m, kTile) * CeilDiv(shape.n, kTile);
  WithSums(type, exact, [&](auto sums) {
    using Sums = decltype(sums);
    Launch<MultiplyTiles<Sums, Problem>>(
        {shape.groups * shape.splits * tiles, kTileThreads, kProductSharedBytes}, stream, shape,
        problem);
    if (shape.splits == 1) return;
    using Real = typename Sums::Real;
    const ColumnStrips strips(shape.splits, shape.m * CeilDiv(shape.n, 4));
    Launch<SumSplits<Real, Problem>>(strips.GridFor<Quad<Real>>(shape.groups), stream, shape,
                                     problem, strips);
  });
}

}  // namespace jaxdense::cuda
