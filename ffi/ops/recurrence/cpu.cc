// The weights are packed once for the whole sequence. `persistent` gives each task some rows for
// all steps; `standard` shares each step among the threads by units, which also serves a single
// row.
#include "cpu/factors.h"
#include "ops/recurrence/cells.h"

namespace jaxdense::JAXDENSE_TARGET {
namespace {

// Calls visit(sequence, planes) for each array [rows, steps, planes, hidden] that a step touches.
template <class Visit>
void ForEachSequence(const RecurrenceArgs& args, const Visit& visit) {
  const Recurrence& r = args.r;
  visit(args.inputs, r.gates()), visit(r.kept, r.kept_count());
  visit(args.y, 1), visit(r.previous, 1);
}

template <class Visit>
void ForEachSequence(const RecurrenceBackwardArgs& args, const Visit& visit) {
  const Recurrence& r = args.r;
  visit(args.dy, 1), visit(r.kept, r.kept_count()), visit(args.dinputs, r.gates());
  if (r.cell == Cell::kGru) visit(r.previous, 1);
}

template <class Real, template <class> class StepOf>
class Sequence {
 public:
  using Step = StepOf<Real>;
  // A block of units is one panel for each gate; it stays in the first-level cache for all rows.
  static constexpr int64_t kUnits = kTileColumns<Real>;

  explicit Sequence(const typename Step::Args& args)
      : args_(args),
        r_(args.r),
        gates_(Step::kBackward ? 1 : r_.gates()),
        depth_(r_.gates() / gates_ * r_.hidden),
        blocks_(CeilDiv(r_.hidden, kUnits)),
        packed_groups_(r_.w.count > 1 ? r_.groups : 1),
        panels_(Workspace<Real>(WorkspaceUse::kShared,
                                packed_groups_ * blocks_ * gates_ * depth_ * kUnits)) {}

  void Run(const Threads& threads) const {
    const double weights = double(blocks_) * gates_ * depth_ * kTileVectors;
    ParallelFor(threads, packed_groups_ * blocks_, 4 * weights * packed_groups_,
                [&](int64_t item) { Pack(item / blocks_, item % blocks_); });
    const double cost = weights * r_.groups * (r_.rows + 4);
    const int64_t steps = Step::Count(r_);
    if (r_.persistent) {
      // Few, large tasks: each reads all weights at every step.
      const int64_t parts = Max(CeilDiv(r_.rows, kStripRows),
                                Min(r_.rows, CeilDiv(threads.For(cost * steps), r_.groups)));
      return ParallelFor(threads, r_.groups * parts, cost * steps, [&](int64_t item) {
        for (int64_t step = 0; step < steps; ++step)
          Advance(item / parts, step, Part(r_.rows, parts, item % parts), {0, blocks_});
      });
    }
    const int64_t down = CeilDiv(r_.rows, kStripRows);
    const int64_t across = Min<int64_t>(blocks_, threads.For(cost));
    for (int64_t step = 0; step < steps; ++step) {
      ParallelFor(threads, r_.groups * down * across, cost, [&](int64_t item) {
        Advance(item / across / down, step, Part(r_.rows, down, item / across % down),
                Part(blocks_, across, item % across));
      });
    }
  }

 private:
  Real* PanelOf(int64_t group, int64_t block, int gate) const {
    return panels_ + ((group % packed_groups_ * blocks_ + block) * gates_ + gate) * depth_ * kUnits;
  }

  void Pack(int64_t group, int64_t block) const {
    for (int gate = 0; gate < gates_; ++gate) {
      const Matrix w{r_.w[group] + gate * r_.hidden, r_.gates() * r_.hidden, Step::kBackward};
      PackPanels(w, {0, depth_}, Slice(r_.hidden, kUnits, block), PanelOf(group, block, gate));
    }
  }

  // Each row's part of a step lies far from the next row's, where no hardware would look for it.
  void QueueSequences(int64_t group, int64_t index, Range rows, Range units,
                      Prefetcher& queue) const {
    const int64_t time = r_.TimeOf(Step::kBackward ? r_.steps - 1 - index : index);
    ForEachSequence(args_, [&](const Buffer& sequence, int planes) {
      for (int plane = 0; sequence && plane < planes; ++plane) {
        queue.Add({sequence[group] + (time * planes + plane) * r_.hidden,
                   r_.steps * planes * r_.hidden, rows, units});
      }
    });
  }

  // One step for at most kStripRows rows and some blocks of units.
  void Advance(int64_t group, int64_t index, Range rows, Range blocks) const {
    if (rows.size() == 0 || blocks.size() == 0) return;
    const Step step(args_, group, index);
    const int64_t left_stride = StripStride<Real>(depth_), width = blocks.size() * kUnits;
    const int64_t stride = StripStride<Real>(gates_ * width);
    Real* const left =
        Workspace<Real>(WorkspaceUse::kProduct, rows.size() * (left_stride + stride));
    Real* const sums = left + rows.size() * left_stride;
    CopyBlock({step.left, step.left_stride, false}, rows, {0, step.depth}, left, left_stride);
    const Range units{blocks.begin * kUnits, Min(r_.hidden, blocks.end * kUnits)};
    Prefetcher queue;
    if (rows.size() > 1 && index < r_.steps) QueueSequences(group, index, rows, units, queue);
    Prefetcher* const prefetcher =
        queue.Start(blocks.size() * gates_ * CeilDiv(rows.size(), kTileRows) * step.depth);
    // Every other step runs backwards, and so starts with the weights that are still in the cache.
    for (int64_t i = 0; i < blocks.size() * gates_; ++i) {
      const int64_t panel = index % 2 ? blocks.size() * gates_ - 1 - i : i;
      const int64_t block = panel / gates_;
      const int64_t gate = panel % gates_;
      MultiplyInCache<Real>(rows.size(), Slice(r_.hidden, kUnits, blocks.begin + block).size(),
                            step.depth, RowsAt<Real>(left, left_stride),
                            {PanelOf(group, blocks.begin + block, gate), kUnits, 0}, nullptr, 0,
                            sums + gate * width + block * kUnits, stride, {prefetcher});
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      step.Finish(row, {units}, ViewOf(sums) + ((row - rows.begin) * stride - units.begin), width);
    }
  }

  const typename Step::Args& args_;
  const Recurrence& r_;
  const int64_t gates_, depth_, blocks_, packed_groups_;
  Real* const panels_;
};

}  // namespace

void Run(const RecurrenceArgs& args, const Threads& threads) {
  WithReal(args.r.real,
           [&](auto zero) { Sequence<decltype(zero), ForwardStep>(args).Run(threads); });
}

void Run(const RecurrenceBackwardArgs& args, const Threads& threads) {
  WithReal(args.r.real,
           [&](auto zero) { Sequence<decltype(zero), BackwardStep>(args).Run(threads); });
}

}  // namespace jaxdense::JAXDENSE_TARGET
