// Has two tensors trade their values, bit for bit and with no memory to spare.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

struct Exchange {
  static constexpr const char* kName = "exchange";
  using Columns = List<Update<float>, Update<float>>;
  using Scalars = NoScalars;

  COREHOOKS_INLINE Exchange(const Scalars&, const float*) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    const auto first = x[0];
    x[0] = x[1];
    x[1] = first;
  }
};

using ExchangeKernels = List<Exchange>;

}  // namespace
}  // namespace corehooks
