// Moves a row's elements to and from registers. Lanes says how a device loads, converts and stores
// some adjacent elements.
#pragma once

#include "op.h"

namespace corehooks {
namespace {

struct OneLane {
  using Floats = float;

  template <class T>
  static COREHOOKS_INLINE float load(const T* from) {
    return static_cast<float>(*from);
  }
  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, float value) {
    to_nearest(to, value);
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

  static COREHOOKS_INLINE float root(float value) { return sqrtf(value); }
  static COREHOOKS_INLINE bool differ(float left, float right) { return left != right; }
};

template <class Columns, class = std::make_index_sequence<Columns::kSize>>
struct Cells;

template <class... C, size_t... I>
struct Cells<List<C...>, std::index_sequence<I...>> {
  static constexpr int kSize = sizeof...(C);
  static_assert(kSize <= kMostColumns);
  void* at[kSize];

  static Cells of(const Rows& rows, int64_t row) { return {{rows.cells[row * kSize + I]...}}; }

  COREHOOKS_INLINE float per_row() const {
    return ((C::kAccess == Access::kPerRow ? *static_cast<const float*>(at[I]) : 0.0f) + ...);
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
      return kernel.template apply<Lanes>(x);
    } else {
      kernel.template apply<Lanes>(x);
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
