// One block's tile of a layer's product, on tensor cores. The sums end in shared memory.
//
// The tensor cores compute the tile's transpose. Each warp owns 16 of the tile's columns and all
// its rows. So the factor that gives the columns, the weights, passes through the warp's registers,
// where float32 masters are rounded to the layer's type. The factor that gives the rows is read
// from shared memory by all warps. mma.sync and wgmma agree on this layout.
//
// A slab is the depth that fills 128 bytes. Where a tile has too few columns for all warps, they
// take alternate slabs and leave several parts to be added. A very shallow product leaves some
// idle.
#pragma once

#include "fused/pipeline.h"

namespace jaxdense::cuda {

enum class Direction {
  kForward,   // a[rows, depth] w[depth, columns]
  kBackward,  // dz[rows, depth] w[columns, depth]^T
  kWeights,   // a[depth, rows]^T dz[depth, columns]
};

inline constexpr Tiling kTiling = kSpec.tiling;
// Floats from one row of sums to the next. The gap spreads a warp's writes over the banks.
inline constexpr int kSumsPitch = kTiling.columns + 4;

// The product is [kAllRows, kAllColumns]. kRaw: the factor of its rows is not yet rounded.
// Its columns' factor has the layer's type, or else it is float32 weights: kMasters.
// Twins beside each other share that factor; those behind each other each have their own.
template <Direction kDirection, int kAllRows, int kAllColumns, int kDepth, bool kRaw,
          bool kMasters = false, Twin kTwin = Twin::kNone>
class TileProduct {
 public:
  JAXDENSE_FORMULA TileProduct(const Buffers& buffers, Slot of_rows, Slot of_columns, int first_row,
                               int first_column, int split, Slot twin_of_rows = {},
                               Slot twin_of_columns = {})
      : pipeline_{{{{buffers, of_rows, twin_of_rows, first_row, split * kRoundsEach * kStageDepth},
                    {buffers, of_columns, twin_of_columns, first_column,
                     split * kRoundsEach * kStageDepth}}}} {}

  // Starts the first copies. The block may do other work before it calls Finish, or else Abandon.
  JAXDENSE_FORMULA void Begin() const { pipeline_.Begin(); }
  JAXDENSE_FORMULA void Abandon() const { pipeline_.Abandon(); }

  // Leaves the sums at the start of shared memory, as [parts, rows, kSumsPitch]. It returns the
  // largest magnitude that this thread has seen in the factor of the rows. The kMeasurers blocks
  // that read the same rows take turns at that.
  template <int kMeasurers = 0>
  JAXDENSE_FORMULA float Finish(int measurer = 0) const {
    float sums[kRows / 8][4] = {}, largest = 0;
    const auto arrived = [&](uint32_t round, char* piece) {
      if (kRoundsRows || (kMeasurers && round % Max(kMeasurers, 1) == measurer))
        Inspect(piece, largest);
    };
    const uint32_t part = kTiling.parts > 1 ? Uniform(Part()) : 0;
    pipeline_.Open(arrived);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      pipeline_.Receive(round, arrived);
      if (Multiplies()) Multiply(Stages::ColumnsOf(round), part, sums);
      pipeline_.Refill(round, arrived);
      if constexpr (kWarpgroups) {
        WaitForWarpgroupProducts();
        JAXDENSE_FOR(i, kRows / 2) Pin(sums[i / 4][i % 4]);
      }
      pipeline_.Release(round);
    }
    __syncthreads();
    if (Multiplies()) Store(sums);
    __syncthreads();
    return largest;
  }

