// Runs a launch on the calling thread: cluster after cluster, with a fibre for each CUDA thread.
//
// Each warp runs as far ahead of the others as the block's barriers allow, and shared memory starts
// as NaN, so a missing barrier or a read of unwritten memory spoils the result. So does each block
// of a cluster. Races between clusters stay unseen.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kMaxBlocks = 0x7fffffff, kMaxCluster = 16;
constexpr unsigned kNamedBarriers = 16;
// The limits of the smallest supported GPU, compute capability 8.6.
constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr size_t kGuardBytes = 4096, kStackBytes = 64 << 10;

enum class Waits { kNothing, kPoll, kWarp, kBlock, kCluster, kFinished };

struct Copy {
  void* to;
  char bytes[16];
  int size, group;
};

struct Fibre {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  Waits waits;
  int exchanges, committed;
  std::vector<Copy> copies;
};

struct Block {
  std::vector<Fibre> fibres;
  bool is_flagged, was_flagged;  // at the coming barrier, and at the last
  std::array<unsigned, kNamedBarriers> arrivals;
  // Two sets take turns, so that a lane may offer again before the last has read.
  char offers[kMaxThreads / kWarp][2][kWarp * kOfferBytes];
  alignas(16) char shared[kMaxSharedBytes + kGuardBytes];
};

struct Machine {
  jmp_buf scheduler;
  Block blocks[kMaxCluster];
  unsigned cluster;  // how many of them run together
  void (*call)(const void*);
  const void* thread;
  Position position;
  const char* error;
  bool has_moved;  // some thread has done more than poll in vain
  std::map<const void*, size_t> allowed_shared_bytes;

  Block& block() { return blocks[position.block.x % cluster]; }
  Fibre& current() { return block().fibres[position.thread.x]; }
};

Machine& TheMachine() {
  thread_local const auto machine = std::make_unique<Machine>();
  return *machine;
}

void Yield(Waits waits) {
  Machine& machine = TheMachine();
  machine.current().waits = waits;
  machine.has_moved |= waits != Waits::kPoll;
  if (!_setjmp(machine.current().context)) _longjmp(machine.scheduler, 1);
}

// A fibre outlives its launch, since making one takes a system call.
void FibreMain() {
  for (;;) {
    TheMachine().call(TheMachine().thread);
    Yield(Waits::kFinished);
  }
}

[[noreturn]] void StartFibre(Fibre& fibre) {
  fibre.stack.reset(new char[kStackBytes]);
  static thread_local ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack.get(), 0, kStackBytes};
  makecontext(&context, FibreMain, 0);
  setcontext(&context);
  __builtin_unreachable();
}

__attribute__((noinline)) void Resume(Machine& machine, unsigned thread) {
  machine.position.thread.x = thread;
  if (_setjmp(machine.scheduler)) return;
  if (machine.current().stack) _longjmp(machine.current().context, 1);
  StartFibre(machine.current());
}

int CountWaiting(const Fibre* first, const Fibre* end, Waits waits) {
  return std::count_if(first, end, [&](const Fibre& fibre) { return fibre.waits == waits; });
}

void Release(Fibre* first, Fibre* end) {
  for (; first != end; ++first) first->waits = Waits::kNothing;
}

// Runs a warp to its next block or cluster barrier, or to its end. Says if it has to poll first.
bool RunWarp(Machine& machine, unsigned first, unsigned end) {
  Fibre* const fibres = machine.block().fibres.data();
  for (;; Release(fibres + first, fibres + end)) {
    for (unsigned thread = first; thread < end && !machine.error; ++thread) {
      if (fibres[thread].waits <= Waits::kPoll) Resume(machine, thread);
    }
    const int at_warp = CountWaiting(fibres + first, fibres + end, Waits::kWarp);
    if (at_warp == kWarp && !machine.error) continue;
    const bool polls = CountWaiting(fibres + first, fibres + end, Waits::kPoll);
    if (at_warp && !polls && !machine.error)
      machine.error = "only part of a warp reached a warp-wide instruction";
    return polls;
  }
}

// Runs the current block to its next cluster barrier or its end, or until it only polls in vain.
// Says which, and notes if anything `has_moved`.
Waits RunBlock(Machine& machine, unsigned threads, bool& has_moved) {
  Fibre* const fibres = machine.block().fibres.data();
  for (;; Release(fibres, fibres + threads)) {
    for (bool polls = true; polls && !machine.error; has_moved = true) {
      polls = machine.has_moved = false;
      for (unsigned first = 0; first < threads; first += kWarp)
        polls |= RunWarp(machine, first, std::min(threads, first + kWarp));
      if (polls && !machine.has_moved) return Waits::kPoll;
    }
    if (!machine.error && CountWaiting(fibres, fibres + threads, fibres->waits) != int(threads))
      machine.error = "only part of a block reached a barrier";
    machine.block().was_flagged = std::exchange(machine.block().is_flagged, false);
    if (machine.error || fibres->waits != Waits::kBlock) return fibres->waits;
  }
}

