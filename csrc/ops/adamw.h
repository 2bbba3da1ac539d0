// All that follows backward: scale the gradient, step AdamW, round into the parameter, average.
#pragma once

#include "average.h"
#include "refresh.h"

namespace corehooks {
namespace {

template <int Count>
struct AdamWScalars {
  Scalar lr;
  Scalar gradient_factor;  // Unscales, clips and, to maximise, negates.
  // Formed in double: in fp32, 1 - 0.999 is off by 1e-5 of itself.
  float blend1, blend2, log_beta1, log_beta2;
  // A power of two near the root of blend2, and what is then left of blend2. Taken before the
  // square, it rounds nothing, and lets that overflow only if the moment would.
  float before_square, after_square;
  float eps, weight_decay;
  Averages<Count> averages;

  static AdamWScalars from(Arguments& arguments) {
    const double beta1 = arguments.number("beta1"), beta2 = arguments.number("beta2");
    const int half = std::ilogb(1 - beta2) / 2 - 1;
    return {arguments.scalar("lr"),
            arguments.scalar("gradient_factor"),
            static_cast<float>(1 - beta1),
            static_cast<float>(1 - beta2),
            static_cast<float>(std::log(beta1)),
            static_cast<float>(std::log(beta2)),
            std::ldexp(1.0f, half),
            std::ldexp(static_cast<float>(1 - beta2), -2 * half),
            static_cast<float>(arguments.number("eps")),
            static_cast<float>(arguments.number("weight_decay")),
            Averages<Count>::from(arguments)};
  }
};

// An fp32 Parameter is its own master, and has no column besides.
template <int Count, class Gradient, class Parameter>
struct AdamW {
  static constexpr bool kHasMaster = !std::is_same_v<Parameter, float>;
  static constexpr const char* kName = kHasMaster ? "adamw_with_masters" : "adamw";
  enum { kGradient, kSteps, kWeight, kMean, kSquare, kParameter };
  using Columns =
      Join<List<Read<Gradient>, PerRow, Update<float>, Update<float>, Update<float>>,
           std::conditional_t<kHasMaster, List<Update<Parameter>>, List<>>, AverageColumns<Count>>;
  using Scalars = AdamWScalars<Count>;
  Scalars given;
  float gradient_factor, decay, step_size, inverse_root_bias2;

  // The count of steps is on the device, since the host does not know which were skipped.
  COREHOOKS_INLINE AdamW(const Scalars& scalars, float steps_done) : given(scalars) {
    const float lr = value_of(given.lr), t = steps_done + 1;
    gradient_factor = value_of(given.gradient_factor);
    decay = lr * given.weight_decay;
    step_size = lr / -expm1f(t * given.log_beta1);
    inverse_root_bias2 = 1 / sqrtf(-expm1f(t * given.log_beta2));
  }

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    auto weight = x[kWeight];
    if constexpr (kHasMaster) weight = refreshed<L, Parameter>(weight, x[kParameter]);
    const auto gradient = x[kGradient] * gradient_factor;
    x[kMean] = (x[kMean] - given.blend1 * x[kMean]) + given.blend1 * gradient;
    const auto scaled = gradient * given.before_square;
    // One that has overflowed stays infinite, as torch's does, and does not turn into NaN.
    const auto kept = x[kSquare] == INFINITY ? x[kSquare] : x[kSquare] - given.blend2 * x[kSquare];
    x[kSquare] = kept + given.after_square * (scaled * scaled);
    const auto denominator = L::root(x[kSquare]) * inverse_root_bias2 + given.eps;
    const auto change = decay * weight + step_size * x[kMean] / denominator;
    x[kWeight] = is_infinite(weight) ? weight : weight - change;
    if constexpr (kHasMaster) x[kParameter] = x[kWeight];
    given.averages.blend(x + kParameter + kHasMaster, x[kWeight]);
  }
};

template <class Gradient, class Parameter>
using AdamWFor =
    Join<List<AdamW<0, Gradient, Parameter>>, WithAverages<AdamW, Gradient, Parameter>>;
using AdamWKernels = Join<AdamWFor<float, float>, AdamWFor<BFloat16, BFloat16>,
                          AdamWFor<float, BFloat16>, AdamWFor<Half, Half>, AdamWFor<float, Half>>;

}  // namespace
}  // namespace corehooks
