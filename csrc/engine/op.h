// The words in which an op declares itself. A kernel is a struct with:
//
//   kName       the op that it serves; the dtypes of a row choose among an op's kernels
//   Columns     a List of what it does to each tensor of a row
//   Scalars     plain data, which Scalars::from(arguments) fills on the host
//   kRowScalars if it has any: the names of numbers that the host knows, and that differ by row
//   a constructor, which runs on the device. It gets the Scalars, and the row's numbers: a value
//   for
//               each column, which counts if that is PerRow, and then those of kRowScalars
//   apply<L>(x) the element maths. x[i] is column i, widened to L::Floats: a float or registers
//
// Each operation rounds on its own (the build turns contraction into FMA off), so that every
// backend gives the same bits. Beside the wait for memory, this costs little.
#pragma once

#include "job.h"
#include "prelude.h"

namespace corehooks {
// Internal linkage: the build for one instruction set must never be linked into another.
namespace {

enum class Access { kRead, kPerRow, kWrite, kUpdate, kAmend };

// A store rounds to nearest, unless it truncates: that cuts the lower half off, to leave a bf16.
template <class T, Access A, bool Truncates = false>
struct Column {
  using Type = T;
  static constexpr Access kAccess = A;
  static constexpr bool kTruncates = Truncates;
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
// An Update that is rounded stochastically if it is bf16: the op adds the noise (stochastic.h), and
// the store truncates.
template <class T>
using Rounded = Column<T, Access::kUpdate, std::is_same_v<T, BFloat16>>;
// One number for the whole row. The constructor finds it under the column's number.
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

// The `apply` of a kernel that derives from this also gets the index, in the tensor's memory, of
// its first element.
struct Indexed {};
template <class Kernel>
constexpr bool kIndexed = std::is_base_of_v<Indexed, Kernel>;

// A kernel that derives from this only moves bits. It also takes real dtypes that have no kernel,
// as words of its own, if all columns have the same.
struct Bitwise {};

// The array needs its length written out: for nvcc it has none until it is used.
template <class Kernel, class = void>
constexpr int kRowScalarCount = 0;
template <class Kernel>
constexpr int kRowScalarCount<Kernel, std::void_t<decltype(Kernel::kRowScalars)>> =
    sizeof(decltype(Kernel::kRowScalars)) / sizeof(const char*);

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

// cpu/registers.h has the next three for vectors.

// For a condition that is the same for every element.
COREHOOKS_INLINE float either(bool condition, float if_true, float if_false) {
#ifdef __CUDACC__
  return condition ? if_true : if_false;
#else  // GCC vectorises no loop with a few of `?:`.
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return float_from((bits_of(if_true) & mask) | (bits_of(if_false) & ~mask));
#endif
}

// For a condition on each element.
template <class T>
COREHOOKS_INLINE T where(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

COREHOOKS_INLINE float magnitude(float value) { return fabsf(value); }

template <class Floats>
COREHOOKS_INLINE auto is_infinite(Floats values) {
  return magnitude(values) == INFINITY;
}

}  // namespace
}  // namespace corehooks
