#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace jaxdense {
namespace {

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

void* WorkspaceBytes(WorkspaceUse use, int64_t bytes) {
  thread_local Block blocks[static_cast<int>(WorkspaceUse::kCount)];
  return blocks[static_cast<int>(use)].Reserve(bytes);
}

int64_t TotalWorkspaceBytes() { return workspace_total; }

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < kHugePage / 4) return;
  // A program's temporaries lie side by side, so the pages at both ends will be filled too.
  const int64_t start = reinterpret_cast<intptr_t>(data), first = start / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), RoundUp(start + bytes, kHugePage) - first, MADV_HUGEPAGE);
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

}  // namespace jaxdense
