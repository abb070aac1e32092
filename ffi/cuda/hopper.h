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
JAXDENSE_FORMULA void WaitForSenders(uint64_t* barrier) { WaitForPhase(barrier, 0); }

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

// Tells a warpgroup product where in shared memory a factor is.
class Descriptor {
 public:
  // It starts `offset` bytes into `panels` (see fused/panels.h). Only a factor whose rows run
  // along its extent can span several, which lie `gap` bytes apart.
  static JAXDENSE_FORMULA Descriptor OfPanels(const char* panels, int offset, int gap = 16) {
    return {panels, offset, gap, 1024, /*is_swizzled=*/true};
  }

  // It is a grid of 8 x 8 matrices of 128 bytes, with these gaps along its depth and its extent.
  static JAXDENSE_FORMULA Descriptor OfGrid(const char* grid, int offset, int deep, int wide) {
    return {grid, offset, deep, wide, /*is_swizzled=*/false};
  }

  uint64_t bits;

 private:
  JAXDENSE_FORMULA Descriptor(const char* base, int offset, int deep, int wide, bool is_swizzled) {
    const uint32_t low = (deep / 16 << 16 | (SharedAddress(base) & 0x3ffff) >> 4) + offset / 16;
    bits = uint64_t{is_swizzled} << 62 | uint64_t(wide / 16) << 32 | low;
  }
};

// Every size has the operands of the largest, so that they keep their numbers.
#define JAXDENSE_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JAXDENSE_SUMS_32 JAXDENSE_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JAXDENSE_SUMS_48 JAXDENSE_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define JAXDENSE_SUMS_64 JAXDENSE_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define JAXDENSE_SUM(j, i) "+f"((j < kN / 8 ? c : unused)[j][i])
#define JAXDENSE_FOUR(j) \
  JAXDENSE_SUM(j, 0), JAXDENSE_SUM(j, 1), JAXDENSE_SUM(j, 2), JAXDENSE_SUM(j, 3)
#define JAXDENSE_WGMMA_OF(n, types, rest, ...)                                                    \
  if constexpr (kN == n)                                                                          \
  asm volatile(                                                                                   \
      "{ .reg .pred adds; setp.ne.u32 adds, %32, 0;\nwgmma.mma_async.sync.aligned.m64n" #n types  \
      " {" JAXDENSE_SUMS_##n "}, " rest "; }"                                                     \
      : JAXDENSE_FOUR(0), JAXDENSE_FOUR(1), JAXDENSE_FOUR(2), JAXDENSE_FOUR(3), JAXDENSE_FOUR(4), \
        JAXDENSE_FOUR(5), JAXDENSE_FOUR(6), JAXDENSE_FOUR(7)                                      \
      : "r"(+adds), __VA_ARGS__)
#define JAXDENSE_WGMMA(type, ...)                                \
  if constexpr (kType == DType::type) {                          \
    static_assert(kN == 16 || kN == 32 || kN == 48 || kN == 64); \
    float unused[8][4] = {};                                     \
    JAXDENSE_WGMMA_OF(16, __VA_ARGS__);                          \
    JAXDENSE_WGMMA_OF(32, __VA_ARGS__);                          \
    JAXDENSE_WGMMA_OF(48, __VA_ARGS__);                          \
    JAXDENSE_WGMMA_OF(64, __VA_ARGS__);                          \
  }
#define JAXDENSE_WGMMA_16_BIT(...)                     \
  JAXDENSE_WGMMA(kF16, "k16.f32.f16.f16", __VA_ARGS__) \
  JAXDENSE_WGMMA(kBF16, "k16.f32.bf16.bf16", __VA_ARGS__)

// Starts c[64, kN] += a[64, k] b[k, kN] across four warps, where k elements fill 32 bytes. `a` and
// `c` are laid out as for MultiplyFragments, with 16 rows in each warp. The rows of `b` in memory
// run along k if kDepthInner. Unless it `adds`, the product replaces `c`.
template <DType kType, int kN, bool kDepthInner>
JAXDENSE_FORMULA void MultiplyInWarpgroup(float (*c)[4], const uint32_t (&a)[4], Descriptor b,
                                          bool adds = true) {
  static_assert(kDepthInner || kType != DType::kF32, "TF32 factors cannot be transposed");
#define JAXDENSE_FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "n"(+!kDepthInner)
  JAXDENSE_WGMMA(kF32, "k8.f32.tf32.tf32", "{%33, %34, %35, %36}, %37, adds, 1, 1",
                 JAXDENSE_FACTORS)
  JAXDENSE_WGMMA_16_BIT("{%33, %34, %35, %36}, %37, adds, 1, 1, %38", JAXDENSE_FACTORS)
#undef JAXDENSE_FACTORS
}

// The same with both factors in shared memory, where the rows of neither run along k.
template <DType kType, int kN>
JAXDENSE_FORMULA void MultiplyInWarpgroup(float (*c)[4], Descriptor a, Descriptor b,
                                          bool adds = true) {
  static_assert(kType != DType::kF32, "TF32 factors cannot be transposed");
  JAXDENSE_WGMMA_16_BIT("%33, %34, adds, 1, 1, 1, 1", "l"(a.bits), "l"(b.bits))
}

// That form for 256 columns. It reads `a` once, and so takes less power than four of the others.
template <DType kType>
JAXDENSE_FORMULA void MultiplyWideInWarpgroup(float (*c)[4], Descriptor a, Descriptor b) {
  static_assert(kType != DType::kF32, "TF32 factors cannot be transposed");
#define JAXDENSE_4(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define JAXDENSE_16(j) JAXDENSE_4(j), JAXDENSE_4(j + 1), JAXDENSE_4(j + 2), JAXDENSE_4(j + 3)
#define JAXDENSE_64(j) JAXDENSE_16(j), JAXDENSE_16(j + 4), JAXDENSE_16(j + 8), JAXDENSE_16(j + 12)
#define JAXDENSE_WIDE(types)                                                                  \
  asm volatile(                                                                               \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." types " {" JAXDENSE_SUMS_64              \
      ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "    \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, " \
      "%65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
      "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
      "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, "   \
      "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, "  \
      "%127 "                                                                                 \
      "}, %128, %129, 1, 1, 1, 1, 1;"                                                         \
      : JAXDENSE_64(0), JAXDENSE_64(16)                                                       \
      : "l"(a.bits), "l"(b.bits))
  if constexpr (kType == DType::kF16) JAXDENSE_WIDE("f16.f16");
  if constexpr (kType == DType::kBF16) JAXDENSE_WIDE("bf16.bf16");
}

}  // namespace jaxdense::cuda
