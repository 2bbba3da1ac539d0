// The sum of squares, for a norm.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

template <class Source>
struct Squares : Sum {
  static constexpr const char* kName = "squares";
  using Columns = List<Read<Source>>;
  using Scalars = NoScalars;

  COREHOOKS_INLINE Squares(const Scalars&, float) {}

  template <class L>
  COREHOOKS_INLINE typename L::Floats apply(typename L::Floats* x) const {
    return x[0] * x[0];
  }
};

using SquaresKernels = List<Squares<float>, Squares<BFloat16>, Squares<Half>>;

}  // namespace
}  // namespace corehooks
