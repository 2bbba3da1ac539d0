// The CPU's launchers, one for each instruction set.
#pragma once

#include "../engine/job.h"
#include "../engine/split.h"

namespace corehooks::cpu {

const Launcher* portable_launcher();
// Null where the processor lacks the instructions.
const Launcher* avx2_launcher();
const Launcher* avx512_launcher();

// One kernel's inner loop. A `large` job does not stay in the cache from one call to the next.
struct Loop {
  float (*run)(const Job& job, Span span, bool large);  // Returns the span's part of a sum.
  int columns;
  bool sums;
};

// Shares the job among torch's threads. Each calls `finish`, if given, after a large one.
void launch(const Job& job, Loop loop, void (*finish)());
int64_t count_partials(const Job& job, Loop loop);

}  // namespace corehooks::cpu