 private:
  static constexpr bool kTf32 = kType == DType::kF32, kWeights = kDirection == Direction::kWeights;
  static constexpr bool kBackward = kDirection == Direction::kBackward;
  static constexpr bool kWarpgroups = kTiling.warpgroups;
  static constexpr int kRows = kTiling.rows, kWarpsAcross = kTiling.columns / 16;
  static constexpr int kElement = ByteWidth(kType), kSlab = kPanelRowBytes / kElement;
  static constexpr int kStageDepth = kTiling.parts * kSlab;
  static constexpr int kRoundsEach = CeilDiv(kDepth, kStageDepth* kTiling.splits);
  static constexpr int kRounds = kTwin == Twin::kBehind ? 2 * kRoundsEach : kRoundsEach;
  static constexpr int kDepthAsked = kRoundsEach * kStageDepth * kTiling.splits;
  static constexpr int kColumnsPitch = kWeights    ? PitchOf(kAllColumns)
                                       : kBackward ? kDepth
                                                   : kAllColumns;
  using Rows =
      Factor<kElement, kAllRows, kDepth, !kWeights, PitchOf(kWeights ? kAllRows : kDepth), kRows,
             kStageDepth, kDepthAsked, kRoundsEach, kTwin == Twin::kBehind ? kTwin : Twin::kNone>;
  using Columns = Factor<kMasters ? 4 : kElement, kAllColumns, kDepth, kBackward, kColumnsPitch,
                         kTiling.columns, kStageDepth, kDepthAsked, kRoundsEach, kTwin>;
  using Stages = Pipeline<kTiling.engine, Rows, Columns, kRounds>;
  // Tensor cores would cut float32 off, which shrinks every product. So it is rounded first.
  static constexpr bool kRoundsRows = kTf32 && kRaw && !Stages::kRoundsFloats;
  static constexpr bool kRoundsColumns = kTf32 && !kWeights && !Stages::kRoundsFloats;
  // ldmatrix serves columns that are already in the layer's type, unless that needs words
  // transposed. Otherwise a lane reads its two columns, then neighbours, itself.
  static constexpr bool kReadsPairs = kTf32 ? !kBackward : kMasters;

  // A lane's place in the instruction's layout: its group of four, and its number in that.
  static JAXDENSE_FORMULA uint32_t Outer() { return Lane() / 4; }
  static JAXDENSE_FORMULA uint32_t Inner() { return Lane() % 4; }
  static JAXDENSE_FORMULA uint32_t Warp() { return Thread() / kWarp % kWarpsAcross; }
  static JAXDENSE_FORMULA uint32_t Part() { return Thread() / kWarp / kWarpsAcross; }
  static JAXDENSE_FORMULA bool Multiplies() { return Part() < kTiling.parts; }

  // The first of this lane's two columns. Each choice avoids bank conflicts.
  static JAXDENSE_FORMULA uint32_t Column() {
    const uint32_t outer = Outer(), warp = Warp();
    if (!kReadsPairs) return 16 * warp + outer;
    if (!kTf32 || kWeights) return 16 * warp + 2 * outer;
    return warp / 2 * 32 + warp % 2 * 8 + outer / 2 % 2 * 16 + outer / 4 * 4 + outer % 2 * 2;
  }

  // Measures, and may round, the chunks that fall to this thread.
  JAXDENSE_FORMULA void Inspect(char* piece, float& largest) const {
    Quad<float>
        chunks[Rows::kChunksEach];  // all loads go first, since each store would hold up the next
    pipeline_.rows.ForChunks([&](const Chunk& chunk) {
      chunks[chunk.number] = LoadWhole<float>({piece + chunk.place, DType::kF32});
    });
    pipeline_.rows.ForChunks([&](const Chunk& chunk) {
      Quad<float>& words = chunks[chunk.number];
      float own = 0;
      JAXDENSE_FOR(i, 4) {
        float first = words[i], second = 0;
        if (!kTf32) WidenPair(kType, BitCast<uint32_t>(words[i]), first, second);
        own = MaxOrNan(own, kTf32 ? Abs(first) : MaxOrNan(Abs(first), Abs(second)));
        words[i] = BitCast<float>(RoundToTf32(BitCast<uint32_t>(words[i])));
      }
      largest = MaxOrNan(largest, chunk.is_needed ? own : 0);
      if (kRoundsRows) StoreWhole({piece + chunk.place, DType::kF32}, words);
    });
  }

  // Two floats of the columns' piece, from position `inner` of a row.
  static JAXDENSE_FORMULA uint2 PairAt(const char* piece, uint32_t row, uint32_t inner) {
    return *reinterpret_cast<const uint2*>(piece + inner / 32 * Columns::kPanelBytes +
                                           InPanel(row, inner % 32 / 4) + inner % 4 * 4);
  }

  static JAXDENSE_FORMULA uint32_t Narrow(uint32_t first, uint32_t second) {
    return NarrowPair(kType, BitCast<float>(first), BitCast<float>(second));
  }

