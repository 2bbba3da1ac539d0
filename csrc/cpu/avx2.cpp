// The AVX2 loops. Only the code between the two target pragmas may use those instructions.
#include "launch.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c")
#endif

#include "loops.h"
#include "registers.h"

namespace corehooks::cpu {
namespace {

constexpr int kPrefetchAhead = 1024;

typedef float EightFloats __attribute__((vector_size(32)));
typedef uint32_t EightWords __attribute__((vector_size(32)));

COREHOOKS_INLINE EightFloats load_eight(const float* from) { return _mm256_loadu_ps(from); }
COREHOOKS_INLINE EightFloats root_of(EightFloats values) { return _mm256_sqrt_ps(values); }

COREHOOKS_INLINE EightFloats widen(__m128i bits, BFloat16) {
  // One shuffle, as a load can fill both halves of the register.
  const __m256i places = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places));
}
COREHOOKS_INLINE EightFloats widen(__m128i bits, Half) { return _mm256_cvtph_ps(bits); }

COREHOOKS_INLINE __m128i to_half(EightFloats values) {
  return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// Words whose upper halves are the nearest bf16 values.
COREHOOKS_INLINE EightWords to_bfloat16(EightFloats values) {
  const auto bits = reinterpret_cast<EightWords>(values);
  // Ties go to even: add just under half a step, and one more if the result is odd. That sum could
  // carry a NaN into infinity. All ones is the NaN that torch's AVX2 cast writes.
  return (bits + 0x7fff + (bits >> 16 & 1)) | reinterpret_cast<EightWords>(values != values);
}

// The upper halves of 16 words.
COREHOOKS_INLINE __m256i upper_halves(EightWords first, EightWords second) {
  const __m256i packed = _mm256_packus_epi32(reinterpret_cast<__m256i>(first >> 16),
                                             reinterpret_cast<__m256i>(second >> 16));
  return _mm256_permute4x64_epi64(packed, 0b11'01'10'00);
}

// 16 values as a 16-bit Column stores them.
template <class C>
COREHOOKS_INLINE __m256i narrow(EightFloats first, EightFloats second) {
  if constexpr (std::is_same_v<typename C::Type, Half>) {
    return _mm256_set_m128i(to_half(second), to_half(first));
  } else if constexpr (C::kStochastic) {
    return upper_halves(reinterpret_cast<EightWords>(first), reinterpret_cast<EightWords>(second));
  } else {
    return upper_halves(to_bfloat16(first), to_bfloat16(second));
  }
}

// Count registers of eight elements. Streaming writes a column that is not read past the cache,
// which saves fetching it first.
template <int Count, bool Streaming = false>
struct VectorLanes {
  using Floats = Registers<EightFloats, Count>;
  using Words = Registers<EightWords, Count>;

  static COREHOOKS_INLINE Floats load(const float* from) {
    COREHOOKS_FOR_EACH_REGISTER(load_eight(from + 8 * i));
  }
  template <class T>
  static COREHOOKS_INLINE Floats load(const T* from) {
    const auto* eights = reinterpret_cast<const __m128i*>(from);
    COREHOOKS_FOR_EACH_REGISTER(widen(_mm_loadu_si128(eights + i), T{}));
  }

  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, Floats values) {
    constexpr bool kStreams = Streaming && C::kAccess == Access::kWrite;
    if constexpr (std::is_same_v<typename C::Type, float>) {
      for (int i = 0; i < Count; ++i, to += 8) {
        kStreams ? _mm256_stream_ps(to, values.at[i]) : _mm256_storeu_ps(to, values.at[i]);
      }
    } else if constexpr (Count == 1) {
      const __m256i twice = narrow<C>(values.at[0], values.at[0]);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(twice));
    } else {
      auto* target = reinterpret_cast<__m256i*>(to);
      for (int i = 0; i < Count; i += 2, ++target) {
        const __m256i bits = narrow<C>(values.at[i], values.at[i + 1]);
        kStreams ? _mm256_stream_si256(target, bits) : _mm256_storeu_si256(target, bits);
      }
    }
  }

  template <class T>
  static COREHOOKS_INLINE Floats round_to(Floats values) {
    if constexpr (std::is_same_v<T, Half>) {
      COREHOOKS_FOR_EACH_REGISTER(widen(to_half(values.at[i]), T{}));
    } else {
      COREHOOKS_FOR_EACH_REGISTER(
          reinterpret_cast<EightFloats>(to_bfloat16(values.at[i]) & 0xffff0000));
    }
  }
  static COREHOOKS_INLINE Words sequence(uint32_t first, uint32_t step) {
    constexpr EightWords kLanes = {0, 1, 2, 3, 4, 5, 6, 7};
    COREHOOKS_FOR_EACH_REGISTER((kLanes + 8 * i) * step + first);
  }
  static COREHOOKS_INLINE Words bits(Floats values) {
    COREHOOKS_FOR_EACH_REGISTER(reinterpret_cast<EightWords>(values.at[i]));
  }
  static COREHOOKS_INLINE Floats floats(Words words) {
    COREHOOKS_FOR_EACH_REGISTER(reinterpret_cast<EightFloats>(words.at[i]));
  }
  static COREHOOKS_INLINE Floats root(Floats values) {
    COREHOOKS_FOR_EACH_REGISTER(root_of(values.at[i]));
  }
  static COREHOOKS_INLINE bool differ(Floats left, Floats right) {
    int any = 0;
    for (int i = 0; i < Count; ++i) {
      any |= _mm256_movemask_ps(_mm256_cmp_ps(left.at[i], right.at[i], _CMP_NEQ_UQ));
    }
    return any;
  }
};

