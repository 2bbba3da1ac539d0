#pragma once

#include "../job.h"

namespace corehooks::cuda {

// Queues the job on the device's current stream. The table may be freed as soon as this returns.
void launch(const Job& job, int32_t device);

}  // namespace corehooks::cuda