  // The instruction's first factor: this warp's 16 columns, for 32 bytes of a slab's depth.
  static JAXDENSE_FORMULA void LoadColumns(const char* slab, int step, uint32_t (&to)[4]) {
    const uint32_t lane = Lane(), column = Column(), inner = Inner();
    if constexpr (!kReadsPairs && kBackward) {
      LoadMatrices<false>(to, slab + InPanel(16 * Warp() + lane % 16, 2 * step + lane / 16));
    } else if constexpr (!kReadsPairs) {
      const uint32_t depth = 16 * step + lane / 16 * 8 + lane % 8,
                     chunk = Warp() % 4 * 2 + lane / 8 % 2;
      LoadMatrices<true>(to, slab + Warp() / 4 * Columns::kPanelBytes + InPanel(depth, chunk));
    } else {
      JAXDENSE_FOR(i, 2) {
        if constexpr (kTf32) {
          // Any order of the depth will do if both factors follow it; see MultiplyStep.
          const uint2 pair = PairAt(slab + 8 * step * kPanelRowBytes,
                                    kWeights ? 2 * inner + i : inner + 4 * i, column);
          to[2 * i] = pair.x, to[2 * i + 1] = pair.y;
        } else if constexpr (!kBackward) {
          const char* const rows = slab + (16 * step + 8 * i) * kPanelRowBytes;
          const uint2 even = PairAt(rows, 2 * inner, column),
                      odd = PairAt(rows, 2 * inner + 1, column);
          to[2 * i] = Narrow(even.x, odd.x), to[2 * i + 1] = Narrow(even.y, odd.y);
        } else {
          const uint32_t depth = 16 * step + 8 * i + 2 * inner;
          const uint2 own = PairAt(slab, column, depth), next = PairAt(slab, column + 1, depth);
          to[2 * i] = Narrow(own.x, own.y), to[2 * i + 1] = Narrow(next.x, next.y);
        }
      }
    }
    if constexpr (kRoundsColumns) {
      JAXDENSE_FOR(i, 4) to[i] = RoundToTf32(to[i]);
    }
  }

  // One step with mma.sync.
  static JAXDENSE_FORMULA void MultiplyStep(const uint32_t (&columns)[4], char* slab, int step,
                                            float (&sums)[kRows / 8][4]) {
    if constexpr (kTf32 && kWeights) {
      // A lane reads four neighbouring rows at once, one for each of four instructions.
      JAXDENSE_FOR(panel, Rows::kPanels) {
        char* const first = slab + panel * Rows::kPanelBytes + 8 * step * kPanelRowBytes;
        const auto even = LoadWhole<float>({first + InPanel(2 * Inner(), Outer()), DType::kF32});
        const auto odd = LoadWhole<float>({first + InPanel(2 * Inner() + 1, Outer()), DType::kF32});
        JAXDENSE_FOR(i, 4) {
          MultiplyFragments<kType>(sums[4 * panel + i], columns, BitCast<uint32_t>(even[i]),
                                   BitCast<uint32_t>(odd[i]));
        }
      }
    } else {
      const uint32_t row = Lane() % 8, deep = Lane() / 8 % 2, far = Lane() / 16;
      JAXDENSE_FOR(j, kRows / 16) {
        const int place = kWeights
                              ? j / 4 * Rows::kPanelBytes + 16 * step * kPanelRowBytes +
                                    InPanel(8 * deep + row, j % 4 * 2 + far)
                              : 16 * j * kPanelRowBytes + InPanel(8 * far + row, 2 * step + deep);
        uint32_t rows[4];
        LoadMatrices<kWeights>(rows, slab + place);
        MultiplyFragments<kType>(sums[2 * j], columns, rows[0], rows[1]);
        MultiplyFragments<kType>(sums[2 * j + 1], columns, rows[2], rows[3]);
      }
    }
  }

  static JAXDENSE_FORMULA void Multiply(char* pieces, uint32_t part, float (&sums)[kRows / 8][4]) {
    constexpr int kSlabRows = kSlab * kPanelRowBytes;
    const char* const of_columns =
        pieces + part * (kBackward ? Columns::kBytes / kTiling.parts : kSlabRows);
    char* const of_rows =
        pieces + Columns::kBytes + part * (kWeights ? kSlabRows : Rows::kPanelBytes);
    if constexpr (kWarpgroups && kWeights && kRows == 256) {
      const char* const own = of_columns + Uniform(Warp() / 4) * Columns::kPanelBytes;
      BeginWarpgroupProducts();
      JAXDENSE_FOR(step, 4) {
        const int first = 16 * step * kPanelRowBytes;
        MultiplyWideInWarpgroup<kType>(sums, Descriptor::OfPanels(own, first),
                                       Descriptor::OfPanels(of_rows, first, Rows::kPanelBytes));
      }
      return CommitWarpgroupProducts();
    }
    uint32_t columns[4][4];
    JAXDENSE_FOR(step, 4) LoadColumns(of_columns, step, columns[step]);
    if constexpr (kWarpgroups) {
      BeginWarpgroupProducts();
      JAXDENSE_FOR(step, 4) {
        const int first = step * (kWeights ? 16 * kPanelRowBytes : 32);
        JAXDENSE_FOR(j, kRows / 64) {
          const int offset = first + j * (kWeights ? Rows::kPanelBytes : 64 * kPanelRowBytes);
          MultiplyInWarpgroup<kType, 64, !kWeights>(sums + 8 * j, columns[step],
                                                    Descriptor::OfPanels(of_rows, offset));
        }
        JAXDENSE_FOR(j, kRows % 64 / 16) {
          const int row = kRows / 64 * 64 + 16 * j;
          MultiplyInWarpgroup<kType, 16, !kWeights>(
              sums + row / 8, columns[step],
              Descriptor::OfPanels(of_rows, first + row * kPanelRowBytes));
        }
      }
      CommitWarpgroupProducts();
    } else {
      JAXDENSE_FOR(step, 4) MultiplyStep(columns[step], of_rows, step, sums);
    }
  }

