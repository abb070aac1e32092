// The part of CUDA that the kernels use, on the host. scheduler.cc runs each thread as a fibre.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

// Generated kernels are libraries of their own, and call these.
#pragma GCC visibility push(default)
namespace emulator {

struct Index {
  unsigned x;
};
struct Position {
  Index thread, block;
};
const Position& CurrentPosition();

// Ends the launch with an error.
[[noreturn]] void Fail(const char* message);
// Returns whether any thread of the block gave a true `flag`.
bool BlockBarrier(bool flag = false);
void NamedBarrier(unsigned number, unsigned threads);
void ClusterBarrier();
char* SharedMemory();
char* SharedMemoryOf(int rank);  // in the cluster
// Every lane of the warp offers `bytes` bytes, and then sees all lanes' offers, kOfferBytes apart.
inline constexpr int kOfferBytes = 32;
const char* Exchange(const void* offer, int bytes);

template <class T>
struct WarpValues {
  const char* offers;

  T operator[](int lane) const {
    static_assert(sizeof(T) <= kOfferBytes);
    T value;
    __builtin_memcpy(&value, offers + lane * kOfferBytes, sizeof(T));
    return value;
  }
};

template <class T>
WarpValues<T> Exchange(const T& value) {
  return {Exchange(&value, sizeof(T))};
}

inline void CheckAligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) Fail("misaligned address");
}

// A base that checks the addresses of a vector type's copies, as the hardware does.
template <size_t kBytes>
struct Aligned {
  Aligned() = default;
  Aligned(const Aligned& from) { CheckAligned(&from, kBytes); }
  void operator=(const Aligned&) { CheckAligned(this, kBytes); }
};

// Lets other threads and blocks run, in a loop that waits for them.
void Poll(bool is_first);

// An asynchronous copy lands only when it is waited for.
void StartCopy(void* to, const void* from, int bytes, bool reads);
void CommitCopies();
void WaitForCopies(int pending);

}  // namespace emulator
#pragma GCC visibility pop

#define threadIdx (emulator::CurrentPosition().thread)
#define blockIdx (emulator::CurrentPosition().block)

struct float4 : emulator::Aligned<16> {
  float x, y, z, w;
};
struct double2 : emulator::Aligned<16> {
  double x, y;
};
struct uint2 : emulator::Aligned<8> {
  unsigned x, y;
};
inline float4 make_float4(float x, float y, float z, float w) { return {{}, x, y, z, w}; }
inline double2 make_double2(double x, double y) { return {{}, x, y}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {{}, x, y}; }

inline void __syncthreads() { emulator::BlockBarrier(); }
inline bool __syncthreads_or(bool flag) { return emulator::BlockBarrier(flag); }

inline void __syncwarp() { emulator::Exchange(0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  if (mask != ~0u) emulator::Fail("only whole warps may shuffle");
  return emulator::Exchange(value)[lane];
}

inline bool __any_sync(unsigned mask, bool flag) {
  int any = flag;
  for (int distance = 1; distance < 32; distance *= 2)
    any |= __shfl_sync(mask, any, (threadIdx.x % 32) ^ distance);
  return any;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ distance);
}

// Only one fibre runs at a time.
inline void atomicAdd(unsigned long long* to, unsigned long long value) { *to += value; }
inline void atomicOr(unsigned long long* to, unsigned long long value) { *to |= value; }

inline void sincospi(double x, double* sine, double* cosine) {
  __builtin_sincos(3.141592653589793 * __builtin_remainder(x, 2), sine, cosine);
}
inline void sincospif(float x, float* sine, float* cosine) {
  double wide[2];
  sincospi(x, wide, wide + 1);
  *sine = wide[0], *cosine = wide[1];
}

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;  // the message
inline constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {
inline constexpr size_t kMaxSharedBytes = 99 << 10;

cudaError_t AllowSharedBytes(const void* kernel, int bytes);
cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel, int cluster,
                   void (*call)(const void*), const void* thread);

// Each CUDA thread calls thread().
template <class Thread>
cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel, const Thread& thread,
                   int cluster = 1) {
  const auto call = [](const void* erased) { (*static_cast<const Thread*>(erased))(); };
  return Launch(config, kernel, cluster, call, &thread);
}
}  // namespace emulator

enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* bytes, cudaDeviceAttr, int) {
  return *bytes = emulator::kMaxSharedBytes, cudaSuccess;
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::AllowSharedBytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096,
                "a kernel takes at most 4 KiB of arguments");
  return emulator::Launch(*config, reinterpret_cast<const void*>(kernel),
                          [&] { kernel(arguments...); });
}
