// The words in which an op declares itself. A kernel is a struct with:
//
//   kName       the op that it serves; the dtypes of a row choose among an op's kernels
//   Columns     a List of what it does to each tensor of a row
//   Scalars     plain data, which Scalars::from(arguments) fills on the host
//   a constructor from the Scalars and the row's PerRow value, which runs on the device
//   apply<L>(x) the element maths. x[i] is column i, widened to L::Floats: a float or a register
//
// Each operation rounds on its own (the build turns contraction into FMA off), so that every
// backend gives the same bits. Memory is the limit, so this costs nothing.
#pragma once

#include "job.h"
#include "prelude.h"

namespace corehooks {
// Internal linkage: the AVX2 build of this code must never be linked into the portable one.
namespace {

enum class Access { kRead, kPerRow, kWrite, kUpdate, kAmend };

// A store is told its whole Column, so a rounding other than to nearest would be declared here.
template <class T, Access A>
struct Column {
  using Type = T;
  static constexpr Access kAccess = A;
  static constexpr bool kLoads = A != Access::kWrite && A != Access::kPerRow;
  static constexpr bool kStores = A != Access::kRead && A != Access::kPerRow;
};

template <class T>
using Read = Column<T, Access::kRead>;
template <class T>
using Write = Column<T, Access::kWrite>;
template <class T>
using Update = Column<T, Access::kUpdate>;
// An Update that seldom changes anything, and is stored only where it does.
template <class T>
using Amend = Column<T, Access::kAmend>;
// One number for the whole row.
using PerRow = Column<float, Access::kPerRow>;

template <class... T>
struct List {
  static constexpr int kSize = sizeof...(T);
};

template <class Only>
struct Joined;
template <class... A>
struct Joined<List<List<A...>>> {
  using Type = List<A...>;
};
template <class... A, class... B, class... Rest>
struct Joined<List<List<A...>, List<B...>, Rest...>> : Joined<List<List<A..., B...>, Rest...>> {};
template <class... Lists>
using Join = typename Joined<List<Lists...>>::Type;

template <int Count, class... T>
struct Repeated : Repeated<Count - 1, Update<float>, T...> {};
template <class... T>
struct Repeated<0, T...> {
  using Type = List<T...>;
};
template <int Count>
using AverageColumns = typename Repeated<Count>::Type;

// Kernel<Types..., N> for N from 1 to kMostAverages.
template <template <int, class...> class Kernel, class... Types>
using WithAverages =
    List<Kernel<1, Types...>, Kernel<2, Types...>, Kernel<3, Types...>, Kernel<4, Types...>>;

struct NoScalars {
  static NoScalars from(Arguments&) { return {}; }
};

// A kernel that derives from this stores nothing. What its `apply` returns is added up.
struct Sum {};
template <class Kernel>
constexpr bool kSums = std::is_base_of_v<Sum, Kernel>;

COREHOOKS_INLINE float value_of(Scalar scalar) {
  return scalar.on_device ? *scalar.on_device : scalar.value;
}

COREHOOKS_INLINE float float_from(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

COREHOOKS_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

// For a condition that is the same for every element.
template <class Floats>
COREHOOKS_INLINE Floats either(bool condition, Floats if_true, Floats if_false) {
#ifndef __CUDACC__
  if constexpr (std::is_same_v<Floats, float>) {  // GCC vectorises no loop with a few of `?:`.
    const uint32_t mask = -static_cast<uint32_t>(condition);
    return float_from((bits_of(if_true) & mask) | (bits_of(if_false) & ~mask));
  }
#endif
  return condition ? if_true : if_false;
}

template <class Floats>
COREHOOKS_INLINE auto is_infinite(Floats values) {
  return (values == INFINITY) | (values == -INFINITY);
}

}  // namespace
}  // namespace corehooks
