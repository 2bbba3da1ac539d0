// Stochastic rounding to bf16: a value goes to either neighbour, with the odds that leave its mean
// unchanged. So changes that are too small for bf16 still add up. ops/_stochastic.py is its twin.
//
// The random bits are a hash of a seed, a step, the element's index and the column. They need no
// state, and do not depend on how the work is split.
#pragma once

#include "op.h"

namespace corehooks {
namespace {

class StochasticRounding {
 public:
  // Both are whole numbers.
  COREHOOKS_INLINE StochasticRounding(float seed, float step)
      : key_(scramble(scramble(whole(seed) * kSpread + whole(step)) * kSpread)) {}

  // What the columns of the elements from `index` on share. Without kSpread, the noise of elements
  // at some distances would be alike.
  template <class L>
  COREHOOKS_INLINE typename L::Words hash(int64_t index) const {
    return scramble(L::sequence(static_cast<uint32_t>(index) * kSpread + key_, kSpread));
  }

  // Adds the noise after which cutting the lower half off is a stochastic rounding. A NaN must be
  // quiet, as all results of arithmetic are.
  template <class L, int Column>
  static COREHOOKS_INLINE typename L::Floats add_noise(typename L::Floats values,
                                                       typename L::Words hash) {
    constexpr uint32_t kForColumn[] = {0x735a2d97, 0x846ca68b, 0x2c1b3c6d};
    constexpr uint32_t kMultiplier = kForColumn[Column];
    // Without noise, a finite value cannot become infinite, nor a NaN a number.
    const auto noise = where(magnitude(values) < kLargest, hash * kMultiplier, typename L::Words{});
    // The sum carries into the upper half as often as the lower half is large.
    return L::floats(L::bits(values) + (noise >> 16));
  }

 private:
  static constexpr float kLargest = 0x1.fep127f;   // Of bf16.
  static constexpr uint32_t kSpread = 0x9e3779b9;  // 2^32 over the golden ratio.

  static COREHOOKS_INLINE uint32_t whole(float number) { return static_cast<int32_t>(number); }

  // One to one, so that the noise takes each of its values equally often.
  template <class Words>
  static COREHOOKS_INLINE Words scramble(Words bits) {
    bits = (bits ^ bits >> 16) * 0x21f0aaad;
    return bits ^ bits >> 15;
  }

  uint32_t key_;
};

}  // namespace
}  // namespace corehooks
