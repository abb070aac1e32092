// The choice of algorithm. Each platform adds implicit_gemm, Unfold and Fold.
#pragma once

#include "ops/conv/direct.h"
#include "ops/conv/winograd.h"

namespace jaxdense::JAXDENSE_TARGET {

void ImplicitGemm(const ConvArgs& args, Context context);
void ImplicitGemmFilter(const ConvFilterArgs& args, Context context);

void Run(const ConvArgs& args, Context context) {
  const ConvAlgorithm algorithm = args.conv.algorithm;
  if (algorithm == ConvAlgorithm::kImplicitGemm) return ImplicitGemm(args, context);
  if (algorithm == ConvAlgorithm::kGemm) return Gemm(args, context);
  WithReal(args.conv.real, [&](auto zero) {
    using Real = decltype(zero);
    algorithm == ConvAlgorithm::kDirect ? Direct<Real>(args, context)
                                        : Winograd<Real>(args, context);
  });
}

void Run(const ConvDataArgs& data, Context context) {
  const ConvArgs& args = data.as_forward;
  if (args.conv.algorithm != ConvAlgorithm::kGemm) return Run(args, context);
  WithReal(args.conv.real, [&](auto zero) { GemmData<decltype(zero)>(args, context); });
}

void Run(const ConvFilterArgs& args, Context context) {
  const ConvAlgorithm algorithm = args.conv.algorithm;
  if (algorithm == ConvAlgorithm::kImplicitGemm) return ImplicitGemmFilter(args, context);
  WithReal(args.conv.real, [&](auto zero) {
    using Real = decltype(zero);
    if (algorithm == ConvAlgorithm::kDirect) return DirectFilter<Real>(args, context);
    if (algorithm == ConvAlgorithm::kGemm) return GemmFilter<Real>(args, context);
    WinogradFilter<Real>(args, context);
  });
}

}  // namespace jaxdense::JAXDENSE_TARGET
