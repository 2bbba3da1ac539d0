#pragma once

#include "../engine/job.h"

namespace corehooks::cuda {

// Queues a job on its device's current stream.
const Launcher* launcher();

}  // namespace corehooks::cuda
