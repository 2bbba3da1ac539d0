// What one call does, and the choice of the kernel that does it.
//
// Every op is one sweep over a table of tensors: read a source element once, optionally write it
// to a copy of another dtype, and blend it into up to kMaxAverages fp32 averages.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define COREHOOKS_INLINE __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define COREHOOKS_INLINE inline __attribute__((always_inline))
#else
#define COREHOOKS_INLINE inline
#endif

namespace corehooks {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// These numbers and the table's columns are mirrored in corehooks/ops/_native.py.
constexpr int kMaxAverages = 4;
enum class Dtype : int64_t { None = 0, Float = 1, BFloat16 = 2, Half = 3 };

struct Weights {
  float of[kMaxAverages];  // 1 - decay, for each average
};

struct Job {
  // A row per tensor: its length, then the addresses of its source, its copy if the job has one,
  // and its averages. The tensors of a row are dense and ordered alike in memory.
  const int64_t* table;
  int64_t rows;
  Dtype source;
  Dtype copy;
  int averages;
  bool refresh;  // The one "average" is a master weight, refreshed from the source.
  Weights weights;
};

template <class SourceType, class CopyType, int Averages, bool Refresh = false>
struct Kernel {
  using Source = SourceType;
  using Copy = CopyType;
  static constexpr bool kCopies = !std::is_void_v<Copy>;
  static constexpr bool kRefresh = Refresh;
  static constexpr int kAverages = Averages;
  static constexpr int kPointers = 1 + kCopies + Averages;
  static constexpr int kColumns = 1 + kPointers;

  struct Row {
    void* pointers[kPointers];

    COREHOOKS_INLINE const Source* source() const { return static_cast<Source*>(pointers[0]); }
    COREHOOKS_INLINE Copy* copy() const { return static_cast<Copy*>(pointers[1]); }
    COREHOOKS_INLINE float* average(int index) const {
      return static_cast<float*>(pointers[1 + kCopies + index]);
    }
  };

  static int64_t size_of(const Job& job, int64_t row) { return job.table[row * kColumns]; }

  static Row row_of(const Job& job, int64_t row) {
    Row result;
    for (int column = 0; column < kPointers; ++column) {
      result.pointers[column] = reinterpret_cast<void*>(job.table[row * kColumns + 1 + column]);
    }
    return result;
  }
};

namespace detail {

template <class Source, class Copy, int Fewest, int Most, class Run>
bool with_averages(const Job& job, Run& run) {
  if (job.averages == Fewest) {
    run(Kernel<Source, Copy, Fewest>{});
    return true;
  }
  if constexpr (Fewest < Most) return with_averages<Source, Copy, Fewest + 1, Most>(job, run);
  return false;
}

template <class Low, class Run>
bool with_low_precision_source(const Job& job, Run& run) {
  if (job.refresh) {
    run(Kernel<Low, void, 1, true>{});
    return true;
  }
  if (job.copy == Dtype::None) return with_averages<Low, void, 1, kMaxAverages>(job, run);
  return job.copy == Dtype::Float && with_averages<Low, float, 0, 0>(job, run);
}

template <class Run>
bool with_float_source(const Job& job, Run& run) {
  if (job.refresh) return false;
  switch (job.copy) {
    case Dtype::None: return with_averages<float, void, 1, kMaxAverages>(job, run);
    case Dtype::Float: return with_averages<float, float, 0, kMaxAverages>(job, run);
    case Dtype::BFloat16: return with_averages<float, BFloat16, 0, kMaxAverages>(job, run);
    case Dtype::Half: return with_averages<float, Half, 0, kMaxAverages>(job, run);
  }
  return false;
}

}  // namespace detail

// Calls run(Kernel<...>{}) with the kernel that fits the job.
template <class Run>
void with_kernel(const Job& job, Run run) {
  const bool found =
      (job.source == Dtype::Float && detail::with_float_source(job, run)) ||
      (job.source == Dtype::BFloat16 && detail::with_low_precision_source<BFloat16>(job, run)) ||
      (job.source == Dtype::Half && detail::with_low_precision_source<Half>(job, run));
  if (!found) throw std::invalid_argument("corehooks: no kernel for these dtypes");
}

}  // namespace corehooks
