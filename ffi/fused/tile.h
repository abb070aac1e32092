// A block's tile of sums, as the threads that finish a layer see it.
//
// A thread owns a strip of columns, in quads that are spread over the tile, and every so-manyth
// row. It holds those sums in registers. What a norm or a loss needs of the rest comes by mail.h.
#pragma once

#include "fused/layer_product.h"
#include "fused/mail.h"

#define JAXDENSE_FOR_STRIP(i) JAXDENSE_FOR(i, kStrip)

namespace jaxdense::cuda {

inline constexpr int kStrip = 4 * kCover.quads;
inline constexpr int kThreadsAcross = kCover.columns / kStrip,
                     kThreadsDown = kThreads / kThreadsAcross;
inline constexpr int kRowsEach = CeilDiv(kCover.rows, kThreadsDown);
inline constexpr int kRowLanes = Min(kThreadsAcross, kWarp);
inline constexpr bool kCouplesRows = kCover.coupling == Coupling::kRows;
inline constexpr bool kCouplesColumns = kCover.coupling == Coupling::kColumns;
inline constexpr int kCluster = kCouplesRows ? kBlocksAcross : kCouplesColumns ? kBlocksDown : 1;
// A pass takes two rounds of mail in turn, so that a fast warp cannot overwrite what a slow one
// still reads. Across a cluster a round can be used only once.
inline constexpr int kRowRounds = kLayer.a ? kCover.repeats : Min(kCover.repeats, 2);
// The warps that share a row, in one block or in a cluster.
inline constexpr int kPeers = kBlocksAcross * kThreadsAcross / kRowLanes;

struct Strip {
  Quad<float> quads[kCover.quads];

  JAXDENSE_FORMULA float& operator[](int i) { return quads[i / 4][i % 4]; }
  JAXDENSE_FORMULA float operator[](int i) const { return quads[i / 4][i % 4]; }
};

struct TileRow {
  int own;       // among the thread's
  int local;     // in the tile
  int index;     // in the batch. Past the batch's end it stays at the last row
  bool is_live;  // not past the end
};

class Tile {
 public:
  JAXDENSE_FORMULA explicit Tile(const Buffers& buffers)
      : buffers_(buffers), product_(buffers, at_) {}

  JAXDENSE_FORMULA const Buffers& buffers() const { return buffers_; }
  JAXDENSE_FORMULA const BlockPlace& at() const { return at_; }
  static JAXDENSE_FORMULA int X() { return Thread() % kThreadsAcross; }
  static JAXDENSE_FORMULA int Y() { return Thread() / kThreadsAcross; }
  static JAXDENSE_FORMULA int InTile(int i) { return 4 * X() + i / 4 * 4 * kThreadsAcross + i % 4; }
  JAXDENSE_FORMULA int Column(int i) const { return at_.across * kCover.columns + InTile(i); }

  JAXDENSE_FORMULA bool IsLive(int i) const {
    return kIsWhole || Column(kLayer.columns % 4 ? i : i / 4 * 4) < kLayer.columns;
  }

  // Zeros for what lies outside the matrix.
  JAXDENSE_FORMULA Strip Masked(const TileRow& row, Strip values) const {
    JAXDENSE_FOR_STRIP(i) values[i] = row.is_live && IsLive(i) ? values[i] : 0;
    return values;
  }

  // Calls body(repeat) for each of the block's tiles.
  template <class Body>
  JAXDENSE_FORMULA void ForTiles(const Body& body) {
    if (kCover.repeats > 1) product_.Finish(buffers_);
#pragma unroll 1
    for (int repeat = 0; repeat < kCover.repeats; ++repeat) {
      first_row_ = (at_.down * kCover.repeats + repeat) * kCover.rows;
      if (!kLayer.a && kCover.repeats > 1 && first_row_ >= kLayer.rows) break;
      body(repeat);
    }
  }

  // Calls body(row) for each of this thread's rows. A warp's lanes stay together.
  template <class Body>
  JAXDENSE_FORMULA void ForRows(const Body& body) const {
    JAXDENSE_FOR(own, kRowsEach) {
      const int local = Y() + own * kThreadsDown, index = first_row_ + local;
      const bool is_live =
          kLayer.rows % (kLayer.a ? kTiling.rows : kCover.rows) == 0 || index < kLayer.rows;
      if (local < kCover.rows)
        body(TileRow{own, local, is_live ? index : kLayer.rows - 1, is_live});
    }
  }

  // Sets one of the block's tiles of a matrix [rows, pitch] on its way to the second-level cache.
  JAXDENSE_FORMULA void Prefetch(Slot matrix, int repeat) const {
    if (!matrix || repeat == kCover.repeats) return;
    constexpr int kPerLine = 128 / ByteWidth(kType), kLines = CeilDiv(kCover.columns, kPerLine);
    JAXDENSE_FOR(i, CeilDiv(kCover.rows * kLines, kThreads)) {
      const uint32_t line = Thread() + i * kThreads;
      const int row = (at_.down * kCover.repeats + repeat) * kCover.rows + line / kLines;
      const int column = at_.across * kCover.columns + line % kLines * kPerLine;
      if (line < kCover.rows * kLines && row < kLayer.rows && column < kPitch)
        PrefetchLine((buffers_[matrix] + (int64_t{row} * kPitch + column)).data);
    }
  }

