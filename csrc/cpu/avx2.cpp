// The loops for AVX2. Only the code between the two target pragmas may use those instructions.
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

#include "vector_loops.h"

namespace corehooks::cpu {
namespace {

struct Avx2 {
  typedef float Floats __attribute__((vector_size(32)));
  typedef uint32_t Words __attribute__((vector_size(32)));
  static constexpr Words kLanes = {0, 1, 2, 3, 4, 5, 6, 7};

  static COREHOOKS_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
  static COREHOOKS_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(eight(from)); }
  static COREHOOKS_INLINE Floats load(const BFloat16* from) {
    // One shuffle, as a load can fill both halves of the register.
    const __m256i places = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                             0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
    const __m256i twice = _mm256_broadcastsi128_si256(eight(from));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, places));
  }

  // Both registers, rounded to fp16.
  static COREHOOKS_INLINE Words to_halves(Floats first, Floats second) {
    return reinterpret_cast<Words>(_mm256_set_m128i(to_half(second), to_half(first)));
  }
  // The upper half of each word of both registers.
  static COREHOOKS_INLINE Words upper_halves(Words first, Words second) {
    const __m256i packed = _mm256_packus_epi32(reinterpret_cast<__m256i>(first >> 16),
                                               reinterpret_cast<__m256i>(second >> 16));
    return reinterpret_cast<Words>(_mm256_permute4x64_epi64(packed, 0b11'01'10'00));
  }
  static COREHOOKS_INLINE Floats round_to_half(Floats values) {
    return _mm256_cvtph_ps(to_half(values));
  }

  static COREHOOKS_INLINE Floats root(Floats values) { return _mm256_sqrt_ps(values); }
  // A bit for each lane.
  static COREHOOKS_INLINE int differing(Floats left, Floats right) {
    return _mm256_movemask_ps(_mm256_cmp_ps(left, right, _CMP_NEQ_UQ));
  }

  static COREHOOKS_INLINE void stream(void* to, Words words) {
    _mm256_stream_si256(static_cast<__m256i*>(to), reinterpret_cast<__m256i>(words));
  }
  static void fence() { _mm_sfence(); }

 private:
  static COREHOOKS_INLINE __m128i eight(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static COREHOOKS_INLINE __m128i to_half(Floats values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }
};

}  // namespace
}  // namespace corehooks::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const corehooks::Launcher* corehooks::cpu::avx2_launcher() {
  unsigned eax, ebx, ecx, edx;
  const bool supported =
      __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return supported ? &VectorLoops<Avx2>::kLauncher : nullptr;
}
#else
const corehooks::Launcher* corehooks::cpu::avx2_launcher() { return nullptr; }
#endif
