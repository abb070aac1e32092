// A block finds the largest magnitude in one part of one array; a second launch decides.
#include "cuda/quad.h"
#include "cuda/reduce.h"
#include "math/finite.h"

namespace jaxdense::cuda {
namespace {

template <class Real>
JAXDENSE_KERNEL(kThreads) MeasureParts(const __grid_constant__ FiniteArgs args) {
  BlockNumber block;
  const int64_t part = block.Take(args.parts);
  const int64_t member = block.Take(args.count);
  const int64_t group = block.rest();
  const View array = args.arrays[member][group];
  const Range span = Part(args.arrays[member].size, args.parts, part, 4 * kThreads);
  Real largest = 0;
  ForLoaded(
      {span.begin + 4 * threadIdx.x, span.end}, 4 * kThreads,
      [&](int64_t first) { return Load<Real>(array, Place(first, span.end)); },
      [&](const Quad<Real>& values) {
        JAXDENSE_FOR_QUAD(i) largest = Max(largest, Magnitude(values[i]));
      });
  largest = ReduceAcross(kThreads, largest, Largest{});
  if (threadIdx.x == 0) args.scratch[group].as<Real>()[member * args.parts + part] = largest;
}

// So many threads take each array's parts.
constexpr int kPerArray = 16;

template <class Real>
JAXDENSE_KERNEL(kMaxChecked* kPerArray) Decide(const __grid_constant__ FiniteArgs args) {
  const int member = threadIdx.x / kPerArray;
  const Real* partials = args.scratch[blockIdx.x].as<Real>();
  Real largest = 0;
  for (int64_t part = threadIdx.x % kPerArray; member < args.count && part < args.parts;
       part += kPerArray) {
    largest = Max(largest, partials[member * args.parts + part]);
  }
  largest = ReduceAcross(kPerArray, largest, Largest{});
  Real* const of_arrays = reinterpret_cast<Real*>(SharedMemory());
  if (threadIdx.x % kPerArray == 0) of_arrays[member] = largest;
  __syncthreads();
  if (threadIdx.x == 0)
    *args.finite[blockIdx.x].as<bool>() = AllFinite(args, blockIdx.x, of_arrays);
}

}  // namespace

void Run(const FiniteArgs& args, cudaStream_t stream) {
  WithReal(args.real, [&](auto zero) {
    using Real = decltype(zero);
    Launch<MeasureParts<Real>>({args.groups * args.count * args.parts, kThreads, kReduceBytes},
                               stream, args);
    const int threads = RoundUp(args.count * kPerArray, kWarp);
    Launch<Decide<Real>>({args.groups, threads, kMaxChecked * sizeof(Real)}, stream, args);
  });
}

}  // namespace jaxdense::cuda
