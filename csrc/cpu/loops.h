// What the loops of each instruction set share.
#pragma once

#include "../engine/lanes.h"
#include "../ops/all.h"
#include "launch.h"

namespace corehooks::cpu {
namespace {

constexpr int kBlock = 32;  // Elements in a cache line of the narrowest dtype.

template <class K>
COREHOOKS_INLINE K kernel_for(const Job& job, const CellsOf<K>& cells, int64_t row) {
  const auto& scalars = *static_cast<const typename K::Scalars*>(job.scalars);
  return cells.template kernel<K>(scalars, job.row_scalars, row);
}

// Each place in a block has a sum of its own, so any width of register adds in the same order.
template <class K>
COREHOOKS_INLINE float finish_sum(const K& kernel, const CellsOf<K>& cells, int64_t at, int64_t end,
                                  float* sums) {
  for (int i = 0; at + i < end; ++i) sums[i] += cells.template apply<OneLane>(kernel, at + i);
  for (int width = kBlock / 2; width; width /= 2) {
    for (int i = 0; i < width; ++i) sums[i] += sums[i + width];
  }
  return sums[0];
}

template <template <class> class Loops, class... K>
Loop loop_of(int kernel, List<K...>) {
  static constexpr Loop all[] = {{Loops<K>::run, K::Columns::kSize, kSums<K>}...};
  return all[kernel];
}

}  // namespace
}  // namespace corehooks::cpu
