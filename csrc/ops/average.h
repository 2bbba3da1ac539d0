// Moves fp32 averages toward a source, which is read once for all of them.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

// The last columns of any op that averages what it has just read or computed.
template <int Count>
struct Averages {
  float weights[Count ? Count : 1];  // 1 - decay

  static Averages from(Arguments& arguments) {
    Averages result{};
    arguments.numbers("weights", result.weights, Count);
    return result;
  }

  template <class Floats>
  COREHOOKS_INLINE void blend(Floats* averages, Floats source) const {
    for (int k = 0; k < Count; ++k) {
      const Floats average = averages[k];
      // This form leaves constant weights unchanged bit for bit, negative zero included.
      const Floats mixed = average - weights[k] * (average - source);
      // An infinite average would turn into NaN, so it takes the source, as a mask needs.
      const Floats result = where(is_infinite(average), source, mixed);
      // Decays of 0 and 1 are exact, whatever the side that they leave out holds.
      const Floats moved =
          either(weights[k] == 1.0f, source, either(weights[k] == 0.0f, average, result));
      // A NaN would stay for good, also once the weights have got over it.
      averages[k] = where(source == source, moved, average);
    }
  }
};

template <int Count, class Source>
struct Average {
  static constexpr const char* kName = "average";
  using Columns = Join<List<Read<Source>>, AverageColumns<Count>>;
  using Scalars = Averages<Count>;
  Scalars averages;

  COREHOOKS_INLINE Average(const Scalars& scalars, const float*) : averages(scalars) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    averages.blend(x + 1, x[0]);
  }
};

using AverageKernels = Join<WithAverages<Average, float>, WithAverages<Average, BFloat16>,
                            WithAverages<Average, Half>>;

}  // namespace
}  // namespace corehooks
