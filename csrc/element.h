// The element maths, the same on both devices.
//
// Each operation rounds on its own (the build turns contraction into FMA off), so that every
// backend, the reference too, gives the same bits. Memory is the limit, so this costs nothing.
#pragma once

#include <cmath>

#include "job.h"

namespace corehooks {
// Internal linkage: the AVX2 build of this code must never be linked into the portable one.
namespace {

// Floats is a float or a SIMD register of them.
template <class Floats>
COREHOOKS_INLINE Floats blend(Floats average, Floats source, float weight) {
  // This form leaves constant weights unchanged bit for bit, negative zero included.
  const Floats mixed = average - weight * (average - source);
  // An infinite average would turn into NaN, so it takes the source, as an attention mask needs.
  const Floats result = (average == INFINITY) | (average == -INFINITY) ? source : mixed;
  // Decays of 0 and 1 are exact, whatever the side that they leave out holds.
  return weight == 1.0f ? source : weight == 0.0f ? average : result;
}

// A master is stale where something else wrote to the parameter that it rounds to.
template <class Floats>
COREHOOKS_INLINE Floats refresh(Floats master, Floats rounded_master, Floats parameter) {
  return rounded_master == parameter ? master : parameter;
}

// Lanes says how a device loads, converts and stores some adjacent elements; this is one at a time.
struct OneLane {
  template <class T>
  static COREHOOKS_INLINE float load(const T* from) {
    return static_cast<float>(*from);
  }
  template <class T>
  static COREHOOKS_INLINE void store_copy(T* to, float value) {
    *to = static_cast<T>(value);
  }
  static COREHOOKS_INLINE void store(float* to, float value) { *to = value; }
  template <class T>
  static COREHOOKS_INLINE float round_to(float value) {
    return static_cast<float>(static_cast<T>(value));
  }
  static COREHOOKS_INLINE bool differ(float left, float right) { return left != right; }
};

template <class K, class Lanes>
COREHOOKS_INLINE void sweep_at(const typename K::Row& row, int64_t at, const Weights& weights) {
  auto source = Lanes::load(row.source() + at);
  if constexpr (K::kRefresh) {
    const auto master = Lanes::load(row.average(0) + at);
    const auto rounded = Lanes::template round_to<typename K::Source>(master);
    // Stale masters are rare, and not writing saves 4 of 10 bytes.
    if (Lanes::differ(rounded, source)) {
      Lanes::store(row.average(0) + at, refresh(master, rounded, source));
    }
  } else {
    // All loads come before any store, so that they are in flight together.
    decltype(source) averages[K::kAverages + 1];
    for (int k = 0; k < K::kAverages; ++k) averages[k] = Lanes::load(row.average(k) + at);
    if constexpr (K::kCopies) Lanes::store_copy(row.copy() + at, source);
    for (int k = 0; k < K::kAverages; ++k) {
      Lanes::store(row.average(k) + at, blend(averages[k], source, weights.of[k]));
    }
  }
}

}  // namespace
}  // namespace corehooks
