// The loops for vector registers of any width. Include this under the instruction set's target.
//
// `Isa` has the types Floats and Words of one register, and the few operations that the compiler
// does not find by itself. See avx2.cpp.
#pragma once

#include "loops.h"
#include "registers.h"

namespace corehooks::cpu {
namespace {

constexpr int kPrefetchAhead = 1024;

// Count registers. Streaming writes a column that is not read past the cache, which saves fetching
// it first.
template <class Isa, int Count, bool Streaming = false>
struct VectorLanes {
  using OneOfFloats = typename Isa::Floats;
  using OneOfWords = typename Isa::Words;
  using Floats = Registers<OneOfFloats, Count>;
  using Words = Registers<OneOfWords, Count>;
  static constexpr int kWidth = sizeof(OneOfFloats) / sizeof(float);

  template <class T>
  static COREHOOKS_INLINE Floats load(const T* from) {
    COREHOOKS_FOR_EACH_REGISTER(Isa::load(from + kWidth * i));
  }

  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, Floats values) {
    constexpr bool kStreams = Streaming && C::kAccess == Access::kWrite;
    if constexpr (std::is_same_v<typename C::Type, float>) {
      for (int i = 0; i < Count; ++i) write<kStreams>(to + kWidth * i, bits(values).at[i]);
    } else if constexpr (Count == 1) {
      const OneOfWords twice = narrow<C>(values.at[0], values.at[0]);
      memcpy(static_cast<void*>(to), &twice, sizeof(twice) / 2);
    } else {
      for (int i = 0; i < Count; i += 2) {
        write<kStreams>(to + kWidth * i, narrow<C>(values.at[i], values.at[i + 1]));
      }
    }
  }

  // Two registers as a 16-bit Column stores them.
  template <class C>
  static COREHOOKS_INLINE OneOfWords narrow(OneOfFloats first, OneOfFloats second) {
    if constexpr (std::is_same_v<typename C::Type, Half>) {
      return Isa::to_halves(first, second);
    } else if constexpr (C::kTruncates) {
      return Isa::upper_halves(reinterpret_cast<OneOfWords>(first),
                               reinterpret_cast<OneOfWords>(second));
    } else {
      return Isa::upper_halves(to_bfloat16(first), to_bfloat16(second));
    }
  }

  template <class T>
  static COREHOOKS_INLINE Floats round_to(Floats values) {
    if constexpr (std::is_same_v<T, Half>) {
      COREHOOKS_FOR_EACH_REGISTER(Isa::round_to_half(values.at[i]));
    } else {
      COREHOOKS_FOR_EACH_REGISTER(
          reinterpret_cast<OneOfFloats>(to_bfloat16(values.at[i]) & 0xffff0000));
    }
  }
  static COREHOOKS_INLINE Words sequence(uint32_t first, uint32_t step) {
    COREHOOKS_FOR_EACH_REGISTER((Isa::kLanes + kWidth * i) * step + first);
  }
  static COREHOOKS_INLINE Words bits(Floats values) {
    COREHOOKS_FOR_EACH_REGISTER(reinterpret_cast<OneOfWords>(values.at[i]));
  }
  static COREHOOKS_INLINE Floats floats(Words words) {
    COREHOOKS_FOR_EACH_REGISTER(reinterpret_cast<OneOfFloats>(words.at[i]));
  }
  static COREHOOKS_INLINE Floats root(Floats values) {
    COREHOOKS_FOR_EACH_REGISTER(Isa::root(values.at[i]));
  }
  static COREHOOKS_INLINE bool differ(Floats left, Floats right) {
    int any = 0;
    for (int i = 0; i < Count; ++i) any |= Isa::differing(left.at[i], right.at[i]);
    return any;
  }

 private:
  template <bool Streams>
  static COREHOOKS_INLINE void write(void* to, OneOfWords words) {
    if constexpr (Streams) {
      Isa::stream(to, words);
    } else {
      memcpy(to, &words, sizeof(words));
    }
  }

  // Words whose upper halves are the nearest bf16 values.
  static COREHOOKS_INLINE OneOfWords to_bfloat16(OneOfFloats values) {
    const auto bits = reinterpret_cast<OneOfWords>(values);
    // Ties go to even: add just under half a step, and one more if the result is odd. That sum
    // could carry a NaN into infinity. All ones is the NaN that torch's vector casts write.
    return (bits + 0x7fff + (bits >> 16 & 1)) | reinterpret_cast<OneOfWords>(values != values);
  }
};

// Heads and tails round with the same instructions, so that NaNs too get the same bits.
template <class Isa>
struct LastLane : OneLane {
  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, float value) {
    if constexpr (std::is_same_v<typename C::Type, float>) {
      *to = value;
    } else {
      const typename Isa::Floats values = {value};
      to->x = static_cast<uint16_t>(VectorLanes<Isa, 1>::template narrow<C>(values, values)[0]);
    }
  }
};

