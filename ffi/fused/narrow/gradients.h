// A block's part of every parameter's gradient, from what its warps have left in shared memory.
#pragma once

#include "fused/narrow/layer.h"

namespace jaxdense::cuda {

class Gradients {
 public:
  JAXDENSE_FORMULA explicit Gradients(const Buffers& buffers) : buffers_(buffers) {}

  // Each warp adds a^T dz over all of the tile's rows to its own rectangles.
  JAXDENSE_FORMULA void AddTile(bool is_first) {
    ForOwn([&](auto kind, const Own& own) {
      constexpr Rectangle kKind = kNarrow.rectangles[kind.kValue];
      if (!kNarrow.holds) Resume(kind, own, is_first);
      AddOverStrips<kKind.down, kKind.across>(own.a_at, own.dz_at, held_ + kKind.first_held);
      if (!kNarrow.holds) Store(kind, own);
    });
    if (!kIsFloat32) AddToBiases();
  }

  // Stores the rest. Returns the sum of the magnitudes of all that this thread has stored.
  JAXDENSE_FORMULA float Finish() {
    if (kNarrow.holds) ForOwn([&](auto kind, const Own& own) { Store(kind, own); });
    ForNumbers<kChain.layer_count>([&](auto index) {
      using Layer = NarrowLayer<index.kValue>;
      constexpr LayerSpec kLayer = Layer::kLayer;
      constexpr int kColumns = kLayer.columns;
      if (kLayer.dbias && kIsFloat32) StoreVector<kLayer.dbias.index, kColumns>(Layer::kAt.dbias);
      if (kLayer.dbias && !kIsFloat32) StoreBias<Layer>();
      if (kLayer.dnorm_w) StoreVector<kLayer.dnorm_w.index, kColumns>(Layer::kAt.dnorm_w);
      if (kLayer.dnorm_b) StoreVector<kLayer.dnorm_b.index, kColumns>(Layer::kAt.dnorm_b);
    });
    return magnitudes_;
  }

 private:
  // The squares of all layers' dz follow each other in a strip, and the warps take them in turn.
  static constexpr int kFirstDzAt = kNarrow.places[0].z;
  static constexpr int kDzSquares = (kNarrow.sums_at - kFirstDzAt) / kSquareBytes;
  static constexpr int kTurns = CeilDiv(kDzSquares, kWarps);

  // In 16 bits, a bias's gradient is ones times dz. Lane 4 i + t keeps column i of the quad that it
  // gets.
  JAXDENSE_FORMULA void AddToBiases() {
    Square ones;
    JAXDENSE_FOR_SQUARE(h, i) ones[h][i] = 1;
    JAXDENSE_FOR(turn, kTurns) {
      const int square = turn * kWarps + Uniform(Warp());
      if (kWarps * (turn + 1) > kDzSquares && square >= kDzSquares) return;
      Square sums{};
      JAXDENSE_FOR(warp, kNarrow.row_warps) {
        Factor(ones).AddProductTo(
            sums, Factor::Load<true>(StripAt(warp) + kFirstDzAt + square * kSquareBytes));
      }
      const Quad<float>& own = sums[0];
      biases_[turn] += Lane() & 8 ? (Lane() & 4 ? own[3] : own[2]) : (Lane() & 4 ? own[1] : own[0]);
    }
  }

  template <class Layer>
  JAXDENSE_FORMULA void StoreBias() {
    constexpr int kFirst = (Layer::kAt.z - kFirstDzAt) / kSquareBytes;
    JAXDENSE_FOR(turn, CeilDiv(kFirst + Layer::kAcross, kWarps)) {
      const uint32_t column = ColumnOf(turn * kWarps + Warp() - kFirst) + Lane() / 4;
      if (turn < kFirst / kWarps || column >= Layer::kColumns || Lane() >= kSide) continue;
      PartOf<Layer::kLayer.dbias.index>(buffers_, Layer::kColumns)[column] = biases_[turn];
      magnitudes_ += Abs(biases_[turn]);
    }
  }

