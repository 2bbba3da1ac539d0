// The CPU's inner loops, one for each instruction set.
#pragma once

#include "../split.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define COREHOOKS_HAS_AVX2 1
#else
#define COREHOOKS_HAS_AVX2 0
#endif

namespace corehooks::cpu {

using SpanLoop = void (*)(const Job&, Span);

SpanLoop portable_loop(const Job& job);

// A `large` job prefetches, and writes its copy past the cache, which saves reading it first. The
// thread must then call avx2_fence before it hands its work over.
SpanLoop avx2_loop(const Job& job, bool large);
void avx2_fence();

}  // namespace corehooks::cpu
