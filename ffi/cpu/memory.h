// The CPU kernels' working memory, and what they know of pages and caches.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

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

}  // namespace jaxdense
