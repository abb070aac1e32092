// Takes a part of the batch through the network, one tile of rows at a time. The tile's
// activations, the packed weights and the gradients' sums all stay in that core's cache.
#pragma once

#include "cpu/activate.h"
#include "cpu/factors.h"
#include "math/norm.h"
#include "ops/network/op.h"
#include "ops/normalize/cpu.h"

namespace jaxdense::JAXDENSE_TARGET {

// 96 rows make adding a tile's weight gradient to the sum a small share of forming it. Wide layers
// take fewer, so that a tile's activations stay near 256 KiB.
inline int64_t TileRowsOf(const Network& network) {
  if (network.measures) return network.rows;
  int64_t width = 0;
  for (int i = 0; i < network.count; ++i) width += network.layers[i].outputs;
  const int64_t fitting = (256 << 10) / (width * ByteWidth(network.real));
  return Min<int64_t>(96, Max<int64_t>(24, fitting / kTileRows * kTileRows));
}

// Whether a layer has no more than a bias and an activation, which need not know of rows.
inline bool IsPlain(const NormalizeOptions& after) {
  return after.norm == Norm::kNone && !after.norm_w && !after.norm_b && !after.dropout.seed;
}

// The tiles apply such a layer's activation themselves, in both directions.
inline bool IsPlainRelu(const NetworkLayer& layer) {
  return IsPlain(layer.after) && layer.after.activation.kind == Activation::kRelu &&
         !layer.is_on_stream() && !layer.gates;
}

inline bool AddsBiasInProduct(const NetworkLayer& layer) {
  return layer.after.bias && (IsPlain(layer.after) || layer.is_on_stream());
}

// What is left to do after the product.
inline NormalizeOptions RestOf(const NetworkLayer& layer) {
  NormalizeOptions rest = layer.after;
  if (AddsBiasInProduct(layer)) rest.bias = {};
  return rest;
}

template <class Real>
class Pass {
 public:
  // `gradients` says where each layer's weight gradient goes; null for inference.
  Pass(const Network& network, int64_t group, int64_t rows, Real* const* gradients)
      : network_(network), group_(group), keeps_panels_(rows > TileRowsOf(network)) {
    const int64_t tile = Min(rows, TileRowsOf(network));
    const int64_t size = Arrange(nullptr, tile, gradients);
    Arrange(Workspace<Real>(WorkspaceUse::kTask, size), tile, gradients);
    for (int i = 0; i < network.count; ++i) {
      const NetworkLayer& layer = network.layers[i];
      const Stage& stage = stages_[i];
      const Range in{0, layer.inputs}, out{0, layer.outputs};
      if (keeps_panels_) PackPanels(Weights(i, false).b, in, out, stage.panels[0]);
      if (keeps_panels_ && gradients && (SourceOf(i) >= 0 || network.dx))
        PackPanels(Weights(i, true).b, out, in, stage.panels[1]);
      if (layer.after.bias)
        CopyBlock({layer.after.bias[group], 0, false}, {0, 1}, out, stage.bias, 0);
      if (gradients) __builtin_memset(stage.sums, 0, kSumRows * stage.stride * sizeof(Real));
    }
  }

  // Returns the outputs, whose rows lie output_stride() apart.
  Real* Forward(Range rows) {
    for (int i = 0; i < network_.count; ++i) {
      const NetworkLayer& layer = network_.layers[i];
      const Stage& stage = stages_[i];
      const bool plain = IsPlain(layer.after), rectifies = IsPlainRelu(layer) && rows.size() > 1;
      MultiplyByWeights(i, false, rows.size(), InputOf(i, rows),
                        AddsBiasInProduct(layer) ? stage.bias : nullptr, stage.z, stage.stride,
                        {nullptr, rectifies});
      const int64_t size = rows.size() * stage.stride;
      if (layer.adds >= 0) Add(size, stages_[layer.adds].z, stage.z);
      if (layer.measures) Measure(layer, stage);
      if (!plain) {
        NormalizeRows<Real>(RestOf(layer), PatchOf(i, rows),
                            {ViewOf(stage.z), {}, {}, ViewOf(stage.y), stage.stride});
      } else if (layer.after.activation.kind != Activation::kIdentity && !rectifies) {
        ActivateRun<Real>(layer.after.activation, size, ViewOf(stage.z), ViewOf(stage.y));
      }
      if (layer.gates) Multiply(size, stage.y, stages_[i - 1].y, stage.result);
    }
    return stages_[network_.count - 1].result;
  }

