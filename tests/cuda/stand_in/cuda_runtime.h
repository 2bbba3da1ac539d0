// Just enough of CUDA to compile csrc/cuda for the host, with a launcher that checks.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __builtin_assume(condition)

#define EXPECT(condition) \
  ((condition) ? void() : (std::fputs("stand-in: " #condition " is false\n", stderr), std::abort()))

// UBSan holds accesses to this alignment, as a GPU does.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
template <class Word>
Word __ldcs(const Word* from) {
  return *from;
}
template <class Word>
void __stcs(Word* to, Word value) {
  *to = value;
}

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx;

enum cudaError_t { cudaSuccess, cudaErrorNoKernelImageForDevice };
using cudaStream_t = struct Stream*;

namespace stand_in {
inline int guarded_device = -1;
inline cudaStream_t current_stream = nullptr;
inline cudaError_t next_status = cudaSuccess, last_error = cudaSuccess;
// Launches wait here until the launch code has returned, as they would on a stream.
inline std::vector<std::function<void()>> queue;
inline int64_t blocks = 0;
}  // namespace stand_in

inline const char* cudaGetErrorString(cudaError_t) { return "no kernel image"; }
inline cudaError_t cudaGetLastError() { return std::exchange(stand_in::last_error, cudaSuccess); }

template <class Parameter>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameter), dim3 grid, dim3 block, void** arguments,
                             size_t shared_memory, cudaStream_t stream) {
  EXPECT(stand_in::guarded_device >= 0);
  EXPECT(stream == stand_in::current_stream);
  EXPECT(sizeof(Parameter) <= 4096 && std::is_trivially_copyable_v<Parameter>);
  EXPECT(grid.x >= 1 && grid.x <= INT32_MAX && grid.y == 1 && grid.z == 1);
  EXPECT(block.x >= 1 && block.x <= 1024 && block.y == 1 && block.z == 1);
  EXPECT(shared_memory == 0);
  if (stand_in::next_status != cudaSuccess) return stand_in::last_error = stand_in::next_status;
  stand_in::blocks += grid.x;
  stand_in::queue.push_back([=, parameter = *static_cast<Parameter*>(arguments[0])] {
    // Backwards, since a GPU promises no order.
    for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
      for (threadIdx.x = block.x; threadIdx.x-- > 0;) kernel(parameter);
    }
  });
  return cudaSuccess;
}
