// The op `recurrence_backward` in one launch. In each step a block takes its units' cells back, and
// multiplies their gates' gradients by the same share of w_hh as in the forward pass. That gives a
// part of every unit's dh, which it sends to the unit's block.
#pragma once

#include "fused/recurrent/resident.h"
#include "fused/rounds.h"

namespace jaxdense::cuda {

inline constexpr int kParts = kNet.cluster * kNet.warps_deep;
using Weights = ResidentWeights<kNet.cluster * kUnits, kGates * kUnits>;

JAXDENSE_FORMULA void Run(const Buffers& buffers) {
  // Two factors take turns, since a warp may still be reading one when the next step begins.
  constexpr int kFactorWords = kOwnRows * Weights::kPitch;
  static_assert(kNet.staging_at + 2 * 4 * kFactorWords <= kSpec.mail_at);
  uint32_t* const factors = Shared<uint32_t>(kNet.staging_at);
  Rounds<kNet.cluster, kParts * kOwnRows / 2 * PairPitch(kUnits)> mail;
  const Weights weights(buffers[kNet.w], [](int output, int k) {
    const int unit = Rank() * kUnits + k % kUnits;
    return unit < kHidden && output < kHidden ? (output * kGates + k / kUnits) * kHidden + unit
                                              : -1;
  });
  struct {
    Units dh, dc;
    int length;
    Packed<DType::kF32, kPerWord> kept[kKept];  // of the coming step
    Word dy, previous;
    uint8_t resets;
    bool takes_product;  // not after padding or a reset
  } cells[kSitesEach] = {};
  const auto fetch = [&](int own, const Site& site, int step) {
    if (step < 0) return;
    const int time = TimeOf(step);
    JAXDENSE_FOR(index, kKept)
      cells[own].kept[index] = site.Load<DType::kF32>(kNet.kept, site.Moment(time, kKept, index));
    cells[own].dy = site.Load(kNet.dy, site.Moment(time));
    if (kNet.previous) cells[own].previous = site.Load(kNet.previous, site.Moment(time));
    cells[own].resets = site.ResetAt(time);
    site.Prefetch(kNet.kept, step - 2, kKept), site.Prefetch(kNet.dy, step - 2, 1);
    if (kNet.previous) site.Prefetch(kNet.previous, step - 2, 1);
  };
  ForSites(buffers, [&](int own, const Site& site) {
    cells[own].dh = site.Load(kNet.dfinal_h, site.Line()).Widened();
    if (kNet.dfinal_c) cells[own].dc = site.Load(kNet.dfinal_c, site.Line()).Widened();
    cells[own].length = site.Length();
    fetch(own, site, kNet.steps - 1);
  });
  for (int i = Thread(); i < 2 * kFactorWords; i += kThreads) factors[i] = 0;
  __syncthreads();
  mail.Open();

#pragma unroll 1
  for (int step = kNet.steps - 1; step >= 0; --step) {
    uint32_t* const factor = factors + step % 2 * kFactorWords;
    ForSites(buffers, [&](int own, const Site& site) {
      auto& cell = cells[own];
      const int time = TimeOf(step);
      const bool is_padding = kNet.lengths && time >= cell.length;
      const bool resets = kNet.resets && cell.resets;
      Units dinputs[kGates], dproducts[kGates];
      JAXDENSE_FOR(i, kPerWord) {
        const auto kept = [&](int index) { return cell.kept[index].Widened()[i]; };
        const auto emit = [&](int gate, float of_input, float of_product) {
          dinputs[gate][i] = is_padding ? 0 : of_input;
          dproducts[gate][i] = is_padding || !site(i) ? 0 : of_product;
        };
        float dh = cell.dh[i] + cell.dy.Widened()[i], dc = cell.dc[i];
        StepCellBackward(kNet.cell, kept, [&] { return cell.previous.Widened()[i]; }, emit, dh, dc);
        if (!is_padding) cell.dh[i] = resets ? 0 : dh, cell.dc[i] = resets ? 0 : dc;
      }
      cell.takes_product = !is_padding && !resets;
      JAXDENSE_FOR(gate, kGates) {
        const int word = (gate * kUnits + site.unit) / kPerWord;
        factor[site.row * Weights::kPitch + word] = Rounded(dproducts[gate]);
      }
      fetch(own, site, step - 1);
      JAXDENSE_FOR(gate, kGates) {
        site.Store(kNet.dinputs, site.Moment(time, kGates, gate), dinputs[gate]);
        site.Store(kNet.dproducts, site.Moment(time, kGates, gate), dproducts[gate]);
      }
    });
    __syncthreads();
    weights.Multiply(factor, [&](int part, int row, int output, const float (&four)[4]) {
      const int place = PlaceOfSum<kUnits>(Rank() * kNet.warps_deep + part, row, output % kUnits);
      mail.Send(output / kUnits, place, four);
    });
    const float* const parts = mail.Receive(kParts * kOwnRows * kUnits);
    ForSites(buffers, [&](int own, const Site& site) {
      JAXDENSE_FOR(i, kPerWord) {
        float sum = cells[own].dh[i];
        JAXDENSE_FOR(part, kParts) sum += parts[PlaceOfSum<kUnits>(part, site.row, site.unit + i)];
        if (cells[own].takes_product) cells[own].dh[i] = sum;
      }
    });
  }
  ForSites(buffers, [&](int own, const Site& site) {
    site.Store(kNet.dh, site.Line(), cells[own].dh);
    site.Store(kNet.dc, site.Line(), cells[own].dc);
  });
}

}  // namespace jaxdense::cuda
