// A loss's gradient, from the outputs, any targets and the statistics of the forward pass.
//
// With those, no element needs its neighbours. So the blocks take the matrix as one run of aligned
// vectors, whatever its width, and a vector may hold parts of several rows.
#pragma once

#include "fused/rows/slopes.h"

namespace jaxdense::cuda {

inline constexpr int kInBlock = kSlots * kThreads * kWidth;
inline constexpr Slot kOutputs = kRows.inputs[0], kTargets = kRows.inputs[kHasTargets];

// A block's kCount elements. Only the last block has fewer than kInBlock.
template <int kCount>
class Piece {
 public:
  JAXDENSE_FORMULA Piece(const Buffers& buffers, uint64_t start)
      : buffers_(buffers),
        start_(start),
        first_row_(start / kColumns),
        first_column_(start % kColumns) {}

  JAXDENSE_FORMULA void Differentiate() {
    Packed<kOutputs.dtype, kWidth> outputs[kSlots];
    Packed<kTargets.dtype, kWidth> targets[kSlots] = {};
    ForVectors([&](int slot, uint32_t place, const auto& has) {
      const auto load = [&](auto& to, const void* from) {
        to = has(kWidth - 1) ? to.Load(from) : to.LoadEnd(from, has);
      };
      load(outputs[slot], At(kOutputs, place).data);
      if (kHasTargets) load(targets[slot], At(kTargets, place).data);
    });
    if (kIsCategorical) PrepareRows();
    ForVectors([&](int slot, uint32_t place, const auto& has) {
      const auto slopes = Packed<kOutputs.dtype, kWidth>::Of(
          SlopesAt(place, outputs[slot].Widened(), targets[slot].Widened()));
      void* const to = At(kRows.outputs[0], place).data;
      has(kWidth - 1) ? slopes.Store(to) : slopes.StoreSome(to, has);
    });
    if (kLayer.labels) CorrectLabels();
  }

 private:
  static constexpr int kMostRows = CeilDiv(RoundUp(kCount, kWidth), kColumns) + 2;
  static constexpr int kOwnRows = CeilDiv(kMostRows, kThreads);
  static_assert(!kIsCategorical || kMostRows * sizeof(EntropySlopes) <= kSpec.shared_bytes);

  template <class Visit>
  static JAXDENSE_FORMULA void ForVectors(const Visit& visit) {
    JAXDENSE_FOR(slot, kSlots) {
      const uint32_t place = (slot * kThreads + Thread()) * kWidth;
      if (place < kCount)
        visit(slot, place, [&](int i) { return kCount % kWidth == 0 || place + i < kCount; });
    }
  }

  JAXDENSE_FORMULA View At(Slot matrix, uint32_t place) const {
    return buffers_[matrix] + start_ + place;
  }

  // Counted from the piece's first.
  JAXDENSE_FORMULA uint32_t Row(uint32_t number) const {
    return Min<uint32_t>(first_row_ + number, kLayer.rows - 1);
  }

  JAXDENSE_FORMULA RowLoss<float> LossOf(uint32_t number) const {
    return {LossOptionsFrom(buffers_), 0, Row(number), kColumns};
  }

  // Each row has one thread, which also loads the output at its label.
  JAXDENSE_FORMULA void PrepareRows() {
    JAXDENSE_FOR(own, kOwnRows) {
      const uint32_t number = own * kThreads + Thread();
      labels_[own] = kCount;
      if (number >= kMostRows) continue;
      const RowLoss<float> row = LossOf(number);
      const float* const kept = StatisticsOf(buffers_, Row(number));
      Shared<EntropySlopes>(0)[number] = {row, kept[0],
                                          Categorical<float>::Kept(kept, kHasTargets)};
      if (uint32_t(row.label) < kColumns)
        labels_[own] = number * kColumns + row.label - first_column_;
    }
    __syncthreads();
    JAXDENSE_FOR(own, kOwnRows) {
      if (kLayer.labels && labels_[own] < kCount)
        at_labels_[own] = LoadOne<float>(At(kOutputs, labels_[own]), 0);
    }
  }

  JAXDENSE_FORMULA Vector SlopesAt(uint32_t place, Vector z, const Vector& targets) const {
    constexpr int kLastStart = kColumns - Min(kWidth, kColumns & -kColumns);  // of a vector
    const uint32_t first = (first_column_ + place) / kColumns,
                   column = (first_column_ + place) % kColumns;
    const EntropySlopes* const rows = Shared<EntropySlopes>(0) + first;
    const auto set = [&](int i, uint32_t later, const EntropySlopes& slopes) {
      z[i] = !kIsCategorical ? ElementTerm(LossOf(first + later), z[i], targets[i]).slope
             : kHasTargets   ? slopes.At(z[i], LossOf(first + later).Smooth(targets[i]))
                             : slopes.AtOther(z[i]);
    };
    if (kLastStart + kWidth <= kColumns || (kColumns > 1024 && column + kWidth <= kColumns)) {
      JAXDENSE_FOR_VECTOR(i) set(i, 0, rows[0]);
    } else if (kIsCategorical && kColumns > kWidth) {
      const EntropySlopes own = rows[0], next = rows[1];
      JAXDENSE_FOR_VECTOR(i) {
        const bool is_next = i && int(column) >= kColumns - i;
        set(i, is_next, is_next ? EntropySlopes(next) : EntropySlopes(own));
      }
    } else {
      JAXDENSE_FOR_VECTOR(i) set(i, (column + i) / kColumns, rows[(column + i) / kColumns]);
    }
    return z;
  }

  // One more store for each row costs less than looking for the label at every element.
  JAXDENSE_FORMULA void CorrectLabels() const {
    __syncthreads();
    JAXDENSE_FOR(own, kOwnRows) {
      if (labels_[own] >= kCount) continue;
      const uint32_t number = own * kThreads + Thread();
      const float slope =
          Shared<EntropySlopes>(0)[number].At(at_labels_[own], LossOf(number).Smooth(1.0f));
      StoreOne(At(kRows.outputs[0], labels_[own]), 0, slope);
    }
  }

  const Buffers& buffers_;
  const uint64_t start_;
  const uint32_t first_row_, first_column_;
  uint32_t labels_[kOwnRows];  // their places in the piece, if they lie there
  float at_labels_[kOwnRows];
};

// The blocks descend, since the forward pass has left the last rows in the cache.
JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  constexpr int64_t kLastStart = int64_t{kSpec.blocks - 1} * kInBlock;
  if (Block() == 0) return Piece<kElements - kLastStart>(buffers, kLastStart).Differentiate();
  Piece<kInBlock>(buffers, uint64_t{DescendingBlock()} * kInBlock).Differentiate();
}

}  // namespace jaxdense::cuda
