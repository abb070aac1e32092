// The op `recurrence` in one launch. In each step a block multiplies all of h by its units' columns
// of w_hh, runs their cells, and sends their new h to every block of the cluster.
#pragma once

#include "fused/recurrent/resident.h"
#include "fused/rounds.h"

namespace jaxdense::cuda {

inline constexpr int kOutputs = kGates * kUnits, kAllUnits = kNet.cluster * kUnits;
using Weights = ResidentWeights<kOutputs, kAllUnits>;
using StateMail = Rounds<kNet.cluster, kOwnRows * Weights::kPitch>;

// The first step reads the box of the round before the first.
JAXDENSE_FORMULA const float* LoadFirstState(const Buffers& buffers) {
  for (int i = Thread(); i < kOwnRows * Weights::kPitch; i += kThreads) {
    const int row = FirstRow() + i / Weights::kPitch, unit = i % Weights::kPitch * kPerWord;
    const Word word = Word::LoadSome((buffers[kNet.h] + int64_t{row} * kHidden + unit).data,
                                     [&](int j) { return row < kNet.rows && unit + j < kHidden; });
    StateMail::Box(1)[i] = BitCast<float>(Rounded(word.Widened()));
    if (unit >= kAllUnits) StateMail::Box(0)[i] = 0;  // no block sends these
  }
  __syncthreads();
  return StateMail::Box(1);
}

JAXDENSE_FORMULA void SendState(const StateMail& mail, const Site& site, const Units& h) {
  const float own[] = {BitCast<float>(Rounded(h))};
  const int place = site.row * Weights::kPitch + (Rank() * kUnits + site.unit) / kPerWord;
  if constexpr (kNet.cluster == 1) return mail.Send(0, place, own);
  float four[4];
  JAXDENSE_FOR(i, 4) four[i] = __shfl_sync(~0u, own[0], Lane() / 4 * 4 + i);
  JAXDENSE_FOR(turn, CeilDiv(kNet.cluster, 4)) {
    const int rank = 4 * turn + Lane() % 4;
    if (rank < kNet.cluster) mail.Send(rank, place - Lane() % 4, four);
  }
}

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  static_assert(kNet.staging_at + 2 * kNet.warps_deep * kOwnRows * PairPitch(kOutputs) <=
                kSpec.mail_at);
  StateMail mail;
  const Weights weights(buffers[kNet.w], [](int output, int k) {
    const int unit = Rank() * kUnits + output % kUnits;
    return unit < kHidden && k < kHidden ? (k * kGates + output / kUnits) * kHidden + unit : -1;
  });
  struct {
    Units h, c, bias[kGates];
    int length;
    Word inputs[kGates];  // of the coming step
    uint8_t resets;
  } cells[kSitesEach] = {};
  const auto fetch = [&](int own, const Site& site, int step) {
    if (step >= kNet.steps) return;
    JAXDENSE_FOR(gate, kGates)
      cells[own].inputs[gate] = site.Load(kNet.inputs, site.Moment(TimeOf(step), kGates, gate));
    cells[own].resets = site.ResetAt(TimeOf(step));
    site.Prefetch(kNet.inputs, step + 2, kGates);
  };
  ForSites(buffers, [&](int own, const Site& site) {
    cells[own].h = site.Load(kNet.h, site.Line()).Widened();
    if (kNet.c) cells[own].c = site.Load(kNet.c, site.Line()).Widened();
    if (kNet.bias)
      JAXDENSE_FOR(g, kGates) cells[own].bias[g] = site.Load<DType::kF32>(kNet.bias, g).Widened();
    cells[own].length = site.Length();
    fetch(own, site, 0);
  });
  const float* state = LoadFirstState(buffers);
  mail.Open();

  float* const sums = Shared(kNet.staging_at);
#pragma unroll 1
  for (int step = 0; step < kNet.steps; ++step) {
    weights.Multiply(state, [&](int part, int row, int output, const float (&four)[4]) {
      StoreWhole(ViewOf(sums + PlaceOfSum<kOutputs>(part, row, output)),
                 Quad<float>{four[0], four[1], four[2], four[3]});
    });
    __syncthreads();
    ForSites(buffers, [&](int own, const Site& site) {
      auto& cell = cells[own];
      const int time = TimeOf(step);
      const bool is_padding = kNet.lengths && time >= cell.length;
      const bool resets = kNet.resets && cell.resets && !is_padding;
      if (resets) cell.h = cell.c = {};
      Units h = cell.h, c = cell.c, kept[kKept];
      JAXDENSE_FOR(i, kPerWord) {
        const auto input = [&](int gate) { return cell.inputs[gate].Widened()[i]; };
        const auto product = [&](int gate) {
          const int output = gate * kUnits + site.unit + i;
          float sum = sums[PlaceOfSum<kOutputs>(0, site.row, output)];
          JAXDENSE_FOR(part, kNet.warps_deep - 1)
            sum += sums[PlaceOfSum<kOutputs>(part + 1, site.row, output)];
          sum = resets ? 0 : sum;
          return kNet.bias ? sum + cell.bias[gate][i] : sum;
        };
        const auto keep = [&](int index, float value) {
          kept[index][i] = is_padding ? 0 : value;
          return value;
        };
        StepCell(kNet.cell, input, product, keep, h[i], c[i]);
        if (!site(i)) h[i] = 0;
      }
      const Units previous = cell.h;
      if (!is_padding) cell.h = Word::Of(h).Widened(), cell.c = c;
      SendState(mail, site, cell.h);  // first, since all blocks wait for it
      fetch(own, site, step + 1);
      site.Store(kNet.y, site.Moment(time), is_padding ? Units{} : cell.h);
      site.Store(kNet.previous, site.Moment(time), previous);
      JAXDENSE_FOR(index, kKept)
        site.Store<DType::kF32>(kNet.kept, site.Moment(time, kKept, index), kept[index]);
    });
    if (kNet.cluster > 1) __syncthreads();  // the sums have been read. A lone block's mail says so
    state = mail.Receive(kOwnRows * kAllUnits / kPerWord);
  }
  ForSites(buffers, [&](int own, const Site& site) {
    site.Store(kNet.final_h, site.Line(), cells[own].h);
    site.Store(kNet.final_c, site.Line(), cells[own].c);
  });
}

}  // namespace jaxdense::cuda
