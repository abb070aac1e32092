// A kernel that was compiled while its program was lowered; see ffi/fused. The call carries the
// machine code, so a compiled program stays whole when it is saved.
#pragma once

#include <string_view>
#include <vector>

#include "common/options.h"
#include "ops/generated/tensor.h"

namespace jaxdense {

struct GeneratedCode {
  std::string_view digest;  // names it among all others
  std::string_view entry, bytes;
  int shared_bytes;
};

struct GeneratedArgs {
  GeneratedCode code;
  int64_t blocks;
  int threads, cluster;
  int together;  // neighbouring blocks that wait for each other, outside a cluster
  std::vector<TensorLayout> tensors;
  std::vector<uint64_t> words;

  static GeneratedArgs Parse(Call& call);

  // `Buffers` in fused/kernel.h: a map of each tensor, and then the words.
  std::vector<TensorMap> Argument(void (*encode)(const TensorLayout&, TensorMap&)) const;
};

}  // namespace jaxdense
