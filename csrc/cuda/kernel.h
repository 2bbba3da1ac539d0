// The one CUDA kernel, which runs any op.
//
// There are no barriers and no shared memory, so tests/cuda compiles this very file for the host
// and runs every thread of it under the sanitizers.
#pragma once

#include <cuda_runtime.h>

#include "../engine/lanes.h"
#include "../engine/split.h"

namespace corehooks::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 2;

// Count adjacent elements in one access. The compiler would split plain loads and stores; these
// also keep data that is used once out of the cache.
template <int Count>
struct PackedLanes {
  struct Floats {
    float at[Count];
  };
  template <class T>
  using Word = std::conditional_t<Count * sizeof(T) == 16, uint4, uint2>;

  // Loading is apart from widening, which would have to wait for the load before the next goes out.
  struct Unwidened {
    using Floats = uint4;  // A 16-bit type may fill only half of it.

    template <class T>
    static COREHOOKS_INLINE uint4 load(const T* from) {
      static_assert(sizeof(Word<T>) == Count * sizeof(T));
      const Word<T> word = __ldcs(reinterpret_cast<const Word<T>*>(from));
      uint4 bits{};
      memcpy(&bits, &word, sizeof(word));
      return bits;
    }
  };

  template <class... C>
  static COREHOOKS_INLINE void widen(List<C...>, const uint4* bits, Floats* values) {
    ((*values++ = C::kLoads ? widen<typename C::Type>(*bits) : Floats{}, ++bits), ...);
  }

  template <class T>
  static COREHOOKS_INLINE Floats widen(uint4 bits) {
    Floats values;
    if constexpr (std::is_same_v<T, BFloat16>) {  // One instruction each, where a cast takes two.
      const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
      for (int i = 0; i < Count; ++i) {
        values.at[i] = float_from(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
      }
    } else {
      T narrow[Count];
      memcpy(static_cast<void*>(narrow), &bits, sizeof(narrow));
      for (int i = 0; i < Count; ++i) values.at[i] = static_cast<float>(narrow[i]);
    }
    return values;
  }

  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, Floats values) {
    using T = typename C::Type;
    Word<T> word;
    if constexpr (C::kTruncates) {
      uint32_t pairs[Count / 2];
      for (int i = 0; i < Count; i += 2) {
        pairs[i / 2] = bits_of(values.at[i]) >> 16 | (bits_of(values.at[i + 1]) & 0xffff0000);
      }
      memcpy(&word, pairs, sizeof(word));
    } else {
      T narrow[Count];
      for (int i = 0; i < Count; ++i) narrow[i] = static_cast<T>(values.at[i]);
      memcpy(&word, narrow, sizeof(word));
    }
    __stcs(reinterpret_cast<Word<T>*>(to), word);
  }

  static COREHOOKS_INLINE bool differ(Floats left, Floats right) {
    bool any = false;
    for (int i = 0; i < Count; ++i) any |= left.at[i] != right.at[i];
    return any;
  }
};

template <class First, class... Rest>
First first_of(List<First, Rest...>);

// How a kernel's work is cut, as it measured fastest on an H100. With four elements a thread, a
// warp's fp32 accesses are contiguous. A sum, which stores nothing, reads 128 bits of any dtype.
template <class K>
struct Shape {
  using First = typename decltype(first_of(typename K::Columns{}))::Type;
  static constexpr int kLanes = kSums<K> ? 16 / sizeof(First) : 4;
  static constexpr int kStride = kThreads * kLanes;
  static constexpr int kChunk = kSums<K> ? 65536 : kStride * kLoadsInFlight;
  using Split = Chunks<kChunk>;
};

// Some rows, passed by value as the kernel's parameter. So a launch needs no device memory and no
// transfer, nothing has to outlive the call, and a CUDA graph can capture it.
template <class K>
struct Table {
  // The 4 KiB of parameters that every driver accepts.
  static constexpr int kCapacity =
      (4096 - 48 - sizeof(typename K::Scalars)) /
      (sizeof(CellsOf<K>) + sizeof(int64_t) + sizeof(int32_t) + sizeof(float) * kRowScalarCount<K>);

