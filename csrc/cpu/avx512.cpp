// The loops for AVX-512. Only the code between the two target pragmas may use those instructions.
#include "launch.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
// GCC 12 says so of its own intrinsics, which start from an undefined register.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "vector_loops.h"

namespace corehooks::cpu {
namespace {

// As Avx2, which says what each member does.
struct Avx512 {
  typedef float Floats __attribute__((vector_size(64)));
  typedef uint32_t Words __attribute__((vector_size(64)));
  static constexpr Words kLanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  static COREHOOKS_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static COREHOOKS_INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(sixteen(from)); }
  static COREHOOKS_INLINE Floats load(const BFloat16* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(sixteen(from)), 16));
  }

  static COREHOOKS_INLINE Words to_halves(Floats first, Floats second) {
    const __m512i lower = _mm512_castsi256_si512(to_half(first));
    return reinterpret_cast<Words>(_mm512_inserti64x4(lower, to_half(second), 1));
  }
  static COREHOOKS_INLINE Words upper_halves(Words first, Words second) {
    const Words odd_places = kLanes * 0x40004 + 0x30001;  // 1, 3, 5, ... in 16 bits each.
    return reinterpret_cast<Words>(_mm512_permutex2var_epi16(reinterpret_cast<__m512i>(first),
                                                             reinterpret_cast<__m512i>(odd_places),
                                                             reinterpret_cast<__m512i>(second)));
  }
  static COREHOOKS_INLINE Floats round_to_half(Floats values) {
    return _mm512_cvtph_ps(to_half(values));
  }

  static COREHOOKS_INLINE Floats root(Floats values) { return _mm512_sqrt_ps(values); }
  static COREHOOKS_INLINE int differing(Floats left, Floats right) {
    return _mm512_cmp_ps_mask(left, right, _CMP_NEQ_UQ);
  }

  static COREHOOKS_INLINE void stream(void* to, Words words) {
    _mm512_stream_si512(static_cast<__m512i*>(to), reinterpret_cast<__m512i>(words));
  }
  static void fence() { _mm_sfence(); }

 private:
  static COREHOOKS_INLINE __m256i sixteen(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  static COREHOOKS_INLINE __m256i to_half(Floats values) {
    return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }
};

}  // namespace
}  // namespace corehooks::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const corehooks::Launcher* corehooks::cpu::avx512_launcher() {
  const bool supported = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return supported ? &VectorLoops<Avx512>::kLauncher : nullptr;
}
#else
const corehooks::Launcher* corehooks::cpu::avx512_launcher() { return nullptr; }
#endif