  // What tells apart the rectangles of one kind.
  struct Own {
    float* part;  // the block's, of the whole matrix
    int top, left, a_at, dz_at;
  };

  // Calls visit(the first rectangle of its kind, the rest) for each of this warp's rectangles.
  // Those of one kind share their code, which runs too seldom to repay the fetching of copies.
  template <class Visit>
  JAXDENSE_FORMULA void ForOwn(const Visit& visit) {
    const uint32_t warp = Uniform(Warp());
    ForNumbers<kNarrow.rectangle_count>([&](auto kind) {
      constexpr int kFirst = kind.kValue, kCount = kNarrow.rectangles[kFirst].of_its_kind;
      if constexpr (kCount > 0) {
        Own own{nullptr, -1};
        ForNumbers<kFirst + kCount, kFirst>([&](auto index) {
          constexpr Rectangle kEach = kNarrow.rectangles[index.kValue];
          constexpr LayerSpec kLayer = kChain.layers[kEach.layer];
          constexpr Places kAt = kNarrow.places[kEach.layer];
          if (warp / kNarrow.team != kEach.team) return;
          own = {PartOf<kLayer.dw.index>(buffers_, kLayer.depth * kLayer.columns),
                 kEach.top + int(warp % kNarrow.team), kEach.left, kAt.a + kEach.top * kSquareBytes,
                 kAt.z + kEach.left * kSquareBytes};
        });
        if (own.top >= 0) visit(kind, own);
      }
    });
  }

  // Calls visit(a quad of sums, its row in the block's part, its column, that row's length).
  template <int kFirst, class Visit>
  JAXDENSE_FORMULA void ForQuads(Number<kFirst>, const Own& own, const Visit& visit) {
    constexpr Rectangle kKind = kNarrow.rectangles[kFirst];
    constexpr LayerSpec kLayer = kChain.layers[kKind.layer];
    JAXDENSE_FOR(k, kKind.down) {
      JAXDENSE_FOR(h, 2) {
        const int row = RowOf(own.top + k, h);
        if (kSide * (kKind.top + k + kNarrow.team) > kLayer.depth && row >= kLayer.depth) continue;
        JAXDENSE_FOR(n, kKind.across) {
          visit(held_[kKind.first_held + k * kKind.across + n][h],
                ViewOf(own.part + row * kLayer.columns), ColumnOf(own.left + n),
                Number<kLayer.columns>{});
        }
      }
    }
  }

  template <class Kind>
  JAXDENSE_FORMULA void Resume(Kind kind, const Own& own, bool is_first) {
    JAXDENSE_FOR(i, kNarrow.held) held_[i] = {};
    if (is_first) return;
    ForQuads(kind, own, [&](Quad<float>& sums, View row, int column, auto length) {
      sums = LoadQuad<length.kValue, length.kValue % kSide == 0>(row, column);
    });
  }

  template <class Kind>
  JAXDENSE_FORMULA void Store(Kind kind, const Own& own) {
    ForQuads(kind, own, [&](const Quad<float>& sums, View row, int column, auto length) {
      StoreQuad<length.kValue, length.kValue % kSide == 0>(row, column, sums);
      magnitudes_ += Abs(sums[0]) + Abs(sums[1]) + (Abs(sums[2]) + Abs(sums[3]));
    });
  }

  template <int kGradient, int kColumns>
  JAXDENSE_FORMULA void StoreVector(int sums_at) {
    for (int column = Thread(); column < kColumns; column += kThreads) {
      const float total = TotalOfColumn(sums_at, column);
      PartOf<kGradient>(buffers_, kColumns)[column] = total;
      magnitudes_ += Abs(total);
    }
  }

  const Buffers& buffers_;
  Square held_[Max(kNarrow.held, 1)] = {};
  float biases_[Max(kTurns, 1)] = {};
  float magnitudes_ = 0;
};

}  // namespace jaxdense::cuda
