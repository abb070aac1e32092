// Which element of a matrix each lane holds in mma.sync, from the PTX manual's tables.
// check_fragments.cu compares them with CuTe's.
#pragma once

namespace emulator {

struct Element {
  int row, column;
};

// `per_word` elements share a register: 1 for TF32, 2 for the 16-bit types. `value` counts a lane's
// elements through its registers.
constexpr Element ElementOfA(int per_word, int lane, int value) {
  const int word = value / per_word;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * per_word + value % per_word};
}

constexpr Element ElementOfB(int per_word, int lane, int value) {
  return {(lane % 4 + value / per_word * 4) * per_word + value % per_word, lane / 4};
}

constexpr Element ElementOfC(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

}  // namespace emulator