template <class Isa, class K, class = typename K::Columns,
          class = std::make_index_sequence<K::Columns::kSize>>
struct Walk;

template <class Isa, class K, class... C, size_t... I>
struct Walk<Isa, K, List<C...>, std::index_sequence<I...>> {
  static_assert(((C::kAccess == Access::kWrite) + ...) <= 1, "a head can align only one column");
  using OneRegister = VectorLanes<Isa, 1>;
  static constexpr int kWidth = OneRegister::kWidth;
  static constexpr int kInFlight = 4;  // Registers, however wide. See registers.h.
  static constexpr int kStride = kInFlight * kWidth;
  using BlockLanes = VectorLanes<Isa, kBlock / kWidth>;

  static float run(const Job& job, Span span, bool large) {
    const auto cells = CellsOf<K>::of(job.rows, span.row);
    const K kernel = kernel_for<K>(job, cells, span.row);
    if (span.end - span.begin <= kPrefetchAhead && span.row + 1 < job.rows.count) {
      prefetch_start(CellsOf<K>::of(job.rows, span.row + 1), job.rows.sizes[span.row + 1]);
    }
    if constexpr (kSums<K>) {
      return sum(kernel, cells, span);
    } else {
      walk(kernel, cells, span, large);
      return 0;
    }
  }

  template <class One>
  static COREHOOKS_INLINE uintptr_t address(void* base, int64_t at) {
    return reinterpret_cast<uintptr_t>(base) + at * sizeof(typename One::Type);
  }

  // The hardware's own prefetcher stops at the end of each page.
  template <class One>
  static COREHOOKS_INLINE void prefetch(void* base, int64_t at) {
    for (size_t byte = 0; One::kLoads && byte < kBlock * sizeof(typename One::Type); byte += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(address<One>(base, at + kPrefetchAhead) + byte));
    }
  }

  static COREHOOKS_INLINE void prefetch_stride(const CellsOf<K>& cells, int64_t at) {
    for (int i = 0; i < kStride; i += kBlock) (prefetch<C>(cells.at[I], at + i), ...);
  }

  // Short tensors are over before any prefetcher has noticed them.
  static COREHOOKS_INLINE void prefetch_start(const CellsOf<K>& cells, int64_t size) {
    ((C::kAccess == Access::kPerRow ? __builtin_prefetch(cells.at[I]) : void()), ...);
    for (int at = 0; at < size && at < 8 * kBlock; at += kBlock) {
      (prefetch<C>(cells.at[I], at - kPrefetchAhead), ...);
    }
  }

  static COREHOOKS_INLINE float sum(const K& kernel, const CellsOf<K>& cells, Span span) {
    typename BlockLanes::Floats wide{};
    int64_t at = span.begin;
    for (; at + kBlock <= span.end; at += kBlock) {
      (prefetch<C>(cells.at[I], at), ...);
      wide = wide + cells.template apply<BlockLanes>(kernel, at);
    }
    float sums[kBlock];
    BlockLanes::template store<Write<float>>(sums, wide);
    return finish_sum(kernel, cells, at, span.end, sums);
  }

  static COREHOOKS_INLINE void walk(const K& kernel, const CellsOf<K>& cells, Span span,
                                    bool large) {
    int64_t at = span.begin;
    if (large && ((C::kAccess == Access::kWrite) || ...)) {
      // Streaming stores fault unless they are aligned.
      constexpr size_t kAlignment = sizeof(typename Isa::Words);
      while (at < span.end &&
             ((C::kAccess == Access::kWrite && address<C>(cells.at[I], at) % kAlignment) || ...)) {
        cells.template apply<LastLane<Isa>>(kernel, at++);
      }
      for (; at + kStride <= span.end; at += kStride) {
        prefetch_stride(cells, at);
        cells.template apply<VectorLanes<Isa, kInFlight, true>>(kernel, at);
      }
    }
    for (; at + kStride <= span.end; at += kStride) {
      if (large) prefetch_stride(cells, at);
      cells.template apply<VectorLanes<Isa, kInFlight>>(kernel, at);
    }
    for (; at + kWidth <= span.end; at += kWidth) cells.template apply<OneRegister>(kernel, at);
    for (; at < span.end; ++at) cells.template apply<LastLane<Isa>>(kernel, at);
  }
};

template <class Isa>
struct VectorLoops {
  template <class K>
  using Of = Walk<Isa, K>;

  static Loop loop_for(const Job& job) { return loop_of<Of>(job.kernel, Kernels{}); }
  // Streamed stores must land before the thread hands its work over.
  static void run(const Job& job) { launch(job, loop_for(job), Isa::fence); }
  static int64_t count(const Job& job) { return count_partials(job, loop_for(job)); }

  static constexpr Launcher kLauncher{run, count};
};

}  // namespace
}  // namespace corehooks::cpu
