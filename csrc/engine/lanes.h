// Moves a row's elements to and from registers. Lanes says how a device loads, converts and stores
// some adjacent elements.
#pragma once

#include "op.h"

namespace corehooks {
namespace {

struct OneLane {
  using Floats = float;
  using Words = uint32_t;

  template <class T>
  static COREHOOKS_INLINE float load(const T* from) {
    return static_cast<float>(*from);
  }
  // CUDA's own cast may change the bits of a NaN.
  static COREHOOKS_INLINE float load(const BFloat16* from) {
    return float_from(static_cast<uint32_t>(from->x) << 16);
  }
  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, float value) {
    if constexpr (C::kTruncates) {
      to->x = bits_of(value) >> 16;
    } else {
      to_nearest(to, value);
    }
  }
  template <class T>
  static COREHOOKS_INLINE float round_to(float value) {
    T narrow;
    to_nearest(&narrow, value);
    return load(&narrow);
  }

  template <class T>
  static COREHOOKS_INLINE void to_nearest(T* to, float value) {
    *to = static_cast<T>(value);
  }
#ifndef __CUDACC__
  // torch's own cast has a branch, and keeps compilers from vectorising the loop.
  static COREHOOKS_INLINE void to_nearest(BFloat16* to, float value) {
    const uint32_t bits = bits_of(value);
    // Ties go to even: add just under half a step, and one more if the result is odd.
    to->x = (value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
#endif

  static COREHOOKS_INLINE Words sequence(uint32_t first, uint32_t /*step*/) { return first; }
  static COREHOOKS_INLINE Words bits(float value) { return bits_of(value); }
  static COREHOOKS_INLINE float floats(Words bits) { return float_from(bits); }
  static COREHOOKS_INLINE float root(float value) { return sqrtf(value); }
  static COREHOOKS_INLINE bool differ(float left, float right) { return left != right; }
};

// The element maths, on the elements from `index` on.
template <class Lanes, class Kernel>
COREHOOKS_INLINE auto compute(const Kernel& kernel, typename Lanes::Floats* x, int64_t index) {
  if constexpr (kIndexed<Kernel>) {
    return kernel.template apply<Lanes>(x, index);
  } else {
    return kernel.template apply<Lanes>(x);
  }
}

template <class Columns, class = std::make_index_sequence<Columns::kSize>>
struct Cells;

template <class... C, size_t... I>
struct Cells<List<C...>, std::index_sequence<I...>> {
  static constexpr int kSize = sizeof...(C);
  static_assert(kSize <= kMostColumns);
  void* at[kSize];

  static Cells of(const Rows& rows, int64_t row) { return {{rows.cells[row * kSize + I]...}}; }

  template <class Kernel>
  COREHOOKS_INLINE Kernel kernel(const typename Kernel::Scalars& scalars, const float* row_scalars,
                                 int64_t row) const {
    constexpr int kCount = kRowScalarCount<Kernel>;
    float per_row[kSize + kCount] = {
        (C::kAccess == Access::kPerRow ? *static_cast<const float*>(at[I]) : 0.0f)...};
    for (int i = 0; i < kCount; ++i) per_row[kSize + i] = row_scalars[row * kCount + i];
    return Kernel(scalars, per_row);
  }

  // Whether each column that is walked starts at a multiple of `Elements` of its own type.
  template <int Elements>
  COREHOOKS_INLINE bool aligned() const {
    return ((C::kAccess == Access::kPerRow
                 ? 0
                 : reinterpret_cast<uintptr_t>(at[I]) % (Elements * sizeof(typename C::Type))) |
            ...) == 0;
  }

  template <class Lanes>
  COREHOOKS_INLINE void load(int64_t index, typename Lanes::Floats* x) const {
    ((x[I] = load_one<Lanes, C>(at[I], index)), ...);
  }

  template <class Lanes>
  COREHOOKS_INLINE void store(int64_t index, const typename Lanes::Floats* loaded,
                              const typename Lanes::Floats* x) const {
    (store_one<Lanes, C>(at[I], index, loaded[I], x[I]), ...);
  }

  // Loads, computes and stores. Returns the term of a Sum.
  template <class Lanes, class Kernel>
  COREHOOKS_INLINE auto apply(const Kernel& kernel, int64_t index) const {
    const typename Lanes::Floats loaded[] = {load_one<Lanes, C>(at[I], index)...};
    typename Lanes::Floats x[] = {loaded[I]...};
    if constexpr (kSums<Kernel>) {
      return compute<Lanes>(kernel, x, index);
    } else {
      compute<Lanes>(kernel, x, index);
      store<Lanes>(index, loaded, x);
    }
  }

 private:
  template <class Lanes, class One>
  static COREHOOKS_INLINE typename Lanes::Floats load_one(void* base, int64_t index) {
    if constexpr (One::kLoads) {
      return Lanes::load(static_cast<const typename One::Type*>(base) + index);
    } else {
      return typename Lanes::Floats{};
    }
  }

  template <class Lanes, class One>
  static COREHOOKS_INLINE void store_one(void* base, int64_t index, typename Lanes::Floats loaded,
                                         typename Lanes::Floats value) {
    if constexpr (One::kStores) {
      if (One::kAccess != Access::kAmend || Lanes::differ(loaded, value)) {
        Lanes::template store<One>(static_cast<typename One::Type*>(base) + index, value);
      }
    }
  }
};

template <class Kernel>
using CellsOf = Cells<typename Kernel::Columns>;

}  // namespace
}  // namespace corehooks
