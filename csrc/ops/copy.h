// Copies, also into another dtype, and averages the source on the way.
#pragma once

#include "average.h"

namespace corehooks {
namespace {

template <int Count, class Source, class Target>
struct Copy {
  static constexpr const char* kName = "copy";
  using Columns = Join<List<Read<Source>, Write<Target>>, AverageColumns<Count>>;
  using Scalars = Averages<Count>;
  Scalars averages;

  COREHOOKS_INLINE Copy(const Scalars& scalars, const float*) : averages(scalars) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    x[1] = x[0];
    averages.blend(x + 2, x[0]);
  }
};

// Between tensors of one dtype, bit for bit. Widening a bf16 and truncating it changes nothing.
template <class Word>
struct Clone : Bitwise {
  static constexpr const char* kName = "copy";
  using Columns = List<Read<Word>, Column<Word, Access::kWrite, std::is_same_v<Word, BFloat16>>>;
  using Scalars = NoScalars;

  COREHOOKS_INLINE Clone(const Scalars&, const float*) {}

  template <class L>
  COREHOOKS_INLINE void apply(typename L::Floats* x) const {
    x[1] = x[0];
  }
};

using CopyKernels = Join<List<Clone<float>, Clone<BFloat16>, Copy<0, float, BFloat16>,
                              Copy<0, float, Half>, Copy<0, BFloat16, float>, Copy<0, Half, float>>,
                         WithAverages<Copy, float, float>, WithAverages<Copy, float, BFloat16>,
                         WithAverages<Copy, float, Half>>;

}  // namespace
}  // namespace corehooks