  static JAXDENSE_FORMULA void Store(const float (&sums)[kRows / 8][4]) {
    constexpr bool kInterleaved = kTf32 && kWeights;
    float* const own =
        Shared(0) + (Part() * kRows + Inner() * (kInterleaved ? 8 : 2)) * kSumsPitch + Column();
    JAXDENSE_FOR(j, kRows / 8) {
      JAXDENSE_FOR(i, 2) {
        float* const to =
            own + (kInterleaved ? j / 4 * 32 + 4 * i + j % 4 : 8 * j + i) * kSumsPitch;
        if constexpr (kReadsPairs) {
          *reinterpret_cast<uint2*>(to) =
              make_uint2(BitCast<uint32_t>(sums[j][i]), BitCast<uint32_t>(sums[j][2 + i]));
        } else {
          to[0] = sums[j][i], to[8] = sums[j][2 + i];
        }
      }
    }
  }

  const Stages pipeline_;
};

// The sums of four neighbouring columns of a finished tile.
JAXDENSE_FORMULA Quad<float> TileSums(int row, int column) {
  const View first = ViewOf(Shared(0) + row * kSumsPitch + column);
  Quad<float> sums = LoadWhole<float>(first);
  JAXDENSE_FOR(part, kTiling.parts - 1) {
    sums.Merge(LoadWhole<float>(first + (part + 1) * kTiling.rows * kSumsPitch));
  }
  return sums;
}

// Deals out a tile of a matrix [kAllRows, kAllColumns] quad by quad, along its rows. It may go in
// kBands, one below the other.
template <int kAllRows, int kAllColumns, int kBands = 1>
struct TileQuads {
  static constexpr int kAcross = kTiling.columns / 4, kDown = kThreads / kAcross;
  static constexpr int kEach = CeilDiv(kTiling.rows, kDown* kBands);

  int first_row, first_column;
  int band = 0;

  // Calls visit(its number in this thread, the start of its row, its column) for each live row's.
  template <class Visit>
  JAXDENSE_FORMULA void ForEach(const Visit& visit) const {
    const int64_t start = int64_t{first_row + Row(0)} * kAllColumns;
    JAXDENSE_FOR(j, kEach) {
      if ((kEach * kDown * kBands == kTiling.rows || Row(j) < kTiling.rows) &&
          (kAllRows % kTiling.rows == 0 || first_row + Row(j) < kAllRows))
        visit(j, start + int64_t{j} * kDown * kAllColumns, first_column + Column());
    }
  }

  static JAXDENSE_FORMULA bool IsLive(int column) {
    return kAllColumns % kTiling.columns == 0 || column < kAllColumns;
  }
  JAXDENSE_FORMULA Quad<float> Sums(int j) const { return TileSums(Row(j), Column()); }

  static JAXDENSE_FORMULA Quad<float> Load(View row, int column) {
    return LoadQuad<kAllColumns, kAllColumns % kTiling.columns == 0>(row, column);
  }

  static JAXDENSE_FORMULA void Store(View row, int column, const Quad<float>& quad) {
    StoreQuad<kAllColumns, kAllColumns % kTiling.columns == 0>(row, column, quad);
  }

  JAXDENSE_FORMULA void StoreSums(View matrix) const {
    ForEach([&](int j, int64_t start, int column) { Store(matrix + start, column, Sums(j)); });
  }

  JAXDENSE_FORMULA int Row(int j) const { return Thread() / kAcross + (band * kEach + j) * kDown; }
  static JAXDENSE_FORMULA int Column() { return Thread() % kAcross * 4; }
};

}  // namespace jaxdense::cuda
