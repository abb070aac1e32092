// A block multiplies up to 64 rows by a tile of the weights, and runs the cell on the finished
// sums. `standard` launches that for each step. `persistent` launches once: a block keeps all
// weights in shared memory and takes its rows through the whole sequence.
#include "cuda/product.h"
#include "ops/recurrence/cells.h"

namespace jaxdense::cuda {
namespace {

// What every supported GPU lets a block have.
constexpr int kMaxSharedBytes = 99 << 10;

// In the forward pass a tile's columns are 16 units of each gate, so that it holds whole cells.
constexpr int kFewUnits = kTile / kMaxGates;

// The rows and the units that a block finishes at a time.
struct Tiling {
  int rows, units;

  JAXDENSE_INLINE int64_t Blocks(const Recurrence& r) const {
    return r.groups * CeilDiv(r.rows, rows) * CeilDiv(r.hidden, units);
  }
};

// A step is short, and waits for its slowest thread. So tiles are left partly empty, as long as
// that gives work to idle multiprocessors.
template <class Step>
Tiling TilingOf(const Recurrence& r) {
  constexpr int64_t kEnoughBlocks = 100;
  Tiling tiling{kTile, Step::kBackward || r.gates() == 1 ? kTile : kFewUnits};
  const auto blocks = [&] {
    return tiling.Blocks(r) / (r.persistent ? CeilDiv(r.hidden, tiling.units) : 1);
  };
  if (!r.persistent && blocks() < kEnoughBlocks) tiling.units = kFewUnits;
  while (blocks() < kEnoughBlocks && tiling.rows * tiling.units > kTileThreads) tiling.rows /= 2;
  return tiling;
}

template <class Step>
JAXDENSE_INLINE int64_t DepthOf(const Recurrence& r) {
  return (Step::kBackward ? r.gates() : 1) * r.hidden;
}

template <class T>
struct GateSource : MatrixSource<T, false> {
  int64_t hidden;
  int units, gates;

  JAXDENSE_FORMULA const T* At(int64_t k, int64_t column) const {
    const int gate = gates == 1 ? 0 : int(column) / kFewUnits;
    const int unit = int(column) - gate * kFewUnits;
    return gate < gates && unit < units ? this->data + k * this->stride + gate * hidden + unit
                                        : nullptr;
  }
};

// The weights of some units, as a tile's columns from 0 on.
template <class T, class Step>
JAXDENSE_FORMULA auto WeightsOf(const Recurrence& r, int64_t group, Range units) {
  const int64_t width = r.gates() * r.hidden;
  if constexpr (Step::kBackward) {
    return MatrixSource<T, true>(r.w[group] + units.begin * width, units.size(), width, width);
  } else {
    GateSource<T> source{
        {r.w[group] + units.begin, r.hidden, width, width}, r.hidden, int(units.size()), r.gates()};
    source.vectorized &= r.hidden * sizeof(T) % 16 == 0;
    return source;
  }
}

template <class Sums, class Step, class Weights>
JAXDENSE_FORMULA void Advance(const typename Step::Args& args, int64_t group, int64_t index,
                              Range rows, Range units, int pitch, const Weights& weights) {
  const Step step(args, group, index);
  const MatrixSource<typename Sums::Element, true> left(step.left, rows.end, step.depth,
                                                        step.left_stride);
  const auto* sums = SumTile<Sums>(left, weights, rows.begin, 0, {0, step.depth});
  const int64_t unit = units.begin + threadIdx.x % pitch;
#pragma unroll 1
  for (int row = threadIdx.x / pitch; row < rows.size() && unit < units.end;
       row += kTileThreads / pitch) {
    step.Finish(rows.begin + row, {unit}, ViewOf(sums) + (row * kSumsPitch - units.begin), pitch);
  }
}

template <class Sums, class Step>
JAXDENSE_KERNEL(kTileThreads) OneStep(const __grid_constant__ typename Step::Args args,
                                      Tiling tiling, int64_t index) {
  const Recurrence& r = args.r;
  BlockNumber block;
  const Range units = Slice(r.hidden, tiling.units, block.Take(CeilDiv(r.hidden, tiling.units)));
  const Range rows = Slice(r.rows, tiling.rows, block.Take(CeilDiv(r.rows, tiling.rows)));
  Advance<Sums, Step>(args, block.rest(), index, rows, units, tiling.units,
                      WeightsOf<typename Sums::Element, Step>(r, block.rest(), units));
}

template <class Sums, class Step>
JAXDENSE_KERNEL(kTileThreads) AllSteps(const __grid_constant__ typename Step::Args args,
                                       Tiling tiling) {
  using T = typename Sums::Element;
  using Weights = Resident<T, Step::kBackward>;
  const Recurrence& r = args.r;
  BlockNumber block;
  const Range rows = Slice(r.rows, tiling.rows, block.Take(CeilDiv(r.rows, tiling.rows)));
  const int64_t tiles = CeilDiv(r.hidden, tiling.units), depth = DepthOf<Step>(r);
  const auto units_of = [&](int64_t tile) { return Slice(r.hidden, tiling.units, tile); };
  const auto weights_of = [&](int64_t tile) {
    return Weights{SharedMemory() + kBytesBeforeResident<Sums> + tile * Weights::Bytes(depth)};
  };
#pragma unroll 1
  for (int64_t tile = 0; tile < tiles; ++tile)
    weights_of(tile).Fill(WeightsOf<T, Step>(r, block.rest(), units_of(tile)), depth);
  CommitCopies();
  WaitForCopies<0>();
#pragma unroll 1
  for (int64_t item = 0; item < Step::Count(r) * tiles; ++item) {
    Advance<Sums, Step>(args, block.rest(), item / tiles, rows, units_of(item % tiles),
                        tiling.units, weights_of(item % tiles));
  }
}

template <template <class> class StepOf, class Args>
void RunSequence(const Args& args, cudaStream_t stream) {
  const Recurrence& r = args.r;
  WithSums(r.w.dtype, r.exact, [&](auto sums) {
    using Sums = decltype(sums);
    using Step = StepOf<typename Sums::Real>;
    const Tiling tiling = TilingOf<Step>(r);
    if (!r.persistent) {
      for (int64_t index = 0; index < Step::Count(r); ++index) {
        Launch<OneStep<Sums, Step>>({tiling.Blocks(r), kTileThreads, kProductSharedBytes}, stream,
                                    args, tiling, index);
      }
      return;
    }
    const int64_t tiles = CeilDiv(r.hidden, tiling.units);
    const int64_t bytes = kBytesBeforeResident<Sums> +
                          tiles * Resident<typename Sums::Element, true>::Bytes(DepthOf<Step>(r));
    if (bytes > kMaxSharedBytes) Refuse("the recurrent weights do not fit shared memory");
    Launch<AllSteps<Sums, Step>>({tiling.Blocks(r) / tiles, kTileThreads, static_cast<int>(bytes)},
                                 stream, args, tiling);
  });
}

}  // namespace

void Run(const RecurrenceArgs& args, cudaStream_t stream) {
  RunSequence<ForwardStep>(args, stream);
}
void Run(const RecurrenceBackwardArgs& args, cudaStream_t stream) {
  RunSequence<BackwardStep>(args, stream);
}

}  // namespace jaxdense::cuda
