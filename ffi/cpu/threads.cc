// The helper threads are our own. A step is dozens of loops, microseconds apart, and XLA's pool
// would wake a sleeping thread for each; helpers that waited inside it would hold up XLA's own
// work.
#include "cpu/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace jaxdense {
namespace {

// A few microseconds of work: several times what it takes to hand an item to a waiting helper.
constexpr double kCostPerThread = 20'000;
// Helpers stay awake this long without work, which spans Python's part between two steps.
constexpr std::chrono::microseconds kPatience{1000};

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

// Spins until done(). The first microseconds go without a system call; after them, any other
// thread that is ready gets the core.
template <class Done>
void Await(const Done& done) {
  constexpr int kSpinsBeforeYield = 100;
  for (int spins = 0; !done(); ++spins) {
    if (spins >= kSpinsBeforeYield) {
      spins = kSpinsBeforeYield;
      std::this_thread::yield();
      continue;
    }
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// Each seat takes the items of its own share in order, and then helps with the others'. So a thread
// tends to find what it wrote in the loop before in its cache.
class Loop {
 public:
  Loop(int64_t items, int seats, Threads::Body body, const void* data)
      : items_(items), shares_(seats), body_(body), data_(data) {}

  // A seat for a helper, or 0, which is the caller's, if all are taken.
  size_t TakeSeat() {
    if (seated_ + 1 == shares_.size()) return 0;
    ++helping_;
    return ++seated_;
  }
  void Leave() { --helping_; }

  void Work(size_t seat) {
    const FlushSubnormals flush;
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      const size_t share = (seat + turn) % shares_.size();
      const Range range = Part(items_, shares_.size(), share);
      try {
        for (int64_t taken, next = -1; (taken = shares_[share].taken++) < range.size();) {
          body_(data_, range.begin + taken, taken == next);
          next = taken + 1;
        }
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
    }
  }

  void AwaitHelpers() const {
    Await([&] { return helping_ == 0; });
    if (out_of_memory_) throw std::bad_alloc();
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };

  const int64_t items_;
  std::vector<Share> shares_;
  const Threads::Body body_;
  const void* const data_;
  size_t seated_ = 0;
  std::atomic<int> helping_{0};
  std::atomic<bool> out_of_memory_{false};
};

// For sections of a few instructions, where a mutex would put a thread to sleep.
class SpinLock {
 public:
  void lock() {
    Await([&] { return !locked_.exchange(true, std::memory_order_acquire); });
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> locked_{false};
};

// The helpers, which all callers share. A caller works too, and waits only for items that are
// already running, so it finishes even if no helper comes.
class Crew {
 public:
  static Crew& Get() {
    static Crew* const crew = new Crew;  // never destroyed, since helpers outlast main()
    return *crew;
  }

  void Run(Loop& loop, int helpers) {
    {
      const std::lock_guard lock(listing_);
      loops_.push_back(&loop);
    }
    ++posts_;
    if (awake_ < helpers) Wake(helpers);
    loop.Work(0);
    {
      const std::lock_guard lock(listing_);
      loops_.erase(std::find(loops_.begin(), loops_.end(), &loop));
    }
    loop.AwaitHelpers();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Wake(int helpers) {
    const std::lock_guard lock(sleeping_);
    try {
      for (; started_ < helpers; ++started_, ++awake_) std::thread(&Crew::Serve, this).detach();
    } catch (const std::exception&) {  // the system allows no more threads, so do with fewer
    }
    for (int i = awake_; i < helpers; ++i) alarm_.notify_one();
  }

  bool HelpOnce() {
    std::unique_lock lock(listing_);
    for (Loop* const loop : loops_) {
      if (const size_t seat = loop->TakeSeat()) {
        lock.unlock();
        loop->Work(seat);
        loop->Leave();
        return true;
      }
    }
    return false;
  }

  void Serve() {
    for (auto bedtime = Clock::now() + kPatience;;) {
      const uint64_t seen = posts_;
      while (HelpOnce()) bedtime = Clock::now() + kPatience;
      Await([&] { return posts_ != seen || Clock::now() >= bedtime; });
      if (Clock::now() < bedtime) continue;
      std::unique_lock lock(sleeping_);
      --awake_;
      if (posts_ == seen) alarm_.wait(lock);
      ++awake_;
      bedtime = Clock::now() + kPatience;
    }
  }

  SpinLock listing_;
  std::vector<Loop*> loops_;
  std::atomic<uint64_t> posts_{0};

  std::mutex sleeping_;
  std::condition_variable alarm_;
  int started_ = 0;
  std::atomic<int> awake_{0};
};

}  // namespace

int Threads::For(double cost) const {
  return static_cast<int>(Max(1.0, Min<double>(count, cost / kCostPerThread)));
}

void Threads::Run(int64_t items, double cost, Body body, const void* data) const {
  if (const int seats = Min<int64_t>(items, For(cost)); seats > 1) {
    Loop loop(items, seats, body, data);
    return Crew::Get().Run(loop, seats - 1);
  }
  const FlushSubnormals flush;
  for (int64_t item = 0; item < items; ++item) body(data, item, item > 0);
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
