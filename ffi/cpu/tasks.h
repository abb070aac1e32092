// How the kernels other than the product cut their work into items for the threads.
#pragma once

#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace jaxdense::JAXDENSE_TARGET {

// An item of this many elements takes a few microseconds, and its operands stay in the cache.
inline constexpr int64_t kItemElements = 16384;
// Where columns are independent, an item takes so many that its rows stay in the first-level cache.
inline constexpr int64_t kSegmentColumns = 1024;

struct Patch {
  int64_t group, part;
  Range rows, columns;
};

// A batch of matrices, cut into `parts` runs of rows and segments of `segment` columns.
struct Patches {
  int64_t groups, rows, columns, parts, segment;

  // Whole rows, in as many parts as suit the threads. For work that sums nothing across rows.
  template <class Args>
  static Patches OfRows(const Args& args, int64_t segment) {
    const int64_t rows_per_part = CeilDiv(kItemElements, Min(segment, args.columns));
    return {args.groups, args.rows, args.columns, CeilDiv(args.rows, rows_per_part), segment};
  }

  // `cost` is the number of instructions that one vector of elements takes.
  template <class Real, class Body>
  void ForEach(const Threads& threads, double cost, const Body& body) const {
    const int64_t segments = CeilDiv(columns, segment);
    const double vectors = double(groups) * rows * CeilDiv(columns, kLanes<Real>);
    ParallelFor(threads, groups * parts * segments, cost * vectors, [&](int64_t item) {
      const int64_t part = item / segments % parts;
      body(Patch{item / segments / parts, part, Part(rows, parts, part),
                 Slice(columns, segment, item % segments)});
    });
  }
};

// Calls body(group, row) for every row of `args`.
template <class Real, class Args, class Body>
void ForEachRow(const Threads& threads, const Args& args, double cost, const Body& body) {
  Patches::OfRows(args, args.columns)
      .template ForEach<Real>(threads, cost, [&](const Patch& patch) {
        for (int64_t row = patch.rows.begin; row < patch.rows.end; ++row) body(patch.group, row);
      });
}

// Calls body(group, range) on pieces of `size` elements in each group.
template <class Real, class Body>
void ForEachSpan(const Threads& threads, int64_t groups, int64_t size, double cost,
                 const Body& body) {
  Patches{groups, 1, size, 1, kItemElements}.ForEach<Real>(
      threads, cost, [&](const Patch& patch) { body(patch.group, patch.columns); });
}

// Calls body(group, member, part, range) on `parts` pieces of each of `count` arrays.
template <class Real, class SizeOf, class Body>
void ForEachListPart(const Threads& threads, int64_t groups, int count, int64_t parts, double cost,
                     const SizeOf& size_of, const Body& body) {
  double elements = 0;
  for (int member = 0; member < count; ++member) elements += size_of(member);
  ParallelFor(threads, groups * count * parts, cost * groups * elements / kLanes<Real>,
              [&](int64_t item) {
                const int member = item / parts % count;
                body(item / parts / count, member, item % parts,
                     Part(size_of(member), parts, item % parts, kItemElements / 4));
              });
}

}  // namespace jaxdense::JAXDENSE_TARGET