  // Takes the outputs' gradient from output_gradient(), and adds to the sums.
  void Backward(Range rows, bool is_first) {
    int turn = 0;  // the gradients of a layer's result and of its input take two buffers in turn
    for (int i = network_.count - 1; i >= 0; --i) {
      const NetworkLayer& layer = network_.layers[i];
      const Stage& stage = stages_[i];
      Real* const dz = IsSide(i) ? stage.direct : gradients_[turn];
      BackToSums(i, rows, dz);
      const Rows<Real> x = InputOf(i, rows);
      const Factor of_x{x.data, x.row_stride, layer.inputs}, of_dz{dz, stage.stride, layer.outputs};
      const Factor& left = stage.dw_is_transposed ? of_dz : of_x;
      const Factor& right = stage.dw_is_transposed ? of_x : of_dz;
      MultiplyInCache<Real>(left.columns, right.columns, rows.size(),
                            {left.data, 1, left.stride, kTileRows}, {right.data, right.stride, 1},
                            is_first ? nullptr : stage.dw, stage.dw_stride, stage.dw,
                            stage.dw_stride);
      const int source = SourceOf(i);
      if (source < 0 && !network_.dx) continue;
      // A side adds to what its gate has left.
      Real* const dx = gradients_[IsSide(i) ? turn : turn ^= 1];
      const bool is_rectified = source >= 0 && IsPlainRelu(network_.layers[source]);
      MultiplyByWeights(i, true, rows.size(), RowsAt<Real>(dz, stage.stride),
                        IsSide(i) ? dx : nullptr, dx,
                        source < 0 ? InputStride() : stages_[source].stride,
                        {nullptr, false, is_rectified ? stages_[source].y : nullptr});
    }
    if (network_.dx) StoreInputGradient(rows, gradients_[turn]);
  }

  int64_t output_stride() const { return stages_[network_.count - 1].stride; }
  Real* output_gradient() const { return gradients_[0]; }

  // Copies layer i's summed weight gradient, or one of its column sums, without the padding.
  void StoreWeightGradient(int i, Real* to) const {
    const NetworkLayer& layer = network_.layers[i];
    const Stage& stage = stages_[i];
    for (int64_t row = 0; to != stage.dw && row < layer.inputs; ++row) {
      Real* const of_row = to + row * layer.outputs;
      if (!stage.dw_is_transposed) {
        Convert<Real>(ViewOf(stage.dw + row * stage.dw_stride), ViewOf(of_row), layer.outputs);
        continue;
      }
      for (int64_t j = 0; j < layer.outputs; ++j) of_row[j] = stage.dw[j * stage.dw_stride + row];
    }
  }
  void StoreColumnSum(int i, int which, Real* to) const {
    if (which == kBiasSum && AddsBiasInProduct(network_.layers[i])) which = kProductBiasSum;
    Convert<Real>(ViewOf(stages_[i].sums + which * stages_[i].stride), ViewOf(to),
                  network_.layers[i].outputs);
  }

 private:
  // BatchNorm needs the sum that a bias in the product leaves free.
  static constexpr int kProductBiasSum = kColumnSums, kSumRows = kColumnSums + 1;

  // Rows are padded to whole vectors. What the padding holds never reaches a real column.
  struct Stage {
    int64_t stride, dw_stride;
    Real* panels[2];  // of the weights and of their transpose
    Real *bias, *z, *y, *dw, *sums;
    Real* result;  // y, or in a gate y times its side
    Real* direct;  // the gradient that comes back from a residual's end, or from a gate to its side
    bool dw_is_transposed;
  };

  struct Factor {
    const Real* data;
    int64_t stride, columns;
  };

