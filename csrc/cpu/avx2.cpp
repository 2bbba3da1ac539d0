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

namespace corehooks::cpu {
namespace {

constexpr int kPrefetchAhead = 1024;

// Streaming writes a column that is not read past the cache, which saves fetching it first.
template <bool Streaming>
struct EightLanes {
  using Floats = __m256;

  static COREHOOKS_INLINE __m256 widen(__m128i bits, BFloat16) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
  }
  static COREHOOKS_INLINE __m256 widen(__m128i bits, Half) { return _mm256_cvtph_ps(bits); }

  static COREHOOKS_INLINE __m128i narrow(__m256 values, BFloat16) {
    // Ties go to even: add just under half a step, and one more if the result is odd.
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    // That sum could carry a NaN into infinity. All ones is the NaN that torch's AVX2 cast writes.
    const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i rounded =
        _mm256_srli_epi32(_mm256_or_si256(_mm256_add_epi32(bits, bias), nan), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
  }
  static COREHOOKS_INLINE __m128i narrow(__m256 values, Half) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }

  static COREHOOKS_INLINE __m256 load(const float* from) { return _mm256_loadu_ps(from); }
  template <class T>
  static COREHOOKS_INLINE __m256 load(const T* from) {
    return widen(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)), T{});
  }

  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, __m256 values) {
    constexpr bool kStreams = Streaming && C::kAccess == Access::kWrite;
    if constexpr (std::is_same_v<typename C::Type, float>) {
      kStreams ? _mm256_stream_ps(to, values) : _mm256_storeu_ps(to, values);
    } else {
      auto* target = reinterpret_cast<__m128i*>(to);
      const __m128i bits = narrow(values, typename C::Type{});
      kStreams ? _mm_stream_si128(target, bits) : _mm_storeu_si128(target, bits);
    }
  }

  template <class T>
  static COREHOOKS_INLINE __m256 round_to(__m256 values) {
    return widen(narrow(values, T{}), T{});
  }
  static COREHOOKS_INLINE __m256 root(__m256 values) { return _mm256_sqrt_ps(values); }
  static COREHOOKS_INLINE bool differ(__m256 left, __m256 right) {
    return _mm256_movemask_ps(_mm256_cmp_ps(left, right, _CMP_NEQ_UQ)) != 0;
  }
};

// Heads and tails round with the same instructions, so that NaNs too get the same bits.
struct LastLane : OneLane {
  template <class C>
  static COREHOOKS_INLINE void store(typename C::Type* to, float value) {
    if constexpr (std::is_same_v<typename C::Type, float>) {
      *to = value;
    } else {
      const __m128i bits = EightLanes<false>::narrow(_mm256_set1_ps(value), typename C::Type{});
      to->x = _mm_extract_epi16(bits, 0);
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
    __m256 wide[kBlock / 8] = {};
    int64_t at = span.begin;
    for (; at + kBlock <= span.end; at += kBlock) {
      (prefetch<C>(cells.at[I], at), ...);
      for (int i = 0; i < kBlock / 8; ++i) {
        wide[i] += cells.template apply<EightLanes<false>>(kernel, at + 8 * i);
      }
    }
    float sums[kBlock];
    for (int i = 0; i < kBlock / 8; ++i) _mm256_storeu_ps(sums + 8 * i, wide[i]);
    return finish_sum(kernel, cells, at, span.end, sums);
  }

  static COREHOOKS_INLINE void walk(const K& kernel, const CellsOf<K>& cells, Span span,
                                    bool large) {
    int64_t at = span.begin;
    if (large) {
      // Streaming stores fault unless they are aligned.
      while (at < span.end &&
             ((C::kAccess == Access::kWrite && address<C>(cells.at[I], at) % 32) || ...)) {
        cells.template apply<LastLane>(kernel, at++);
      }
      for (; at + kBlock <= span.end; at += kBlock) {
        (prefetch<C>(cells.at[I], at), ...);
        for (int i = 0; i < kBlock; i += 8) cells.template apply<EightLanes<true>>(kernel, at + i);
      }
    }
    for (; at + 8 <= span.end; at += 8) cells.template apply<EightLanes<false>>(kernel, at);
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
