// A plain loop that the compiler vectorises for whichever processor it targets.
#include "../element.h"
#include "spans.h"

namespace corehooks::cpu {
namespace {

template <class K>
void sweep_span(const Job& job, Span span) {
  const auto row = K::row_of(job, span.row);
  const Weights weights = job.weights;
  // The caller has ruled out overlap, which the compiler cannot know.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#elif defined(__GNUC__)
#pragma GCC ivdep
#endif
  for (int64_t at = span.begin; at < span.end; ++at) sweep_at<K, OneLane>(row, at, weights);
}

}  // namespace

SpanLoop portable_loop(const Job& job) {
  SpanLoop loop = nullptr;
  with_kernel(job, [&](auto kernel) { loop = sweep_span<decltype(kernel)>; });
  return loop;
}

}  // namespace corehooks::cpu
