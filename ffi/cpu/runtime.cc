#include "cpu/runtime.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <thread>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace jaxdense {
namespace {

// About 10 microseconds of work: several times what it takes to hand an item to another thread.
constexpr double kCostPerThread = 50'000;

// Flushes subnormal numbers while it lives. XLA does so on most of its threads; doing it on all
// keeps the bits independent of who takes an item, and decayed moments from slowing a step down.
class FlushSubnormals {
 public:
#if defined(__SSE2__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif

 private:
  [[maybe_unused]] uint64_t saved_ = 0;
};

// A helper may start after the loop is over, so it shares ownership of the counters. It then finds
// no item, and never touches `data`.
struct Loop {
  int64_t items;
  void (*body)(const void*, int64_t);
  const void* data;
  std::atomic<int64_t> next{0}, done{0};
  std::atomic<bool> out_of_memory{false};

  void Work() {
    const FlushSubnormals flush;
    int64_t finished = 0;
    for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items; ++finished) {
      try {
        body(data, item);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
    done.fetch_add(finished, std::memory_order_release);
  }
};

void Help(void* data) {
  const std::unique_ptr<std::shared_ptr<Loop>> loop(static_cast<std::shared_ptr<Loop>*>(data));
  (*loop)->Work();
}

std::atomic<int64_t> workspace_total{0};

class Block {
 public:
  ~Block() { Release(); }

  void* Reserve(int64_t bytes) {
    if (bytes <= bytes_) return data_;
    Release();
    bytes = RoundUp(bytes, 4096);
    data_ = std::aligned_alloc(4096, bytes);
    if (!data_) throw std::bad_alloc();
    workspace_total += bytes_ = bytes;
    return data_;
  }

 private:
  void Release() {
    std::free(data_);
    workspace_total -= bytes_;
    data_ = nullptr;
    bytes_ = 0;
  }

  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace

int Threads::For(double cost) const {
  return static_cast<int>(Max(1.0, Min<double>(count, cost / kCostPerThread)));
}

void Threads::Run(int64_t items, double cost, void (*body)(const void*, int64_t),
                  const void* data) const {
  const auto loop = std::make_shared<Loop>();
  loop->items = items;
  loop->body = body;
  loop->data = data;
  for (int64_t i = 1; i < Min<int64_t>(items, For(cost)); ++i) {
    schedule(pool, Help, new std::shared_ptr<Loop>(loop));
  }
  // The caller works too, and waits only for items that are already running. So it finishes even
  // if every thread of the pool is busy in a loop of its own.
  loop->Work();
  while (loop->done.load(std::memory_order_acquire) < items) std::this_thread::yield();
  if (loop->out_of_memory) throw std::bad_alloc();
}

void* WorkspaceBytes(WorkspaceUse use, int64_t bytes) {
  thread_local Block blocks[static_cast<int>(WorkspaceUse::kCount)];
  return blocks[static_cast<int>(use)].Reserve(bytes);
}

int64_t TotalWorkspaceBytes() { return workspace_total; }

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const int64_t start = reinterpret_cast<intptr_t>(data), first = RoundUp(start, kHugePage);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

int64_t SecondLevelCacheBytes() {
  static const int64_t bytes = [] {
    int64_t reported = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    // Virtual machines may report nothing, or a cache that many cores share.
    return reported > 0 ? Min<int64_t>(Max<int64_t>(reported, 256 << 10), 2 << 20) : 512 << 10;
  }();
  return bytes;
}

int UsableCores() {
  static const int cores = [] {
#ifdef __linux__
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof(set), &set) == 0) return CPU_COUNT(&set);
#endif
    return Max<int>(1, std::thread::hardware_concurrency());
  }();
  return cores;
}

}  // namespace jaxdense
