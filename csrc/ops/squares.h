// The sum of squares, for a norm.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

struct SquaresScalars {
  Scalar factor;  // Unscales first, as the square of a scaled gradient may overflow.

  static SquaresScalars from(Arguments& arguments) { return {arguments.scalar("factor")}; }
};

template <class Source>
struct Squares : Sum {
  static constexpr const char* kName = "squares";
  using Columns = List<Read<Source>>;
  using Scalars = SquaresScalars;
  float factor;

  COREHOOKS_INLINE Squares(const Scalars& scalars, const float*)
      : factor(value_of(scalars.factor)) {}

  template <class L>
  COREHOOKS_INLINE typename L::Floats apply(typename L::Floats* x) const {
    const auto value = x[0] * factor;
    return value * value;
  }
};

using SquaresKernels = List<Squares<float>, Squares<BFloat16>, Squares<Half>>;

}  // namespace
}  // namespace corehooks
