// Brings fp32 masters up to date with 16-bit parameters that something else has written.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

// A master is stale where it no longer rounds to its parameter.
template <class L, class Parameter>
COREHOOKS_INLINE typename L::Floats refreshed(typename L::Floats master,
                                              typename L::Floats parameter) {
  return where(L::template round_to<Parameter>(master) == parameter, master, parameter);
}

template <class Parameter>
struct Refresh {
  static constexpr const char* kName = "refresh";
  using Columns = List<Read<Parameter>, Amend<float>>;
  using Scalars = NoScalars;

  COREHOOKS_INLINE Refresh(const Scalars&, const float*) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    x[1] = refreshed<L, Parameter>(x[1], x[0]);
  }
};

using RefreshKernels = List<Refresh<BFloat16>, Refresh<Half>>;

}  // namespace
}  // namespace corehooks