  // Waits for the product, or reads what another kernel has stored.
  JAXDENSE_FORMULA void GetSums(Strip (&sums)[kRowsEach], int repeat) const {
    if (kCover.repeats == 1) product_.Finish(buffers_);
    ForRows([&](const TileRow& row) {
      Strip& own = sums[row.own];
      if (kLayer.a) {
        own = OfProduct(row, repeat);
        return;
      }
      own = LoadRow(buffers_[kLayer.sums], row.index);
      JAXDENSE_FOR(part, kLayer.sum_parts - 1) {
        const Strip more =
            LoadRow(buffers_[kLayer.sums] + int64_t{part + 1} * kLayer.rows * kPitch, row.index);
        JAXDENSE_FOR_STRIP(i) own[i] += more[i];
      }
    });
    if (kLayer.sum_parts == 1 && kLayer.sums.dtype == kType) Prefetch(kLayer.sums, repeat + 1);
  }

  // After GetSums. A twin's lie `beside` the layer's own.
  static JAXDENSE_FORMULA Strip OfProduct(const TileRow& row, int repeat, int beside = 0) {
    Strip sums;
    JAXDENSE_FOR(q, kCover.quads)
      sums.quads[q] = TileSums(repeat * kCover.rows + row.local, beside + InTile(4 * q));
    return sums;
  }

  // This thread's part of a matrix [rows, pitch], if there is one.
  JAXDENSE_FORMULA void Load(Slot matrix, Strip (&values)[kRowsEach], int repeat) const {
    if (!matrix) return;
    ForRows([&](const TileRow& row) { values[row.own] = LoadRow(buffers_[matrix], row.index); });
    Prefetch(matrix, repeat + 1);
  }

  // This thread's columns of a matrix whose rows have kLength elements.
  template <int kLength = kPitch>
  JAXDENSE_FORMULA Strip LoadRow(View matrix, int row) const {
    Strip values;
    JAXDENSE_FOR(q, kCover.quads) {
      values.quads[q] = LoadQuad<kLength, kIsWhole>(matrix + int64_t{row} * kLength, Column(4 * q));
    }
    return values;
  }

  template <int kLength = kPitch>
  JAXDENSE_FORMULA void StoreRow(Slot matrix, int row, const Strip& values) const {
    JAXDENSE_FOR(q, kCover.quads) {
      StoreQuad<kLength, kIsWhole>(buffers_[matrix] + int64_t{row} * kLength, Column(4 * q),
                                   values.quads[q]);
    }
  }

  JAXDENSE_FORMULA Strip LoadVector(Slot vector, float otherwise) const {
    if (vector) return LoadRow<kLayer.columns>(buffers_[vector], 0);
    Strip values;
    JAXDENSE_FOR_STRIP(i) values[i] = otherwise;
    return values;
  }

 private:
  const Buffers& buffers_;
  const BlockPlace at_;
  const LayerProduct<> product_;
  int first_row_ = 0;
};

// Combines a value over the lanes of this warp that share the row.
template <class Combine = Add>
JAXDENSE_FORMULA float AlongRow(float value, const Combine& combine = {}) {
  return AcrossLanes<1, kRowLanes>(value, combine);
}

// Each of a row's peers offers kCount numbers about its own columns, for every thread to read.
template <int kCount>
struct RowOffers : Mail<kCouplesRows ? kCluster : 1,
                        kCouplesRows ? kCover.rows * kPeers * kCount : 0, kRowRounds> {
  static JAXDENSE_FORMULA void Offer(const Tile& tile, const TileRow& row, int repeat,
                                     const float (&values)[kCount]) {
    const int peer = (tile.at().across * kThreadsAcross + tile.X()) / kRowLanes,
              lane = tile.X() % kRowLanes;
    static_assert(!kCouplesRows || kCluster <= kRowLanes);
    if (lane < kCluster)
      RowOffers::Post(repeat % kRowRounds, lane, (row.local * kPeers + peer) * kCount, values);
  }

  // [kPeers, kCount]
  static JAXDENSE_FORMULA const float* Of(const TileRow& row, int repeat) {
    return RowOffers::Box(repeat % kRowRounds) + row.local * kPeers * kCount;
  }
};

// How many live columns a peer has.
JAXDENSE_FORMULA int ColumnsOfPeer(int peer) {
  constexpr int kWarps = kThreadsAcross / kRowLanes;
  int count = 0;
  JAXDENSE_FOR(q, kCover.quads) {
    const int first =
        peer / kWarps * kCover.columns + 4 * (peer % kWarps * kRowLanes + q * kThreadsAcross);
    count += Max(0, Min(4 * kRowLanes, kLayer.columns - first));
  }
  return kIsWhole ? kStrip * kRowLanes : count;
}

// What the next product will make of a value: the layer's type, or TF32.
JAXDENSE_FORMULA Strip AsFactor(Strip values) {
  if (kType != DType::kF32) return values;
  JAXDENSE_FOR_STRIP(i) values[i] = BitCast<float>(RoundToTf32(BitCast<uint32_t>(values[i])));
  return values;
}

}  // namespace jaxdense::cuda
