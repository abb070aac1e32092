// Blocks that take a few columns of all rows, and give those columns' gradients whole.
//
// They run beside a norm's other blocks, which then keep no sums, and no launch has parts to add.
// The rows are read twice, so this pays only if the cache holds them. The forward pass has saved
// each row's `Scaling`.
#pragma once

#include "fused/rows/scaling.h"

namespace jaxdense::cuda {

// Its threads take kAcross vectors from each of a turn's rows.
template <int kAcross>
class ColumnBlock {
 public:
  JAXDENSE_FORMULA ColumnBlock(const Buffers& buffers, uint32_t number)
      : buffers_(buffers),
        begin_(number * kOwn),
        column_(begin_ + Thread() % kAcross * kWidth - Lead(Row(0))) {}

  JAXDENSE_FORMULA void Sum() {
    FetchScalings();
    if (kRagged && IsUsed()) AddRaggedEnd();
    JAXDENSE_FOR(load, CeilDiv(kTurns, kAtOnce)) {
      const int first = load * kAtOnce;
      Stored<0> x[kAtOnce] = {};
      Stored<1> dy[kAtOnce] = {};
      JAXDENSE_FOR(i, kAtOnce) {
        if (const Position at = PositionIn(first + i); IsUsed() && IsWhole(at))
          x[i] = x[i].Load(In(0, at)), dy[i] = dy[i].Load(In(1, at));
      }
      if (load == 0) WaitForCopies<0>(), __syncthreads();
      // A branch would cost up to 10%, so a thread without a vector takes the scaling of zeros.
      JAXDENSE_FOR(i, kAtOnce) {
        const uint32_t row = IsWhole(PositionIn(first + i)) ? Row(first + i) : kLayer.rows;
        Add(Shared<Scaling>(0)[row], x[i], dy[i]);
      }
    }
    Finish();
  }

 private:
  // Unaligned rows need one more vector to cover the block's columns.
  static constexpr int kOwn = (kAcross - !kIsAligned) * kWidth;
  // The rows of a turn. With whole periods of them, a thread keeps its columns.
  static constexpr int kDown = kThreads / kAcross / kPeriod * kPeriod;
  static constexpr int kTurns = CeilDiv(kLayer.rows, kDown), kAtOnce = Max(kRows.column_turns, 1);
  static constexpr int kRagged = kElements % kWidth;
  static constexpr int kScalingFloats = kLayer.rows * sizeof(Scaling) / sizeof(float);
  // NVRTC checks this even where the template is not used.
  static_assert(!kAcross || Max((kLayer.rows + 1) * sizeof(Scaling),
                                2 * kThreads * sizeof(Vector)) <= kSpec.shared_bytes);

  // How far into a vector the row starts.
  static JAXDENSE_FORMULA int Lead(uint32_t row) { return row * (kColumns % kWidth) % kWidth; }
  static JAXDENSE_FORMULA uint32_t Row(int turn) { return turn * kDown + Thread() / kAcross; }

  // The sums of other threads are dropped.
  JAXDENSE_FORMULA bool IsUsed() const { return Row(0) < kDown && column_ < kColumns; }
  JAXDENSE_FORMULA Position PositionIn(int turn) const {
    return Position{Row(turn)} * kColumns + column_;
  }

  static JAXDENSE_FORMULA bool IsWhole(Position at) { return at < kElements - kRagged; }

  JAXDENSE_FORMULA const void* In(int input, Position at) const {
    constexpr Slot kX = kRows.inputs[0], kDy = kRows.inputs[1];
    return (buffers_[input ? kDy : kX] + at).data;
  }

  // To shared memory, so that they take no registers from the rows. One of zeros follows them.
  JAXDENSE_FORMULA void FetchScalings() const {
    JAXDENSE_FOR(step, CeilDiv(kScalingFloats, kThreads)) {
      if (const int i = step * kThreads + Thread(); i < kScalingFloats)
        CopyAsync<sizeof(float)>(Shared(0) + i, buffers_.As<float>(kRows.scalings) + i, true);
    }
    CommitCopies();
    if (Thread() == 0) Shared<Scaling>(0)[kLayer.rows] = {0, 0, 0};
  }

  JAXDENSE_FORMULA void Add(const Scaling& scaling, Stored<0> x, Stored<1> dy) {
    const Vector normalized = scaling.Normalized(x.Widened()), g = dy.Widened();
    JAXDENSE_FOR_VECTOR(i) dnorm_w_[i] += g[i] * normalized[i], dnorm_b_[i] += g[i];
  }

  // The array's last vector reaches past its end. In the loop, it would keep the loads apart.
  JAXDENSE_FORMULA void AddRaggedEnd() {
    const Position at = PositionIn(kTurns - 1);
    if (at != kElements - kRagged) return;
    const auto has = [](int i) { return i < kRagged; };
    Add(buffers_.As<Scaling>(kRows.scalings)[kLayer.rows - 1], Stored<0>::LoadEnd(In(0, at), has),
        Stored<1>::LoadEnd(In(1, at), has));
  }

  // The threads' sums take the place of the scalings. Those for other columns are dropped.
  JAXDENSE_FORMULA void Finish() const {
    float *const of_w = Shared(0), *const of_b = of_w + kThreads * kWidth;
    using Words = Packed<DType::kF32, kWidth>;
    __syncthreads();
    Words::Of(dnorm_w_).Store(of_w + Thread() * kWidth);
    if (kLayer.dnorm_b) Words::Of(dnorm_b_).Store(of_b + Thread() * kWidth);
    __syncthreads();
    JAXDENSE_FOR(step, CeilDiv(kOwn, kThreads)) {
      const int own = step * kThreads + Thread();
      if (own >= kOwn || begin_ + own >= kColumns) break;
      float totals[2] = {};
      JAXDENSE_FOR(row, Min<int>(kDown, kLayer.rows)) {
        const int place = row * kAcross * kWidth + Lead(row) + own;
        totals[0] += of_w[place];
        if (kLayer.dnorm_b) totals[1] += of_b[place];
      }
      buffers_.As<float>(kLayer.dnorm_w)[begin_ + own] = totals[0];
      if (kLayer.dnorm_b) buffers_.As<float>(kLayer.dnorm_b)[begin_ + own] = totals[1];
    }
  }

  const Buffers& buffers_;
  const int begin_;   // of the block's columns
  const int column_;  // where the thread's vector starts, in each of its rows
  Vector dnorm_w_{}, dnorm_b_{};
};

}  // namespace jaxdense::cuda
