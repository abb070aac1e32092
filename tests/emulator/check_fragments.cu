// Exits with 0 if the emulator's fragment layouts are those of CuTe, NVIDIA's own description.
// Otherwise a kernel and the emulator could share one mistake.
#include <cute/atom/mma_atom.hpp>

#include "include/fragments.h"

// CuTe maps (lane, value) to a column-major index in A[m, k], B[n, k] or C[m, n].
template <class Operation>
int CountMismatches(int per_word) {
  using Traits = cute::MMA_Traits<Operation>;
  int mismatches = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 4 * per_word; ++value) {
      const auto a = emulator::ElementOfA(per_word, lane, value);
      mismatches += typename Traits::ALayout{}(lane, value) != a.row + 16 * a.column;
    }
    for (int value = 0; value < 2 * per_word; ++value) {
      const auto b = emulator::ElementOfB(per_word, lane, value);
      mismatches += typename Traits::BLayout{}(lane, value) != b.column + 8 * b.row;
    }
    for (int value = 0; value < 4; ++value) {
      const auto c = emulator::ElementOfC(lane, value);
      mismatches += typename Traits::CLayout{}(lane, value) != c.row + 16 * c.column;
    }
  }
  return mismatches;
}

int main() {
  return CountMismatches<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1) +
             CountMismatches<cute::SM80_16x8x16_F32F16F16F32_TN>(2) +
             CountMismatches<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2) !=
         0;
}
