// Plain loops that the compiler vectorises for whichever processor it targets.
#include "loops.h"

namespace corehooks::cpu {
namespace {

template <class K>
struct Portable {
  static float run(const Job& job, Span span, bool /*large*/) {
    const auto cells = CellsOf<K>::of(job.rows, span.row);
    const K kernel = kernel_for<K>(job, cells, span.row);
    if constexpr (kSums<K>) {
      float sums[kBlock] = {};
      int64_t at = span.begin;
      for (; at + kBlock <= span.end; at += kBlock) {
        for (int i = 0; i < kBlock; ++i) sums[i] += cells.template apply<OneLane>(kernel, at + i);
      }
      return finish_sum(kernel, cells, at, span.end, sums);
    } else {
      // The reader of the rows has ruled out overlap, which the compiler cannot know.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#elif defined(__GNUC__)
#pragma GCC ivdep
#endif
      for (int64_t at = span.begin; at < span.end; ++at) cells.template apply<OneLane>(kernel, at);
      return 0;
    }
  }
};

Loop loop_for(const Job& job) { return loop_of<Portable>(job.kernel, Kernels{}); }

}  // namespace

const Launcher* portable_launcher() {
  static const Launcher launcher{[](const Job& job) { launch(job, loop_for(job), nullptr); },
                                 [](const Job& job) { return count_partials(job, loop_for(job)); }};
  return &launcher;
}

}  // namespace corehooks::cpu
