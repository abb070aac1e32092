// What the CPU kernels need from the process: threads, working memory and the size of the cache.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

// A pool of threads, which is XLA's own in the product.
struct Threads {
  int count;  // the caller included
  void* pool;
  void (*schedule)(void* pool, void (*task)(void*), void* data);

  // How many threads repay their wake-up for work of this many vector instructions.
  int For(double cost) const;
  void Run(int64_t items, double cost, void (*body)(const void*, int64_t), const void* data) const;
};

// Calls body(item) for each item, on any thread and in any order. `cost` estimates the vector
// instructions of all items together.
template <class Body>
void ParallelFor(const Threads& threads, int64_t items, double cost, const Body& body) {
  threads.Run(
      items, cost, [](const void* data, int64_t item) { (*static_cast<const Body*>(data))(item); },
      &body);
}

// Each thread keeps one block for each use, so the steady state sees no allocation or page fault.
enum class WorkspaceUse { kProduct, kRow, kTask, kShared, kCount };

// This thread's block, aligned to a cache line. Its contents last until it is asked for again.
void* WorkspaceBytes(WorkspaceUse use, int64_t bytes);
int64_t TotalWorkspaceBytes();

template <class T>
JAXDENSE_INLINE T* Workspace(WorkspaceUse use, int64_t count) {
  return static_cast<T*>(WorkspaceBytes(use, count * sizeof(T)));
}

// XLA takes large buffers fresh from the system, and a fault for each small page then costs more
// than the kernel that fills them. NumPy gives the same advice for its own arrays.
void AdviseHugePages(void* data, int64_t bytes);

int64_t SecondLevelCacheBytes();
int UsableCores();

}  // namespace jaxdense