  // Places every buffer behind `memory`, and returns their size.
  int64_t Arrange(Real* memory, int64_t tile, Real* const* gradients) {
    const bool training = gradients;
    int64_t used = 0, widest = network_.dx ? InputStride() : 0;
    const auto take = [&](int64_t size) {
      Real* const place = memory ? memory + used : nullptr;
      used += RoundUp(size, kCacheLine / sizeof(Real));
      return place;
    };
    for (int i = 0; i < network_.count; ++i) {
      const NetworkLayer& layer = network_.layers[i];
      Stage& stage = stages_[i];
      // A stride of many lines would put a column in few cache sets.
      stage.stride = layer.outputs > 64 ? StripStride<Real>(layer.outputs)
                                        : RoundUp(layer.outputs, kLanes<Real>);
      widest = Max(widest, stage.stride);
      if (keeps_panels_)
        stage.panels[0] = take(layer.inputs * RoundUp(layer.outputs, kTileColumns<Real>));
      stage.bias = take(stage.stride);
      // The backward pass of a ReLU can read its result in place of its input.
      const bool is_bare =
          IsPlain(layer.after) && layer.after.activation.kind == Activation::kIdentity;
      const bool keeps_z = (training || layer.keeps) && !is_bare && !IsPlainRelu(layer);
      stage.y = take(tile * stage.stride);
      stage.result = layer.gates && training ? take(tile * stage.stride) : stage.y;
      stage.z = keeps_z ? take(tile * stage.stride) : stage.y;
      if (!training) continue;
      if (keeps_panels_ && (SourceOf(i) >= 0 || network_.dx))
        stage.panels[1] = take(layer.outputs * RoundUp(layer.inputs, kTileColumns<Real>));
      // A thin layer's outputs would fill few lanes. Tiles read whole vectors, which x may lack.
      stage.dw_is_transposed = 2 * layer.outputs <= Min<int64_t>(kLanes<Real>, layer.inputs) &&
                               (SourceOf(i) >= 0 || layer.inputs % kLanes<Real> == 0);
      const int64_t dw_rows = stage.dw_is_transposed ? layer.outputs : layer.inputs;
      stage.dw_stride =
          RoundUp(stage.dw_is_transposed ? layer.inputs : layer.outputs, kLanes<Real>);
      stage.dw = layer.outputs % kLanes<Real> == 0 ? gradients[i] : take(dw_rows * stage.dw_stride);
      stage.sums = take(kSumRows * stage.stride);
      if (layer.keeps || IsSide(i)) stage.direct = take(tile * stage.stride);
    }
    for (Real*& gradient : gradients_) gradient = take(training ? tile * widest : 0);
    return used;
  }

  int64_t InputStride() const { return RoundUp(network_.layers[0].inputs, kLanes<Real>); }

  // The layer whose result layer i reads, or -1 for x.
  int SourceOf(int i) const { return i - 1 - network_.layers[i].gates; }
  bool IsSide(int i) const { return i + 1 < network_.count && network_.layers[i + 1].gates; }

  static void Add(int64_t size, const Real* from, Real* to) {
    for (int64_t j = 0; j < size; j += kLanes<Real>) Store(to + j, Load(to + j) + Load(from + j));
  }

  static void Multiply(int64_t size, const Real* a, const Real* b, Real* to) {
    for (int64_t j = 0; j < size; j += kLanes<Real>) Store(to + j, Load(a + j) * Load(b + j));
  }

  // Turns the gradient of layer i's result into that of its sums.
  void BackToSums(int i, Range rows, Real* dz) const {
    const NetworkLayer& layer = network_.layers[i];
    const Stage& stage = stages_[i];
    const View z = ViewOf(stage.z), g = ViewOf(dz);
    const int64_t size = rows.size() * stage.stride;
    if (layer.gates) {
      Multiply(size, dz, stage.y, stages_[i - 1].direct);
      Multiply(size, dz, stages_[i - 1].y, dz);
    }
    const bool is_done = IsPlainRelu(layer) && i + 1 < network_.count && !IsSide(i);
    if (!IsPlain(layer.after)) {
      NormalizeRowsBackward<Real>(RestOf(layer), PatchOf(i, rows),
                                  {z, g, {}, g, {}, stage.stride, stage.sums, stage.stride});
      if (layer.measures) MeasureBackward(layer, stage, dz);
    } else if (layer.after.activation.kind != Activation::kIdentity && !is_done) {
      ActivateRunBackward<Real>(layer.after.activation, size, z, g, g);
    }
    if (layer.keeps) Add(size, stage.direct, dz);
    if (layer.adds >= 0) __builtin_memcpy(stages_[layer.adds].direct, dz, size * sizeof(Real));
    if (AddsBiasInProduct(layer)) {  // a row of ones times dz
      const Real one = 1;
      Real* const sums = stage.sums + kProductBiasSum * stage.stride;
      MultiplyInCache<Real>(1, layer.outputs, rows.size(), {&one, 0, 0, 0}, {dz, stage.stride, 1},
                            sums, 0, sums, 0);
    }
  }

  void StoreInputGradient(Range rows, const Real* dx) const {
    const int64_t width = network_.layers[0].inputs;
    for (int64_t row = 0; row < rows.size(); ++row) {
      Convert<Real>(ViewOf(dx + row * InputStride()),
                    network_.dx[group_] + (rows.begin + row) * width, width);
    }
  }

  MatrixFactors<Real> Weights(int i, bool transposed) const {
    const NetworkLayer& layer = network_.layers[i];
    return {{}, {layer.w[group_], layer.outputs, transposed}, layer.inputs};
  }

