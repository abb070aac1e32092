// Everything that is known of a kernel before it runs: shapes, options and the plan.
//
// The kernels of this folder are compiled when a program is lowered, each for one `kSpec`, which
// jaxdense/_kernels/fused fills in. A small layer takes a few microseconds, and tests of shapes and
// options at run time would double that.
//
// Arrays [rows, pitch] have the layer's type, and rows that zeros fill up to 16 bytes. Those that
// are factors of a later product hold float32 already rounded to TF32. Results [blocks] have one
// entry for each block of threads, and the update combines them.
#pragma once

#include "ops/loss/op.h"
#include "ops/normalize/op.h"
#include "ops/recurrence/op.h"

namespace jaxdense {

JAXDENSE_INLINE constexpr int PitchOf(int columns) { return RoundUp(columns, 8); }

// An operand or a result, by its position among the call's buffers. It may be absent.
struct Slot {
  int index;
  DType dtype;
  int map;  // its place among the tensor maps, if the copy engine reads it

  JAXDENSE_INLINE constexpr explicit operator bool() const { return dtype != DType::kAbsent; }
};

// How a product is cut up; see tile_product.h.
struct Tiling {
  int rows, columns;  // of a block's tile
  int parts;          // of the depth, among the block's warps
  int stages;         // of the pipeline in shared memory
  int splits;         // of the depth, among blocks
  bool warpgroups;    // Hopper's wgmma, in place of mma.sync
  bool engine;        // Hopper's copy engine, TMA, in place of cp.async
};

// Which sums meet in a norm or a loss. Blocks that hold such sums form a cluster.
enum class Coupling { kNone, kRows, kColumns };

// How blocks and threads cover a layer's result; see tile.h.
struct Cover {
  int rows, columns;  // of a tile
  int quads;          // of columns that a thread owns
  int repeats;        // tiles that a block takes, one below the other: bands, of a product's tile
  Coupling coupling;
};

struct LayerSpec {
  int rows, columns, depth;
  Cover cover;

  // The sums are the product of `a` [rows, pitch of depth] and `w`, or else the total
  // of `sums` [sum_parts, rows, pitch].
  Slot a, w, sums;
  int sum_parts;
  bool transposes_w;
  bool a_is_raw;   // it is the network's input, which no kernel of ours has rounded
  Slot largest_a;  // [blocks], of a raw `a`

  // y = dropout(activation(norm(sums + bias) * norm_w + norm_b))
  Norm norm;
  Activation activation;
  double eps, coefficient, dropout;
  uint32_t stream;
  Slot bias, norm_w, norm_b;
  Slot mean, var;   // BatchNorm's. The forward pass writes them if the columns are coupled
  Slot seed, step;  // a step is folded into the seed
  Slot y;
  int y_pitch;
  bool y_is_factor;
  Slot z;           // [rows, pitch]: the sums, for the backward pass
  Slot statistics;  // [rows, 2]: a row norm's mean and inverse deviation

  // `Link` in jaxdense/_kernels/layers.py has these terms. Where a layer adds or keeps, its sums
  // and `z` include the bias and `skip`, and `direct` is the gradient that comes back to them by
  // `skip`.
  bool adds, keeps, gates;
  Slot skip, direct;  // [rows, pitch]
  // A gate multiplies y by `side` [rows, pitch]. With `twin_w` that is a result: a @ twin_w +
  // side_bias. On the way back, the twins' product is added to the sums.
  Slot side, side_bias, twin_a, twin_w;
  Slot dside, dside_bias;

  Slot dz;                       // [rows, pitch]
  Slot dbias, dnorm_w, dnorm_b;  // [blocks down, columns]
  Slot dw;                       // [blocks, depth, columns], in a narrow network
  // [blocks], of |y| or of |dz|. It is not finite if a vector's gradient or statistic may not be.
  Slot largest;