template <bool Streaming = false>
using BlockLanes = VectorLanes<kBlock / 8, Streaming>;

// Heads and tails round with the same instructions, so that NaNs too get the same bits.
struct LastLane : OneLane {
  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, float value) {
    if constexpr (std::is_same_v<typename C::Type, float>) {
      *to = value;
    } else {
      const EightFloats values = _mm256_set1_ps(value);
      to->x = _mm256_extract_epi16(narrow<C>(values, values), 0);
    }
  }
};

template <class K, class = typename K::Columns, class = std::make_index_sequence<K::Columns::kSize>>
struct Walk;

template <class K, class... C, size_t... I>
struct Walk<K, List<C...>, std::index_sequence<I...>> {
  static_assert(((C::kAccess == Access::kWrite) + ...) <= 1, "a head can align only one column");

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

  // Short tensors are over before any prefetcher has noticed them.
  static COREHOOKS_INLINE void prefetch_start(const CellsOf<K>& cells) {
    for (int at = 0; at < 2 * kBlock; at += kBlock) {
      (prefetch<C>(cells.at[I], at - kPrefetchAhead), ...);
    }
  }

  static COREHOOKS_INLINE float sum(const K& kernel, const CellsOf<K>& cells, Span span) {
    BlockLanes<>::Floats wide{};
    int64_t at = span.begin;
    for (; at + kBlock <= span.end; at += kBlock) {
      (prefetch<C>(cells.at[I], at), ...);
      wide = wide + cells.template apply<BlockLanes<>>(kernel, at);
    }
    float sums[kBlock];
    BlockLanes<>::store<Write<float>>(sums, wide);
    return finish_sum(kernel, cells, at, span.end, sums);
  }

  static COREHOOKS_INLINE void walk(const K& kernel, const CellsOf<K>& cells, Span span,
                                    bool large) {
    int64_t at = span.begin;
    if (large && ((C::kAccess == Access::kWrite) || ...)) {
      // Streaming stores fault unless they are aligned.
      while (at < span.end &&
             ((C::kAccess == Access::kWrite && address<C>(cells.at[I], at) % 32) || ...)) {
        cells.template apply<LastLane>(kernel, at++);
      }
      for (; at + kBlock <= span.end; at += kBlock) {
        (prefetch<C>(cells.at[I], at), ...);
        cells.template apply<BlockLanes<true>>(kernel, at);
      }
    }
    for (; at + kBlock <= span.end; at += kBlock) {
      if (large) (prefetch<C>(cells.at[I], at), ...);
      cells.template apply<BlockLanes<>>(kernel, at);
    }
    for (; at + 8 <= span.end; at += 8) cells.template apply<VectorLanes<1>>(kernel, at);
    for (; at < span.end; ++at) cells.template apply<LastLane>(kernel, at);
  }
};

template <class K>
struct Avx2 {
  static float run(const Job& job, Span span, bool large) {
    const auto cells = CellsOf<K>::of(job.rows, span.row);
    const K kernel = kernel_for<K>(job, cells);
    if constexpr (kSums<K>) {
      return Walk<K>::sum(kernel, cells, span);
    } else {
      if (span.end - span.begin <= kPrefetchAhead && span.row + 1 < job.rows.count) {
        Walk<K>::prefetch_start(CellsOf<K>::of(job.rows, span.row + 1));
      }
      Walk<K>::walk(kernel, cells, span, large);
      return 0;
    }
  }
};

}  // namespace
}  // namespace corehooks::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace corehooks::cpu {
namespace {

Loop loop_for(const Job& job) { return loop_of<Avx2>(job.kernel, Kernels{}); }

// Streamed stores must land before the thread hands its work over.
void fence() { _mm_sfence(); }

}  // namespace

const Launcher* avx2_launcher() {
  static const Launcher launcher{[](const Job& job) { launch(job, loop_for(job), fence); },
                                 [](const Job& job) { return count_partials(job, loop_for(job)); }};
  unsigned eax, ebx, ecx, edx;
  const bool supported =
      __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return supported ? &launcher : nullptr;
}

}  // namespace corehooks::cpu
#else
const corehooks::Launcher* corehooks::cpu::avx2_launcher() { return nullptr; }
#endif
