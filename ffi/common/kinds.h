// The activations and the losses. Their enumerations, names and switches are all made from these
// tables, and a test holds them to those of jaxdense/_kernels. The formulas are expanded in
// math/activation.h and math/loss.h, whose functions they may call, for a number or a vector `V`.
#pragma once

// clang-format off
// ENTRY(enumerator, name, value at x, gradient at x given that at the value, dy)
// `coefficient` is the leaky ReLU's negative slope, or the sine's frequency.
#define JAXDENSE_ACTIVATIONS(ENTRY)                                                            \
  ENTRY(kIdentity, "identity", x, dy)                                                          \
  ENTRY(kRelu, "relu", x < 0 ? V{} : x, x > 0 ? dy : V{})                                      \
  ENTRY(kLeakyRelu, "leaky_relu", x >= 0 ? x : x * coefficient, x >= 0 ? dy : dy * coefficient) \
  ENTRY(kSigmoid, "sigmoid", Sigmoid(x).value, Sigmoid(x).slope * dy)                          \
  ENTRY(kTanh, "tanh", Tanh(x), TanhSlope(x) * dy)                                             \
  ENTRY(kSilu, "silu", Silu(x).value, Silu(x).slope * dy)                                      \
  ENTRY(kMish, "mish", Mish(x).value, Mish(x).slope * dy)                                      \
  ENTRY(kGelu, "gelu", Gelu(x).value, Gelu(x).slope * dy)                                      \
  ENTRY(kSoftplus, "softplus", (x < 0 ? V{} : x) + Log1p(Exp(-Abs(x))), Sigmoid(x).value * dy) \
  ENTRY(kElu, "elu", x > 0 ? x : Expm1(x > 0 ? V{} : x), Exp(x > 0 ? V{} : x) * dy)            \
  ENTRY(kExp, "exp", ExpOfAny(x), ExpOfAny(x) * dy)                                            \
  ENTRY(kGeluExact, "gelu_exact", ExactGelu(x).value, ExactGelu(x).slope * dy)                 \
  ENTRY(kSquaredRelu, "squared_relu", x < 0 ? V{} : x * x, x < 0 ? V{} : 2 * x * dy)           \
  ENTRY(kSine, "sine", Sin(coefficient * x), coefficient * Cos(coefficient * x) * dy)

// The losses that are a mean over features. Cross-entropy needs a whole row, and stands apart.
// ENTRY(enumerator, name, term for one output and its target, derivative of that term)
// `gap` is the output less the target.
#define JAXDENSE_ELEMENT_LOSSES(ENTRY)                                                         \
  ENTRY(kBinaryCrossEntropy, "binary_cross_entropy", BinaryCrossEntropy(output, target).value, \
        BinaryCrossEntropy(output, target).slope)                                              \
  ENTRY(kMse, "mse", gap * gap, 2 * gap)                                                       \
  ENTRY(kMae, "mae", Abs(gap), gap > 0 ? Splat<V>(1) : gap < 0 ? Splat<V>(-1) : gap)           \
  ENTRY(kHuber, "huber", Huber(gap, delta).value, Huber(gap, delta).slope)                     \
  ENTRY(kRelativeMse, "relative_mse", gap * Relative(gap, output), 2 * Relative(gap, output))
// clang-format on

#define JAXDENSE_ENUMERATOR(enumerator, ...) enumerator,
#define JAXDENSE_NAME(enumerator, name, ...) name,
#define JAXDENSE_ACTIVATION_NAMES JAXDENSE_ACTIVATIONS(JAXDENSE_NAME)
#define JAXDENSE_LOSS_NAMES "cross_entropy", JAXDENSE_ELEMENT_LOSSES(JAXDENSE_NAME)

namespace jaxdense {

enum class Activation : int { JAXDENSE_ACTIVATIONS(JAXDENSE_ENUMERATOR) };
enum class LossKind : int { kCrossEntropy, JAXDENSE_ELEMENT_LOSSES(JAXDENSE_ENUMERATOR) };

}  // namespace jaxdense
