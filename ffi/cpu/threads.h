// Spreads a loop over the cores.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

struct Threads {
  using Body = void (*)(const void* data, int64_t item, bool follows);

  int count;  // the caller included

  // How many threads repay their start for work of this many vector instructions.
  int For(double cost) const;
  void Run(int64_t items, double cost, Body body, const void* data) const;
};

// Calls body(item, follows) for each item, on any thread and in any order. Mostly a thread goes on
// with the next item, and `follows` says so. `cost` estimates the vector instructions of them all.
template <class Body>
void ParallelForRuns(const Threads& threads, int64_t items, double cost, const Body& body) {
  const auto call = [](const void* data, int64_t item, bool follows) {
    (*static_cast<const Body*>(data))(item, follows);
  };
  threads.Run(items, cost, call, &body);
}

template <class Body>
void ParallelFor(const Threads& threads, int64_t items, double cost, const Body& body) {
  ParallelForRuns(threads, items, cost, [&](int64_t item, bool) { body(item); });
}

int UsableCores();

}  // namespace jaxdense
