// The op schemas, and the CPU's share of the work among threads.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>

#include "../arguments.h"
#include "spans.h"

#if COREHOOKS_HAS_AVX2
#include <cpuid.h>
#endif

namespace corehooks::cpu {
namespace {

using torch::stable::Tensor;

// Below this many elements, threads save microseconds, and lose far more if a core is busy.
constexpr int64_t kParallelFrom = 1 << 19;
// From this many elements on, a job does not stay in the cache from one call to the next.
constexpr int64_t kLargeFrom = 1 << 22;
constexpr int64_t kChunksPerClaim = 32;

bool has_avx2() {
#if COREHOOKS_HAS_AVX2
  static const bool supported = [] {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
  }();
  return supported;
#else
  return false;
#endif
}

void sweep(Tensor /*anchor*/, Tensor table, int64_t source, int64_t copy,
           std::vector<double> weights, bool refresh, bool portable) {
  const Job job = parse_job(table, source, copy, weights, refresh);
  const int64_t columns = table.size(1);
  std::vector<int64_t> sizes(job.rows), first_chunks(job.rows);
  int64_t chunks = 0, elements = 0;
  for (int64_t row = 0; row < job.rows; ++row) {
    sizes[row] = job.table[row * columns];
    first_chunks[row] = chunks;
    chunks += chunks_in(sizes[row]);
    elements += sizes[row];
  }

  const bool large = elements >= kLargeFrom;
  SpanLoop loop = portable_loop(job);
  void (*fence)() = nullptr;
#if COREHOOKS_HAS_AVX2
  if (!portable && has_avx2()) {
    loop = avx2_loop(job, large);
    fence = avx2_fence;
  }
#endif

  const auto run = [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      loop(job, locate(first_chunks.data(), sizes.data(), job.rows, chunk));
    }
  };
  if (!large) {
    // Fixed shares, so each thread finds its own in its cache again.
    torch::stable::parallel_for(0, chunks, elements < kParallelFrom ? chunks : 1, run);
    return;
  }
  // Threads claim work as they go, so a slow core or many short chunks hold nobody up.
  std::atomic<int64_t> claimed{0};
  torch::stable::parallel_for(0, chunks, 1, [&](int64_t, int64_t) {
    for (int64_t first; (first = claimed.fetch_add(kChunksPerClaim)) < chunks;) {
      run(first, std::min(first + kChunksPerClaim, chunks));
    }
    if (fence) fence();
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(corehooks, m) {
  m.def(COREHOOKS_SWEEP_SCHEMA);
  m.def("has_avx2() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(corehooks, CPU, m) { m.impl("sweep", TORCH_BOX(&sweep)); }

STABLE_TORCH_LIBRARY_IMPL(corehooks, CompositeExplicitAutograd, m) {
  m.impl("has_avx2", TORCH_BOX(&has_avx2));
}

}  // namespace corehooks::cpu
