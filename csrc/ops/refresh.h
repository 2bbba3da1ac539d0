// Brings fp32 masters up to date with 16-bit parameters that something else has written, and
// averages them on the way.
#pragma once

#include "average.h"

namespace corehooks {
namespace {

// A master is stale where it no longer rounds to its parameter.
template <class L, class Parameter>
COREHOOKS_INLINE typename L::Floats refreshed(typename L::Floats master,
                                              typename L::Floats parameter) {
  return where(L::template round_to<Parameter>(master) == parameter, master, parameter);
}

template <int Count, class Parameter>
struct Refresh {
  static constexpr const char* kName = "refresh";
  using Columns = Join<List<Read<Parameter>, Amend<float>>, AverageColumns<Count>>;
  using Scalars = Averages<Count>;
  Scalars averages;

  COREHOOKS_INLINE Refresh(const Scalars& scalars, const float*) : averages(scalars) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    x[1] = refreshed<L, Parameter>(x[1], x[0]);
    averages.blend(x + 2, x[1]);
  }
};

using RefreshKernels = Join<List<Refresh<0, BFloat16>, Refresh<0, Half>>,
                            WithAverages<Refresh, BFloat16>, WithAverages<Refresh, Half>>;

}  // namespace
}  // namespace corehooks
