// Adds 1 to step counts. It is an op of its own, as every block of a step reads the old count.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

struct Count {
  static constexpr const char* kName = "count";
  using Columns = List<Update<float>>;
  using Scalars = NoScalars;

  COREHOOKS_INLINE Count(const Scalars&, const float*) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    x[0] = x[0] + 1.0f;
  }
};

using CountKernels = List<Count>;

}  // namespace
}  // namespace corehooks
