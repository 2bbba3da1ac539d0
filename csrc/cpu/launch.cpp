#include "launch.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <vector>

namespace corehooks::cpu {
namespace {

using Split = Chunks<8192>;
// Below this many elements in all columns, threads save microseconds, and lose far more if a core
// is busy.
constexpr int64_t kParallelFrom = 1 << 20;
constexpr int64_t kLargeFrom = 1 << 22;
constexpr int64_t kChunksPerClaim = 32;

}  // namespace

// One for each chunk, so that a sum does not depend on the number of threads.
int64_t count_partials(const Job& job, Loop loop) {
  int64_t chunks = 0;
  for (int64_t row = 0; loop.sums && row < job.rows.count; ++row) {
    chunks += Split::in(job.rows.sizes[row]);
  }
  return chunks;
}

void launch(const Job& job, Loop loop, void (*finish)()) {
  if ((job.skip.on_device ? *job.skip.on_device : job.skip.value) != 0) return;
  const int64_t* sizes = job.rows.sizes;
  std::vector<int64_t> first_chunks(job.rows.count);
  int64_t chunks = 0, elements = 0;
  for (int64_t row = 0; row < job.rows.count; ++row) {
    first_chunks[row] = chunks;
    chunks += Split::in(sizes[row]);
    elements += sizes[row];
  }

  const bool large = elements >= kLargeFrom;
  const auto run = [&](int64_t first, int64_t last) {
    int64_t row = Split::locate(first_chunks.data(), sizes, job.rows.count, first).row;
    for (int64_t chunk = first; chunk < last; ++chunk) {
      while (row + 1 < job.rows.count && first_chunks[row + 1] <= chunk) ++row;
      const Span span = Split::span(row, chunk - first_chunks[row], sizes[row]);
      const float partial = loop.run(job, span, large);
      if (loop.sums) job.partials[chunk] = partial;
    }
  };
  if (!large) {
    // Fixed shares, so each thread finds its own in its cache again.
    torch::stable::parallel_for(0, chunks, elements * loop.columns < kParallelFrom ? chunks : 1,
                                run);
    return;
  }
  // Threads claim work as they go, so a slow core or many short chunks hold nobody up.
  std::atomic<int64_t> claimed{0};
  torch::stable::parallel_for(0, chunks, 1, [&](int64_t, int64_t) {
    for (int64_t first; (first = claimed.fetch_add(kChunksPerClaim)) < chunks;) {
      run(first, std::min(first + kChunksPerClaim, chunks));
    }
    if (finish) finish();
  });
}

}  // namespace corehooks::cpu
