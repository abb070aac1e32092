// How the threads that share a row or a column trade sums, in one block or across a cluster.
//
// Each posts its numbers to the same place in every block of the cluster, and then waits until its
// own block has received them all. Unlike a cluster's barrier, that does not wait for the thread's
// earlier writes to global memory.
#pragma once

#include "fused/kernel.h"

namespace jaxdense::cuda {

inline constexpr int kBarrierBytes = 80;

// Each of kRounds brings a block kFloats numbers.
template <int kCluster, int kFloats, int kRounds>
class Mail {
 public:
  static_assert(kSpec.mail_at + kBarrierBytes + 4 * kFloats * kRounds <= kSpec.of_warps_at);

  static_assert(8 * kRounds <= kBarrierBytes);

  // At the start of the kernel.
  static JAXDENSE_FORMULA void Prepare() {
    if constexpr (kCluster > 1) {
      // Thread 0 is busy with the copy engine.
      if (Thread() == kThreads - 1) {
        JAXDENSE_FOR(round, kRounds) {
          CreateBarrier(Barrier(round), 1);
          ArriveExpecting(Barrier(round), 4 * kFloats);
        }
        PublishBarriers();
      }
      AnnounceToCluster();
    }
  }

  // Before the first Post.
  static JAXDENSE_FORMULA void Open() {
    if constexpr (kCluster > 1) WaitForCluster();
  }

  template <int kCount>
  static JAXDENSE_FORMULA void Post(int round, int rank, int index, const float (&values)[kCount]) {
    float* const place = Box(round) + index;
    if constexpr (kCluster > 1) {
      SendToBlock(rank, place, values, Barrier(round));
    } else {
      JAXDENSE_FOR(i, kCount) place[i] = values[i];
    }
  }

  static JAXDENSE_FORMULA void Wait(int round) {
    if constexpr (kCluster > 1) {
      WaitForSenders(Barrier(round));
    } else {
      __syncthreads();
    }
  }

  static JAXDENSE_FORMULA float* Box(int round) {
    return Shared(kSpec.mail_at + kBarrierBytes) + round * kFloats;
  }

 private:
  static JAXDENSE_FORMULA uint64_t* Barrier(int round) {
    return Shared<uint64_t>(kSpec.mail_at) + round;
  }
};

}  // namespace jaxdense::cuda