  CellsOf<K> rows[kCapacity];
  int64_t sizes[kCapacity];
  int32_t first_chunks[kCapacity];
  int32_t count;
  float row_scalars[kRowScalarCount<K> ? kCapacity * kRowScalarCount<K> : 1];
  Scalar skip;
  float* partials;
  typename K::Scalars scalars;
};

// The maths on one pack of elements. Adds to `sum`, or stores.
template <class K, class Lanes>
__device__ __forceinline__ void finish_pack(const K& kernel, const CellsOf<K>& cells, int64_t at,
                                            const uint4* bits, float& sum) {
  constexpr int kColumns = K::Columns::kSize;
  typename Lanes::Floats loaded[kColumns];
  Lanes::widen(typename K::Columns{}, bits, loaded);
  [[maybe_unused]] typename Lanes::Floats results[kColumns];
#pragma unroll
  for (int lane = 0; lane < Shape<K>::kLanes; ++lane) {
    float x[kColumns];
    for (int column = 0; column < kColumns; ++column) x[column] = loaded[column].at[lane];
    if constexpr (kSums<K>) {
      sum += compute<OneLane>(kernel, x, at + lane);
    } else {
      compute<OneLane>(kernel, x, at + lane);
      for (int column = 0; column < kColumns; ++column) results[column].at[lane] = x[column];
    }
  }
  if constexpr (!kSums<K>) cells.template store<Lanes>(at, loaded, results);
}

// __grid_constant__ lets the table be indexed where it lies, without a copy in local memory.
template <class K>
__global__ void run(const __grid_constant__ Table<K> table) {
  constexpr int kLanes = Shape<K>::kLanes, kStride = Shape<K>::kStride;
  using Lanes = PackedLanes<kLanes>;
  const Span span = Shape<K>::Split::locate(table.first_chunks, table.sizes, table.count,
                                            static_cast<int32_t>(blockIdx.x));
  const CellsOf<K> cells = table.rows[span.row];
  for (int column = 0; column < K::Columns::kSize; ++column) {
    // Pointers from a table would otherwise get the slower generic loads and stores.
    __builtin_assume(__isGlobal(cells.at[column]));
  }
  const int length = static_cast<int>(span.end - span.begin), own = threadIdx.x * kLanes;
  const int packed = cells.template aligned<kLanes>() ? length / kLanes * kLanes : 0;

  // The first loads go out before the scalars on the device are waited for.
  uint4 loaded[kLoadsInFlight][K::Columns::kSize];
  const auto load_from = [&](int at) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, at += kStride) {
      if (at < packed) cells.template load<typename Lanes::Unwidened>(span.begin + at, loaded[i]);
    }
  };
  load_from(own);
  const bool skipped = value_of(table.skip) != 0;
  const K kernel = cells.template kernel<K>(table.scalars, table.row_scalars, span.row);
  if (skipped) return;

  float sum = 0;
  for (int first = own; first < packed; first += kLoadsInFlight * kStride) {
    if (kSums<K> && first != own) load_from(first);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = first + i * kStride;
      if (at < packed) finish_pack<K, Lanes>(kernel, cells, span.begin + at, loaded[i], sum);
    }
    if (!kSums<K>) break;  // That was its whole chunk.
  }

  if constexpr (kSums<K>) {
    // Each thread takes the elements that it would in packs, so alignment changes no bit.
    for (int at = own + (packed - own + kStride - 1) / kStride * kStride; at < length;
         at += kStride) {
      for (int i = at; i < at + kLanes && i < length; ++i) {
        sum += cells.template apply<OneLane>(kernel, span.begin + i);
      }
    }
    // A part for each thread needs no barrier, shuffle or atomic.
    table.partials[static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x] = sum;
  } else {
#pragma unroll 1
    for (int at = packed + threadIdx.x; at < length; at += kThreads) {
      cells.template apply<OneLane>(kernel, span.begin + at);
    }
  }
}

}  // namespace
}  // namespace corehooks::cuda