// Runs all blocks to their next cluster barrier or their end, and says if they have finished.
bool RunBlocks(Machine& machine, unsigned first_block, unsigned threads) {
  std::vector<Waits> waits(machine.cluster, Waits::kPoll);
  const auto count = [&](Waits kind) { return std::count(waits.begin(), waits.end(), kind); };
  for (unsigned rank = 0; rank < machine.cluster; ++rank)
    Release(machine.blocks[rank].fibres.data(), machine.blocks[rank].fibres.data() + threads);
  while (count(Waits::kPoll) && !machine.error) {
    bool has_moved = false;
    for (unsigned rank = 0; rank < machine.cluster && !machine.error; ++rank) {
      machine.position.block.x = first_block + rank;
      if (waits[rank] == Waits::kPoll) waits[rank] = RunBlock(machine, threads, has_moved);
    }
    if (!has_moved && !machine.error) machine.error = "a barrier never opens";
  }
  if (count(Waits::kFinished) % machine.cluster && !machine.error)
    machine.error = "only part of a cluster reached a barrier";
  return count(Waits::kFinished);
}

void RunCluster(Machine& machine, unsigned first_block, unsigned threads, size_t shared_bytes) {
  for (unsigned rank = 0; rank < machine.cluster; ++rank) {
    Block& block = machine.blocks[rank];
    std::memset(block.shared, 0xff, shared_bytes + kGuardBytes);
    block.arrivals = {};
    if (block.fibres.size() < threads) block.fibres.resize(threads);
    for (unsigned thread = 0; thread < threads; ++thread) {
      Fibre& fibre = block.fibres[thread];
      fibre.exchanges = fibre.committed = 0;
      fibre.copies.clear();
    }
  }
  while (!machine.error && !RunBlocks(machine, first_block, threads)) continue;
  for (unsigned rank = 0; rank < machine.cluster; ++rank) {
    const char* guard = machine.blocks[rank].shared + shared_bytes;
    if (std::count(guard, guard + kGuardBytes, '\xff') != kGuardBytes)
      machine.error = "a write past the end of shared memory";
  }
}

}  // namespace

const Position& CurrentPosition() { return TheMachine().position; }
char* SharedMemory() { return TheMachine().block().shared; }

void Poll(bool is_first) {
  TheMachine().has_moved |= is_first;
  Yield(Waits::kPoll);
}

void NamedBarrier(unsigned number, unsigned threads) {
  if (number >= kNamedBarriers || threads % kWarp) Fail("there is no such barrier");
  unsigned& arrivals = TheMachine().block().arrivals[number];
  const unsigned phase = arrivals++ / threads;
  for (bool is_first = true; arrivals / threads == phase; is_first = false) Poll(is_first);
}

void ClusterBarrier() { Yield(Waits::kCluster); }

bool BlockBarrier(bool flag) {
  TheMachine().block().is_flagged |= flag;
  Yield(Waits::kBlock);
  return TheMachine().block().was_flagged;
}

char* SharedMemoryOf(int rank) {
  if (static_cast<unsigned>(rank) >= TheMachine().cluster) Fail("the cluster has no such block");
  return TheMachine().blocks[rank].shared;
}

void Fail(const char* message) {
  TheMachine().error = message;
  _longjmp(TheMachine().scheduler, 1);
}

const char* Exchange(const void* offer, int bytes) {
  Machine& machine = TheMachine();
  const unsigned thread = machine.position.thread.x;
  char* const offers = machine.block().offers[thread / kWarp][machine.current().exchanges++ % 2];
  std::memcpy(offers + thread % kWarp * kOfferBytes, offer, bytes);
  Yield(Waits::kWarp);
  return offers;
}

void StartCopy(void* to, const void* from, int bytes, bool reads) {
  CheckAligned(to, bytes);
  CheckAligned(from, bytes);
  Fibre& fibre = TheMachine().current();
  fibre.copies.push_back({to, {}, bytes, fibre.committed});
  if (reads) std::memcpy(fibre.copies.back().bytes, from, bytes);
  std::memset(to, 0xff, bytes);  // the old contents may go at any time
}

void CommitCopies() { ++TheMachine().current().committed; }

void WaitForCopies(int pending) {
  Fibre& fibre = TheMachine().current();
  auto copy = fibre.copies.begin();
  for (; copy != fibre.copies.end() && copy->group < fibre.committed - pending; ++copy) {
    std::memcpy(copy->to, copy->bytes, copy->size);
  }
  fibre.copies.erase(fibre.copies.begin(), copy);
}

cudaError_t AllowSharedBytes(const void* kernel, int bytes) {
  if (static_cast<size_t>(bytes) > kMaxSharedBytes) return "too much shared memory";
  TheMachine().allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel, int cluster,
                   void (*call)(const void*), const void* thread) {
  Machine& machine = TheMachine();
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || blocks > kMaxBlocks) return "invalid number of blocks";
  if (threads == 0 || threads > kMaxThreads) return "invalid number of threads";
  if (config.dynamicSmemBytes >
      std::max(kDefaultSharedBytes, machine.allowed_shared_bytes[kernel])) {
    return "too much shared memory";
  }
  machine.cluster = cluster;
  if (machine.cluster > kMaxCluster || blocks % machine.cluster) return "invalid cluster size";
  machine.call = call;
  machine.thread = thread;
  machine.error = nullptr;
  for (unsigned block = 0; block < blocks && !machine.error; block += machine.cluster)
    RunCluster(machine, block, threads, config.dynamicSmemBytes);
  // After an error the fibres stand in the middle of the kernel.
  for (unsigned rank = 0; machine.error && rank < machine.cluster; ++rank)
    machine.blocks[rank].fibres.clear();
  return machine.error;
}

}  // namespace emulator
