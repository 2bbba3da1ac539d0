// Every outside header that the kernels use. They must come before any target pragma.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define COREHOOKS_INLINE __device__ __forceinline__
#elif defined(__GNUC__)
#define COREHOOKS_INLINE inline __attribute__((always_inline))
#else
#define COREHOOKS_INLINE inline
#endif

namespace corehooks {
using torch::headeronly::BFloat16;
using torch::headeronly::Half;
}  // namespace corehooks