  LossKind loss;
  double label_smoothing, delta, loss_factor;
  Slot labels, targets, weights, dtotal;
  Slot losses;  // [blocks]
  // `counters` is a copy of `step` and the other two, which the update reads as it overwrites them.
  Slot skipped, loss_scale, counters;
};

enum class Action {
  kStep,         // the optimiser's step
  kDecayedStep,  // the same with L1, L2 and weight decay
  kAverage,      // w = momentum * w + (1 - momentum) * gradient, for a running statistic
  kStore,        // w = gradient, even in a skipped step
};

// An array `w` [rows, columns], and its gradient: a^T dz, or the total of `parts`.
struct Member {
  int rows, columns;
  Action action;
  float momentum;
  Slot w, moments;
  int64_t first_moment, moment_gap;  // where its moments start, and how far apart they are
  int first_block, blocks;
  Slot a, dz;
  bool a_is_raw;
  Slot parts;
  int part_count;
  int teams, repeats;  // see Parts in update.h
};

// Each block's largest magnitude in two factors. No element of their product exceeds the product of
// the maxima and the batch, so a step is known to be finite before any gradient is formed.
// Without `of_a`, `of_dz` bounds the parts of the gradients themselves.
struct Bound {
  Slot of_a, of_dz;
  int count_a, count_dz;
};

inline constexpr int kMaxMembers = 40;

struct UpdateSpec {
  int batch;
  int member_count, bound_count;
  Member members[kMaxMembers];
  Bound bounds[kMaxMembers + 1];
  int moment_count;
  bool nesterov;
  Slot settings, learning_rate, lr_scale, counters;
  Slot ema;    // with it, a member's running average follows its moments
  Slot limit;  // on gradients, if several optimisers must agree on one
  Slot clip_norm, squares;
  int square_count;
  bool only_measures;  // then `squares` [blocks] is the result
  // Only the launch that counts the step has these, and the last two only with a dynamic scale.
  Slot step, skipped, loss_scale, progress;
  float good_steps_to_double, largest_loss_scale;
};

// Several layers at once: [rows, inputs] to [rows, outputs], with no padding.
struct ChainSpec {
  Slot x, y;
  int slices, slice_columns;  // of the last layer: a block takes one slice of one row
  bool leaves_sums;           // then `y` is the last layer's product alone
  int layer_count;
  LayerSpec layers[17];
};

// Where a narrow network's layer keeps things, in bytes into shared memory.
struct Places {
  int w, bias, norm_w, norm_b, mean, var;
  int a, z, dbias, dnorm_w, dnorm_b;  // from the start of a warp's strip
};

// Some squares of a layer's weight gradient, and the team of warps that forms them.
struct Rectangle {
  int team, layer;
  int top, left, down, across;  // of the team's first warp
  int first_held;               // among the warp's squares
  // Rectangles that differ only in their team and place follow each other. The first has their
  // count.
  int of_its_kind;
};

inline constexpr int kMaxRectangles = 96;

// How narrow.h runs a `ChainSpec`. Without its `y`, it goes back: from `dy`, or else from the loss
// of `Spec::layer`. It also takes the step if `Spec::update` has members.
struct NarrowSpec {
  int rows;
  int row_warps;  // that carry rows
  int team;       // the warps that form a product together: 1, or the 4 of a warpgroup
  Slot dy, dx;
  int strips_at, strip_bytes;  // each of those has a strip of shared memory,
  int sums_at;                 // which ends with the sums for the vectors' gradients
  Places places[17];
  bool holds;  // the weights' gradients in registers. Else each tile adds to them in memory
  int held;    // the most squares that a warp has in registers
  bool holds_parameters;  // in registers, while a block steps them
  bool keeps_gradients;   // in shared memory for that step, in place of the weights and a strip
  int rectangle_count;
  Rectangle rectangles[kMaxRectangles];
};

// How a row-wise op goes over `Spec::layer`, which has its sizes and most options; see rows/team.h.
struct RowsSpec {
  Slot inputs[3], outputs[3];  // [rows, columns], with no padding
  int width;                   // the elements of a vector
  int team, cluster;           // a row's threads in each block, and the blocks of one strip
  int strips;                  // that a row is cut into; see rows/strips.h
  Slot mail;                   // [rows, 2, strips, 4], for the sums of strips in no cluster
  int slots;                   // a thread's vectors in a row
  int stages;                  // a team's rows in shared memory
  bool holds_columns;          // per-column operands and sums stay in registers
  bool keeps_row;              // in registers too, between its passes
  bool keeps_slopes;           // so does the gradient before a norm's activation and dropout
  int columns_at;              // in shared memory, if the operands get there by way of it
  bool descends;               // from the last rows, which the kernel before has left in cache
  bool spreads;                // a block's teams take rows that lie far apart; see rows/team.h
  bool log;
  bool adds_up;  // a loss gives a sum for each block, and not one for each row
  Slot first_row;
  Slot statistics;   // [rows, a few]: what one launch finds out about the rows, for a later one
  bool is_measured;  // a norm reads them, so any number of blocks can share a row, in no cluster
  // See rows/column_blocks.h.
  Slot scalings;  // [rows, 3], from a norm's forward pass
  int column_blocks, column_vectors, column_turns;
};

// A recurrent layer, with the operands of ops/recurrence/op.h; see recurrent/.
struct RecurrentSpec {
  int rows, steps, hidden;
  Cell cell;
  bool reverse;
  int cluster;
  int units, row_tiles;  // of a block, which takes eight rows for each tile
  int warps_deep;        // that share the depth of a step's product
  int held;              // fragments of the weights that a thread has in registers
  int staging_at;        // bytes into shared memory, after the other fragments
  Slot w, lengths, resets, kept, previous;
  Slot inputs, bias, h, c, y, final_h, final_c;
  Slot dy, dfinal_h, dfinal_c, dinputs, dproducts, dh, dc;
};

struct Spec {
  bool has_groups;
  int buffers, maps;
  int blocks;  // of one group
  int threads, shared_bytes;
  DType type;
  Tiling tiling;
  int column_sums_at, mail_at, of_warps_at, stage_barriers_at;  // bytes into shared memory
  LayerSpec layer;
  UpdateSpec update;
  ChainSpec chain;
  NarrowSpec narrow;
  RowsSpec rows;
  RecurrentSpec recurrent;
};

}  // namespace jaxdense
