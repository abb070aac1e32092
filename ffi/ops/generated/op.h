// A kernel that was compiled while its program was lowered; see ffi/fused. The call carries the
// machine code, so a compiled program stays whole when it is saved.
#pragma once

#include <string_view>
#include <vector>

#include "common/options.h"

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
  std::vector<uint64_t> words;  // the kernel's argument: `Buffers` in fused/kernel.h

  static GeneratedArgs Parse(Call& call);
};

}  // namespace jaxdense
