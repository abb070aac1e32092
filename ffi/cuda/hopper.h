// The instructions that Ampere lacks: clusters of blocks, the copy engine, and Hopper's warpgroup
// products. A plan asks for them only where the device has them. The emulator has its own file of
// this name.
#pragma once

#include <cuda/ptx.h>

#include "ops/generated/tensor.h"

namespace jaxdense::cuda {

// A block may write to another's shared memory only once that one runs. So each announces itself
// when it starts, and waits for the others' announcements before its first such write.
JAXDENSE_FORMULA void AnnounceToCluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

JAXDENSE_FORMULA void WaitForCluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// True in one lane of the warp. Unlike a test of the lane's number, this tells the compiler so.
JAXDENSE_FORMULA bool IsElected() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

// A barrier in shared memory ends a phase when it has had its `arrivals` and all expected bytes.
JAXDENSE_FORMULA void CreateBarrier(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(barrier)),
               "r"(arrivals)
               : "memory");
}

// Lets the cluster and the copy engine see the barriers that this thread has created.
JAXDENSE_FORMULA void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

JAXDENSE_FORMULA void Arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(barrier)) : "memory");
}

JAXDENSE_FORMULA void ArriveExpecting(uint64_t* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the latest phase whose number is even, or odd.
JAXDENSE_FORMULA void WaitForPhase(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred is_open;\nagain: mbarrier.try_wait.parity.shared::cta.b64 is_open, [%0], %1;\n"
      "@!is_open bra again; }" ::"r"(SharedAddress(barrier)),
      "r"(parity)
      : "memory");
}

// The same for what SendToBlock brings. All threads of the cluster must call it.
JAXDENSE_FORMULA void WaitForSenders(uint64_t* barrier, uint32_t parity = 0) {
  WaitForPhase(barrier, parity);
}

// Starts copying the map's box from a place in its tensor to a panel (see fused/panels.h) of so
// many bytes, and tells the barrier of them.
JAXDENSE_FORMULA void CopyBox(char* panel, int /*bytes*/, const TensorMap* map, int column, int row,
                              int group, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(SharedAddress(panel)),
      "l"(map), "r"(column), "r"(row), "r"(group), "r"(SharedAddress(barrier))
      : "memory");
}

// Writes 1, 2 or 4 floats to the same `place` in the cluster's block `rank`, and tells its barrier.
template <int kCount>
JAXDENSE_FORMULA void SendToBlock(int rank, float* place, const float (&v)[kCount],
                                  uint64_t* barrier) {
  uint32_t to = SharedAddress(place), bell = SharedAddress(barrier);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(to) : "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(bell) : "r"(rank));
#define JAXDENSE_SEND(vector, values)                                                           \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" vector              \
               ".f32 [%0], " values ", [%1];" ::"r"(to),                                        \
               "r"(bell), "f"(v[0]), "f"(v[1 % kCount]), "f"(v[2 % kCount]), "f"(v[3 % kCount]) \
               : "memory")
  if constexpr (kCount == 1) JAXDENSE_SEND("", "%2");
  if constexpr (kCount == 2) JAXDENSE_SEND(".v2", "{%2, %3}");
  if constexpr (kCount == 4) JAXDENSE_SEND(".v4", "{%2, %3, %4, %5}");
#undef JAXDENSE_SEND
}

// Lets warpgroup products see what this thread has written to shared memory.
JAXDENSE_FORMULA void PublishToWarpgroups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

JAXDENSE_FORMULA void BeginWarpgroupProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

JAXDENSE_FORMULA void CommitWarpgroupProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

JAXDENSE_FORMULA void WaitForWarpgroupProducts() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Starts c[64, kN] += a[64, k] b[k, kN] across four warps, where k elements fill 32 bytes and kN is
// 16 or 64. `a` and `c` are laid out as for MultiplyFragments, with 16 rows in each warp. `b`
// starts `offset` bytes into `panels` (see fused/panels.h), whose rows run along k if kDepthInner.
template <DType kType, int kN, bool kDepthInner>
JAXDENSE_FORMULA void MultiplyInWarpgroup(float (*c)[4], const uint32_t (&a)[4], const char* panels,
                                          int offset) {
  static_assert(kDepthInner || kType != DType::kF32, "TF32 factors cannot be transposed");
  // The swizzle of 128 bytes, 1,024 bytes from one group of eight rows to the next, the address.
  const uint32_t address = (1 << 16 | (SharedAddress(panels) & 0x3ffff) >> 4) + offset / 16;
  const uint64_t descriptor = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | address;
#define JAXDENSE_FOUR(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define JAXDENSE_WGMMA(n, rest, operands, ...)                                               \
  asm volatile(                                                                              \
      "{ .reg .pred adds; setp.eq.u32 adds, 0, 0;\nwgmma.mma_async.sync.aligned.m64n" n rest \
      " {%0, %1, %2, %3, %4, %5, %6, %7" operands "; }"                                      \
      : __VA_ARGS__                                                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(+!kDepthInner))
#define JAXDENSE_BOTH_SIZES(rest, transpose16, transpose64)                                      \
  if constexpr (kN == 16) {                                                                      \
    JAXDENSE_WGMMA("16", rest, "}, {%8, %9, %10, %11}, %12, adds, 1, 1" transpose16,             \
                   JAXDENSE_FOUR(0), JAXDENSE_FOUR(1));                                          \
  } else {                                                                                       \
    JAXDENSE_WGMMA("64", rest,                                                                   \
                   ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
                   "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, "   \
                   "adds, 1, 1" transpose64,                                                     \
                   JAXDENSE_FOUR(0), JAXDENSE_FOUR(1), JAXDENSE_FOUR(2), JAXDENSE_FOUR(3),       \
                   JAXDENSE_FOUR(4), JAXDENSE_FOUR(5), JAXDENSE_FOUR(6), JAXDENSE_FOUR(7));      \
  }
  if constexpr (kType == DType::kF32) {
    JAXDENSE_BOTH_SIZES("k8.f32.tf32.tf32", "", "")
  } else if constexpr (kType == DType::kF16) {
    JAXDENSE_BOTH_SIZES("k16.f32.f16.f16", ", %13", ", %37")
  } else {
    JAXDENSE_BOTH_SIZES("k16.f32.bf16.bf16", ", %13", ", %37")
  }
#undef JAXDENSE_BOTH_SIZES
#undef JAXDENSE_WGMMA
#undef JAXDENSE_FOUR
}

}  // namespace jaxdense::cuda