  // c = start + a w, or a w^T. A pass of a single tile packs each panel just before its only use.
  void MultiplyByWeights(int i, bool transposed, int64_t rows, Rows<Real> a, const Real* start,
                         Real* c, int64_t c_stride, TileExtras<Real> extras) const {
    const int64_t start_stride = start == c ? c_stride : 0;  // else it is a bias
    const NetworkLayer& layer = network_.layers[i];
    const int64_t k = transposed ? layer.outputs : layer.inputs;
    const int64_t n = transposed ? layer.inputs : layer.outputs;
    if (keeps_panels_) {
      const PanelsOfB<Real> b{stages_[i].panels[transposed], kTileColumns<Real>, k};
      return MultiplyInCache<Real>(rows, n, k, a, b, start, start_stride, c, c_stride, extras);
    }
    if (rows == 1 && !transposed && n % kLanes<Real> == 0) {
      return MultiplyInCache<Real>(1, n, k, a, {layer.w[group_].template as<Real>(), n, 1}, start,
                                   0, c, c_stride, extras);
    }
    const int64_t step = RoundUp(2 * kCacheLine / sizeof(Real), kTileColumns<Real>);
    Real* const panel = Workspace<Real>(WorkspaceUse::kProduct, k * step);
    for (int64_t first = 0; first < n; first += step) {
      const Range columns{first, Min(n, first + step)};
      const PanelsOfB<Real> b =
          Weights(i, transposed).LoadB({0, k}, columns, rows <= 2 * kTileRows, panel);
      MultiplyInCache<Real>(rows, columns.size(), k, a, b, start ? start + first : nullptr,
                            start_stride, c + first, c_stride, extras);
      if (extras.rectified) extras.rectified += step;
    }
  }

  // Calls body(column, count, load), where load(vector) reads an optional vector there.
  template <class Body>
  void ForColumns(const NetworkLayer& layer, const Body& body) const {
    ForVectors<Real>({0, layer.outputs}, [&](int64_t j, auto count) {
      body(j, count, [&](const Buffer& vector, Real otherwise = 0) {
        return vector ? Load<Real>(vector[group_], j, count) : Splat<Vec<Real>>(otherwise);
      });
    });
  }

  void Measure(const NetworkLayer& layer, const Stage& stage) const {
    ForColumns(layer, [&](int64_t j, auto count, const auto& load) {
      Statistics<Vec<Real>> all{};
      for (int64_t row = 0; row < network_.rows; ++row)
        all.Merge({1, Load(stage.z + row * stage.stride + j), Vec<Real>{}});
      Store(layer.after.mean[group_], j, all.mean + load(RestOf(layer).bias), count);
      Store(layer.after.var[group_], j, all.squares / Real(network_.rows), count);
    });
  }

  // Adds what reaches z through the statistics.
  void MeasureBackward(const NetworkLayer& layer, const Stage& stage, Real* dz) const {
    const NormalizeOptions after = RestOf(layer);
    ForColumns(layer, [&](int64_t j, auto, const auto& load) {
      Real* const dbias = stage.sums + kBiasSum * stage.stride + j;
      const Vec<Real> dnorm_w = Load(stage.sums + kNormWSum * stage.stride + j);
      const Vec<Real> dvar =
          VarianceGradient(dnorm_w, load(after.norm_w, 1), load(after.var), after.eps);
      const Vec<Real> dmean = -Load(dbias), centre = load(after.mean) - load(after.bias);
      for (int64_t at = j; at < network_.rows * stage.stride; at += stage.stride) {
        Store(dz + at, StatisticsBackward(Load(dz + at), Load(stage.z + at) - centre, dmean, dvar,
                                          Real(1) / network_.rows));
      }
      Store(dbias, Vec<Real>{});  // the mean cancels a bias
    });
  }

  Rows<Real> InputOf(int i, Range rows) const {
    if (const int source = SourceOf(i); source >= 0)
      return RowsAt<Real>(stages_[source].result, stages_[source].stride);
    const int64_t width = network_.layers[0].inputs;
    return RowsAt<Real>(network_.x[group_].template as<Real>() + rows.begin * width, width);
  }

  Patch PatchOf(int i, Range rows) const {
    return {group_, 0, rows, {0, network_.layers[i].outputs}};
  }

  const Network& network_;
  int64_t group_;
  bool keeps_panels_;
  Stage stages_[kMaxLayers];
  Real* gradients_[2] = {};
};

}  // namespace jaxdense::JAXDENSE_TARGET
