// All that follows backward: scale the gradient, step AdamW, round into the parameter, average.
#pragma once

#include "../engine/stochastic.h"
#include "average.h"
#include "refresh.h"

namespace corehooks {
namespace {

template <int Count>
struct AdamWScalars {
  Scalar lr_factor;        // For a rate that only the device knows.
  Scalar gradient_factor;  // Unscales, clips and, to maximise, negates.
  // Formed in double: in fp32, 1 - 0.999 is off by 1e-5 of itself.
  float blend1, blend2, log_beta1, log_beta2;
  // A power of two near the root of blend2, and what is then left of blend2. Taken before the
  // square, it rounds nothing, and lets that overflow only if the moment would.
  float before_square, after_square;
  float eps;
  Averages<Count> averages;

  static AdamWScalars from(Arguments& arguments) {
    const double beta1 = arguments.number("beta1"), beta2 = arguments.number("beta2");
    const int half = std::ilogb(1 - beta2) / 2 - 1;
    return {arguments.scalar("lr_factor"),
            arguments.scalar("gradient_factor"),
            static_cast<float>(1 - beta1),
            static_cast<float>(1 - beta2),
            static_cast<float>(std::log(beta1)),
            static_cast<float>(std::log(beta2)),
            std::ldexp(1.0f, half),
            std::ldexp(static_cast<float>(1 - beta2), -2 * half),
            static_cast<float>(arguments.number("eps")),
            Averages<Count>::from(arguments)};
  }
};

// The maths of one step, which is in fp32 however its results are stored.
template <int Count>
struct AdamWStep {
  using Scalars = AdamWScalars<Count>;
  // So the rows of many parameter groups share a launch.
  static constexpr const char* kRowScalars[2] = {"lr", "weight_decay"};
  Scalars given;
  float gradient_factor, decay, step_size, inverse_root_bias2;

  // The count of steps is on the device, since the host does not know which were skipped.
  COREHOOKS_INLINE AdamWStep(const Scalars& scalars, float steps_done, const float* row_scalars)
      : given(scalars) {
    const float lr = row_scalars[0] * value_of(given.lr_factor), t = steps_done + 1;
    gradient_factor = value_of(given.gradient_factor);
    decay = lr * row_scalars[1];
    step_size = lr / -expm1f(t * given.log_beta1);
    inverse_root_bias2 = 1 / sqrtf(-expm1f(t * given.log_beta2));
  }

  template <class L, class Floats>
  COREHOOKS_INLINE void step(Floats raw_gradient, Floats& weight, Floats& mean,
                             Floats& square) const {
    const auto gradient = raw_gradient * gradient_factor;
    mean = (mean - given.blend1 * mean) + given.blend1 * gradient;
    const auto scaled = gradient * given.before_square;
    // One that has overflowed stays infinite, as torch's does, and does not turn into NaN.
    const auto kept = where(square == INFINITY, square, square - given.blend2 * square);
    square = kept + given.after_square * (scaled * scaled);
    const auto denominator = L::root(square) * inverse_root_bias2 + given.eps;
    const auto change = decay * weight + step_size * mean / denominator;
    weight = where(is_infinite(weight), weight, weight - change);
  }
};

// With fp32 state. An fp32 Parameter is its own master, and has no column besides.
template <int Count, class Gradient, class Parameter>
struct AdamW : AdamWStep<Count> {
  static constexpr bool kHasMaster = !std::is_same_v<Parameter, float>;
  static constexpr const char* kName = kHasMaster ? "adamw_with_masters" : "adamw";
  enum { kGradient, kSteps, kWeight, kMean, kSquare, kParameter };
  using Columns =
      Join<List<Read<Gradient>, PerRow, Update<float>, Update<float>, Update<float>>,
           std::conditional_t<kHasMaster, List<Update<Parameter>>, List<>>, AverageColumns<Count>>;

