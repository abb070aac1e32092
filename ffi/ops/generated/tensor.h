// A matrix as Hopper's copy engine, TMA, sees it.
#pragma once

#include "common/buffer.h"

namespace jaxdense {

// [groups, rows, columns], of which one copy brings `box_rows` rows of 128 bytes each.
struct TensorLayout {
  void* data;
  DType dtype;
  int64_t groups, rows, columns;
  int box_rows;
  bool rounds;  // float32 to TF32
};

// The driver's encoding of a TensorLayout.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

}  // namespace jaxdense
