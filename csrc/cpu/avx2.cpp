// The AVX2 loop. Only the code between the two target pragmas may use those instructions.
#include "spans.h"

#if COREHOOKS_HAS_AVX2
#include <immintrin.h>

#include <cmath>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c")
#endif

#include "../element.h"

namespace corehooks::cpu {
namespace {

constexpr int kBlock = 32;  // Elements in a cache line of the narrowest dtype.
constexpr int kPrefetchAhead = 1024;

template <bool Streaming>
struct EightLanes {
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

  static COREHOOKS_INLINE void store(float* to, __m256 values) { _mm256_storeu_ps(to, values); }
  static COREHOOKS_INLINE void store_copy(float* to, __m256 values) {
    Streaming ? _mm256_stream_ps(to, values) : store(to, values);
  }
  template <class T>
  static COREHOOKS_INLINE void store_copy(T* to, __m256 values) {
    auto* target = reinterpret_cast<__m128i*>(to);
    const __m128i bits = narrow(values, T{});
    Streaming ? _mm_stream_si128(target, bits) : _mm_storeu_si128(target, bits);
  }

  template <class T>
  static COREHOOKS_INLINE __m256 round_to(__m256 values) {
    return widen(narrow(values, T{}), T{});
  }
  static COREHOOKS_INLINE bool differ(__m256 left, __m256 right) {
    return _mm256_movemask_ps(_mm256_cmp_ps(left, right, _CMP_NEQ_UQ)) != 0;
  }
};

// Heads and tails round with the same instructions, so that NaNs too get the same bits.
struct LastLane : OneLane {
  static COREHOOKS_INLINE void store_copy(float* to, float value) { *to = value; }
  template <class T>
  static COREHOOKS_INLINE void store_copy(T* to, float value) {
    to->x = _mm_extract_epi16(EightLanes<false>::narrow(_mm256_set1_ps(value), T{}), 0);
  }
};

// The hardware's own prefetcher stops at the end of each page.
template <class T>
COREHOOKS_INLINE void prefetch_block(const T* block) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + kPrefetchAhead * sizeof(T);
  for (size_t byte = 0; byte < kBlock * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
}

template <class K, bool Large>
void sweep_span(const Job& job, Span span) {
  constexpr bool Streaming = Large && K::kCopies;
  const auto row = K::row_of(job, span.row);
  const Weights weights = job.weights;
  int64_t at = span.begin;
  if constexpr (Streaming) {
    // Streaming stores fault unless they are aligned.
    for (; at < span.end && reinterpret_cast<uintptr_t>(row.copy() + at) % 32 != 0; ++at) {
      sweep_at<K, LastLane>(row, at, weights);
    }
  }
  if constexpr (Large) {
    for (; at + kBlock <= span.end; at += kBlock) {
      prefetch_block(row.source() + at);
      for (int k = 0; k < K::kAverages; ++k) prefetch_block(row.average(k) + at);
      for (int i = 0; i < kBlock; i += 8) sweep_at<K, EightLanes<Streaming>>(row, at + i, weights);
    }
  }
  for (; at + 8 <= span.end; at += 8) sweep_at<K, EightLanes<Streaming>>(row, at, weights);
  for (; at < span.end; ++at) sweep_at<K, LastLane>(row, at, weights);
}

}  // namespace
}  // namespace corehooks::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace corehooks::cpu {

SpanLoop avx2_loop(const Job& job, bool large) {
  SpanLoop loop = nullptr;
  with_kernel(job, [&](auto kernel) {
    using K = decltype(kernel);
    loop = large ? sweep_span<K, true> : sweep_span<K, false>;
  });
  return loop;
}

void avx2_fence() { _mm_sfence(); }

}  // namespace corehooks::cpu
#endif
