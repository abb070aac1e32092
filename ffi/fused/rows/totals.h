// Adds up the parts [rows, columns] of one to three sums over rows, in a fixed order. A block takes
// a strip of `team` columns of one of them. The update's kernel can add parts too, but on an H200
// takes up to 6 microseconds longer for hundreds of them.
#pragma once

#include "fused/kernel.h"

namespace jaxdense::cuda {

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  constexpr int kParts = kSpec.layer.rows, kColumns = kSpec.layer.columns;
  constexpr int kAcross = kSpec.rows.team, kDown = kThreads / kAcross;
  constexpr int kStrips = CeilDiv(kColumns, kAcross);
  const int column = Block() % kStrips * kAcross + Thread() % kAcross;
  const float* parts = nullptr;
  float* totals = nullptr;
  ForNumbers<3>([&](auto number) {
    constexpr int kSum = decltype(number)::kValue;
    if (Block() / kStrips != kSum) return;
    parts = buffers.As<float>(kSpec.rows.inputs[kSum]) + Min(column, kColumns - 1);
    totals = buffers.As<float>(kSpec.rows.outputs[kSum]);
  });
  float total = 0;
#pragma unroll 16
  for (int turn = 0; turn < CeilDiv(kParts, kDown); ++turn) {
    const int part = turn * kDown + Thread() / kAcross;
    total += part < kParts ? parts[int64_t{part} * kColumns] : 0;
  }
  if (kDown > 1) {
    Shared(0)[Thread()] = AcrossLanes<kAcross, kWarp>(total);
    __syncthreads();
    if (Thread() >= kAcross) return;
    constexpr int kApart = Max(kAcross, kWarp);
    total = 0;
    JAXDENSE_FOR(i, kThreads / kApart) total += Shared(0)[i * kApart + Thread()];
  }
  if (column < kColumns) totals[column] = total;
}

}  // namespace jaxdense::cuda
