// What Python needs in order to generate kernels for a GPU.
#pragma once

#include "ops/generated/op.h"

struct CUctx_st;

namespace jaxdense::cuda {

// Makes a device's context current for a while. It is the one that XLA uses, and keeps alive.
class OnDevice {
 public:
  explicit OnDevice(int ordinal);
  ~OnDevice();

 private:
  CUctx_st* before_;
};

// Loads a kernel on a device before any program runs it. At its first launch, loading would wait
// for the whole device, and so could hang beside a collective that is waiting for us.
void Preload(const GeneratedCode& code, int ordinal);

// How many clusters of that size can run at once, if a multiprocessor holds one block. A cluster
// stays within one group of multiprocessors, so some may be left over.
int ClustersAtOnce(const GeneratedCode& code, int ordinal, int cluster);

}  // namespace jaxdense::cuda
