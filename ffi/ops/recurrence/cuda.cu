// A block multiplies 64 rows by a tile of the weights, and runs the cell on the finished sums.
// `standard` launches that for each step. `persistent` launches once: a block keeps all weights in
// shared memory and takes its rows through the whole sequence.
#include "cuda/product.h"
#include "ops/recurrence/cells.h"

namespace jaxdense::cuda {
namespace {

// What every supported GPU lets a block have.
constexpr int kMaxSharedBytes = 99 << 10;

// In the forward pass a tile's columns are 16 units of each gate, so that it holds whole cells.
template <class Step>
JAXDENSE_INLINE int UnitsPerTile(const Recurrence& r) {
  return Step::kBackward || r.gates() == 1 ? kTile : kTile / kMaxGates;
}

template <class Step>
JAXDENSE_INLINE int64_t DepthOf(const Recurrence& r) {
  return (Step::kBackward ? r.gates() : 1) * r.hidden;
}

template <class T>
struct GateSource : MatrixSource<T, false> {
  int64_t hidden;
  int units;

  JAXDENSE_FORMULA const T* At(int64_t k, int64_t column) const {
    const int within = column % kTile;
    const int64_t unit = column / kTile * units + (within & (units - 1));
    return unit < hidden ? MatrixSource<T, false>::At(
                               k, within / (kTile / kMaxGates) * (units < kTile) * hidden + unit)
                         : nullptr;
  }
};

template <class T, class Step>
JAXDENSE_FORMULA auto WeightsOf(const Recurrence& r, int64_t group) {
  const int64_t width = r.gates() * r.hidden;
  if constexpr (Step::kBackward) {
    return MatrixSource<T, true>(r.w[group], r.hidden, width, width);
  } else {
    GateSource<T> source{{r.w[group], r.hidden, width, width}, r.hidden, UnitsPerTile<Step>(r)};
    source.vectorized &= r.hidden * sizeof(T) % 16 == 0;
    return source;
  }
}

template <class Sums, class Step, class Weights>
JAXDENSE_FORMULA void Advance(const typename Step::Args& args, int64_t group, int64_t index,
                              Range rows, int64_t tile, const Weights& weights) {
  const Step step(args, group, index);
  const MatrixSource<typename Sums::Element, true> left(step.left, args.r.rows, step.depth,
                                                        step.left_stride);
  const auto* sums = SumTile<Sums>(left, weights, rows.begin, tile * kTile, {0, step.depth});
  const int units = UnitsPerTile<Step>(args.r);
  const int64_t first = tile * units, unit = first + threadIdx.x % units;
#pragma unroll 1
  for (int row = threadIdx.x / units; row < rows.size() && unit < args.r.hidden;
       row += kTileThreads / units) {
    step.Finish(rows.begin + row, {unit}, ViewOf(sums) + (row * kSumsPitch - first), units);
  }
}

template <class Sums, class Step>
JAXDENSE_KERNEL(kTileThreads) OneStep(const __grid_constant__ typename Step::Args args,
                                      int64_t index) {
  const Recurrence& r = args.r;
  BlockNumber block;
  const int64_t tile = block.Take(CeilDiv(r.hidden, UnitsPerTile<Step>(r)));
  const Range rows = Slice(r.rows, kTile, block.Take(CeilDiv(r.rows, kTile)));
  Advance<Sums, Step>(args, block.rest(), index, rows, tile,
                      WeightsOf<typename Sums::Element, Step>(r, block.rest()));
}

template <class Sums, class Step>
JAXDENSE_KERNEL(kTileThreads) AllSteps(const __grid_constant__ typename Step::Args args) {
  using T = typename Sums::Element;
  using Weights = Resident<T, Step::kBackward>;
  const Recurrence& r = args.r;
  BlockNumber block;
  const Range rows = Slice(r.rows, kTile, block.Take(CeilDiv(r.rows, kTile)));
  const int64_t tiles = CeilDiv(r.hidden, UnitsPerTile<Step>(r)), depth = DepthOf<Step>(r);
  const auto weights_of = [&](int64_t tile) {
    return Weights{SharedMemory() + kBytesBeforeResident<Sums> + tile * Weights::Bytes(depth)};
  };
#pragma unroll 1
  for (int64_t tile = 0; tile < tiles; ++tile)
    weights_of(tile).Fill(WeightsOf<T, Step>(r, block.rest()), tile * kTile, depth);
  CommitCopies();
  WaitForCopies<0>();
#pragma unroll 1
  for (int64_t item = 0; item < Step::Count(r) * tiles; ++item) {
    Advance<Sums, Step>(args, block.rest(), item / tiles, rows, item % tiles,
                        weights_of(item % tiles));
  }
}

template <template <class> class StepOf, class Args>
void RunSequence(const Args& args, cudaStream_t stream) {
  const Recurrence& r = args.r;
  WithSums(r.w.dtype, r.exact, [&](auto sums) {
    using Sums = decltype(sums);
    using Step = StepOf<typename Sums::Real>;
    const int64_t blocks = r.groups * CeilDiv(r.rows, kTile),
                  tiles = CeilDiv(r.hidden, UnitsPerTile<Step>(r));
    if (!r.persistent) {
      for (int64_t index = 0; index < Step::Count(r); ++index) {
        Launch(OneStep<Sums, Step>, {blocks * tiles, kTileThreads, kProductSharedBytes}, stream,
               args, index);
      }
      return;
    }
    const int64_t bytes = kBytesBeforeResident<Sums> +
                          tiles * Resident<typename Sums::Element, true>::Bytes(DepthOf<Step>(r));
    if (bytes > kMaxSharedBytes) Refuse("the recurrent weights do not fit shared memory");
    Launch(AllSteps<Sums, Step>, {blocks, kTileThreads, static_cast<int>(bytes)}, stream, args);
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