  COREHOOKS_INLINE AdamW(const AdamWScalars<Count>& scalars, const float* per_row)
      : AdamWStep<Count>(scalars, per_row[kSteps], per_row + Columns::kSize) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    if constexpr (kHasMaster) x[kWeight] = refreshed<L, Parameter>(x[kWeight], x[kParameter]);
    this->template step<L>(x[kGradient], x[kWeight], x[kMean], x[kSquare]);
    if constexpr (kHasMaster) x[kParameter] = x[kWeight];
    this->given.averages.blend(x + kParameter + kHasMaster, x[kWeight]);
  }
};

// With bf16 for the Moments, the Weight, or both. A Weight of the Parameter's type is that itself.
template <int Count, class Gradient, class Parameter, class Weight, class Moment>
struct StochasticAdamW : AdamWStep<Count>, Indexed {
  static constexpr bool kHasMaster = !std::is_same_v<Parameter, Weight>;
  static constexpr const char* kName =
      kHasMaster ? "stochastic_adamw_with_masters" : "stochastic_adamw";
  enum { kGradient, kSteps, kSeed, kWeight, kMean, kSquare, kParameter };
  using Columns =
      Join<List<Read<Gradient>, PerRow, PerRow, Rounded<Weight>, Rounded<Moment>, Rounded<Moment>>,
           std::conditional_t<kHasMaster, List<Update<Parameter>>, List<>>, AverageColumns<Count>>;
  StochasticRounding rounding;

  COREHOOKS_INLINE StochasticAdamW(const AdamWScalars<Count>& scalars, const float* per_row)
      : AdamWStep<Count>(scalars, per_row[kSteps], per_row + Columns::kSize),
        rounding(per_row[kSeed], per_row[kSteps]) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x, int64_t index) const {
    if constexpr (kHasMaster) x[kWeight] = refreshed<L, Parameter>(x[kWeight], x[kParameter]);
    this->template step<L>(x[kGradient], x[kWeight], x[kMean], x[kSquare]);
    if constexpr (kHasMaster) x[kParameter] = x[kWeight];
    const auto hash = rounding.template hash<L>(index);
    if constexpr (Rounded<Weight>::kTruncates) {
      x[kWeight] = StochasticRounding::add_noise<L, 0>(x[kWeight], hash);
      // The averages follow the weight as it will be stored.
      x[kWeight] = L::floats(L::bits(x[kWeight]) & 0xffff0000);
    }
    if constexpr (Rounded<Moment>::kTruncates) {
      x[kMean] = StochasticRounding::add_noise<L, 1>(x[kMean], hash);
      x[kSquare] = StochasticRounding::add_noise<L, 2>(x[kSquare], hash);
    }
    this->given.averages.blend(x + kParameter + kHasMaster, x[kWeight]);
  }
};

template <class Gradient, class Parameter>
using AdamWFor =
    Join<List<AdamW<0, Gradient, Parameter>>, WithAverages<AdamW, Gradient, Parameter>>;
using AdamWKernels = Join<AdamWFor<float, float>, AdamWFor<BFloat16, BFloat16>,
                          AdamWFor<float, BFloat16>, AdamWFor<Half, Half>, AdamWFor<float, Half>>;

// Fewer averages share these passes, as each kernel adds to the time of the CUDA build.
template <class Gradient, class Parameter, class Moment>
using WithoutMasters = List<StochasticAdamW<0, Gradient, Parameter, Parameter, Moment>,
                            StochasticAdamW<1, Gradient, Parameter, Parameter, Moment>,
                            StochasticAdamW<2, Gradient, Parameter, Parameter, Moment>>;
template <class Gradient, class Parameter>
using WithMasters = List<StochasticAdamW<0, Gradient, Parameter, float, BFloat16>,
                         StochasticAdamW<1, Gradient, Parameter, float, BFloat16>>;
using StochasticAdamWKernels =
    Join<WithoutMasters<float, float, BFloat16>, WithoutMasters<BFloat16, BFloat16, BFloat16>,
         WithoutMasters<float, BFloat16, BFloat16>, WithoutMasters<BFloat16, BFloat16, float>,
         WithoutMasters<float, BFloat16, float>, WithMasters<BFloat16, BFloat16>,
         WithMasters<float, BFloat16>, WithMasters<Half, Half>, WithMasters<float, Half>>;

}  // namespace
}  // namespace corehooks
