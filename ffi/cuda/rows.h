// How the row-wise kernels map threads to data.
//
// A team of threads, from one to a whole block, takes a row. Member m takes the quads m, m + size,
// ..., so a warp's loads are contiguous. It holds its first kHeld quads in registers between the
// passes over the row, and computes any further ones again from memory; so any width works.
#pragma once

#include "cuda/quad.h"
#include "cuda/reduce.h"

namespace jaxdense::cuda {

// Two quads for each of 512 threads hold 4,096 columns.
inline constexpr int kHeld = 2, kMaxTeam = 512;
// The slot of a quad that is not held.
inline constexpr int kStreamed = -1;

struct Teams {
  int size = 1, per_block;

  explicit Teams(int64_t columns, int largest = kMaxTeam) {
    while (size < largest && size * kHeld * 4 < columns) size *= 2;
    per_block = Max(1, kThreads / size);
  }

  JAXDENSE_INLINE int64_t held_columns() const { return size * kHeld * 4; }
  Grid GridOf(int64_t blocks, int shared_bytes = kReduceBytes) const {
    return {blocks, size * per_block, shared_bytes};
  }

  JAXDENSE_FORMULA int index() const { return threadIdx.x / size; }
  JAXDENSE_FORMULA int member() const { return threadIdx.x & (size - 1); }

  template <class Real>
  JAXDENSE_FORMULA Real Sum(Real value) const {
    return ReduceAcross(size, value, Add{});
  }

  // Calls body(slot, place) for this thread's quads. After unrolling, `slot` is a constant.
  template <class Body>
  JAXDENSE_FORMULA void ForHeld(Range columns, const Body& body) const {
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot)
      body(slot, Place(columns.begin + 4 * (slot * size + member()), columns.end));
  }
  template <bool kStreams = true, class Body>
  JAXDENSE_FORMULA void ForAll(Range columns, const Body& body) const {
    ForHeld(columns, body);
    if constexpr (kStreams) {
#pragma unroll 1
      for (int64_t first = columns.begin + held_columns() + 4 * member(); first < columns.end;
           first += 4 * size) {
        body(kStreamed, Place(first, columns.end));
      }
    }
  }
};

// The quads source(place) of a row.
template <class Real, class Source>
class HeldRow {
 public:
  JAXDENSE_FORMULA HeldRow(const Teams& teams, Range columns, const Source& source)
      : source_(source) {
    teams.ForHeld(columns, [&](int slot, Place place) { held_[slot] = source(place); });
  }

  JAXDENSE_FORMULA Quad<Real> At(int slot, Place place) const {
    return slot == kStreamed ? source_(place) : held_[slot];
  }

 private:
  Source source_;
  Quad<Real> held_[kHeld];
};

template <class Real, class Source>
JAXDENSE_FORMULA HeldRow<Real, Source> Hold(const Teams& teams, Range columns,
                                            const Source& source) {
  return {teams, columns, source};
}

// The sum of term(element) over a held row. A term is a number or a Pair.
template <class Real, bool kStreams = true, class Row, class Term>
JAXDENSE_FORMULA auto SumOver(const Teams& teams, Range columns, const Row& row, const Term& term) {
  using Sum = decltype(term(Real{}));
  Sum sum{};
  teams.ForAll<kStreams>(columns, [&](int slot, Place place) {
    const auto quad = row.At(slot, place);
    JAXDENSE_FOR_QUAD(i) sum = sum + (i < place.count ? term(quad[i]) : Sum{});
  });
  return teams.Sum(sum);
}

template <class Real, class Row>
JAXDENSE_FORMULA Real MaxOver(const Teams& teams, Range columns, const Row& row) {
  Real largest = -kInfinity<Real>;
  teams.ForAll(columns, [&](int slot, Place place) {
    const Quad<Real> quad = row.At(slot, place);
    JAXDENSE_FOR_QUAD(i) largest = i < place.count ? Max(largest, quad[i]) : largest;
  });
  return ReduceAcross(teams.size, largest, Largest{});
}

// The row of this thread's team. A team past the last row gets no columns, but must still take part
// in the block's barriers.
struct TeamRow {
  int64_t group, index, offset;
  Range columns;

  template <class Args>
  JAXDENSE_FORMULA TeamRow(const Args& args, const Teams& teams, BlockNumber block = {}) {
    const int64_t wanted =
        int64_t{block.Take(CeilDiv(args.rows, teams.per_block))} * teams.per_block + teams.index();
    group = block.rest();
    index = Min(wanted, args.rows - 1);
    offset = index * args.columns;
    columns = {0, wanted < args.rows ? args.columns : 0};
  }

  JAXDENSE_FORMULA View In(const Buffer& buffer) const { return buffer[group] + offset; }
};

template <auto kKernel, class Args>
void LaunchRows(const Args& args, cudaStream_t stream) {
  const Teams teams(args.columns);
  Launch<kKernel>(teams.GridOf(args.groups * CeilDiv(args.rows, teams.per_block)), stream, args,
                  teams);
}

}  // namespace jaxdense::cuda
