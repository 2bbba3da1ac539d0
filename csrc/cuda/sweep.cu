// The CUDA kernel and its launch code.
//
// There are no barriers and no shared memory, so tests/cuda compiles this very file for the host
// and runs every thread of it under the sanitizers.
#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/headeronly/util/Exception.h>

#include <limits>

#include "../element.h"
#include "../split.h"
#include "sweep.h"

namespace corehooks::cuda {
namespace {

constexpr int kThreads = 256;
// Allows a thread 64 registers, or 128 for many averages. Left to choose, the compiler spills.
template <class K>
constexpr int kBlocksPerProcessor = K::kAverages <= 2 ? 4 : 2;
constexpr int kVectorBytes = 16;

template <class T, int Count>
struct alignas(kVectorBytes) Pack {
  T at[Count];
};

template <int Count>
__device__ __forceinline__ Pack<float, Count> blend(Pack<float, Count> average,
                                                    Pack<float, Count> source, float weight) {
  for (int i = 0; i < Count; ++i) {
    average.at[i] = corehooks::blend(average.at[i], source.at[i], weight);
  }
  return average;
}

template <int Count>
__device__ __forceinline__ Pack<float, Count> refresh(Pack<float, Count> master,
                                                      Pack<float, Count> rounded,
                                                      Pack<float, Count> parameter) {
  for (int i = 0; i < Count; ++i) {
    master.at[i] = corehooks::refresh(master.at[i], rounded.at[i], parameter.at[i]);
  }
  return master;
}

// Count adjacent elements, moved 128 bits at a time.
template <int Count>
struct PackedLanes {
  using Floats = Pack<float, Count>;

  template <class To, class From>
  static __device__ __forceinline__ Pack<To, Count> convert(Pack<From, Count> from) {
    Pack<To, Count> to;
    for (int i = 0; i < Count; ++i) to.at[i] = static_cast<To>(from.at[i]);
    return to;
  }

  // The compiler splits plain loads and stores. These also keep data used once out of the cache.
  template <class T>
  static __device__ __forceinline__ Floats load(const T* from) {
    uint4 words[Count * sizeof(T) / kVectorBytes];
    for (size_t i = 0; i < sizeof(words) / kVectorBytes; ++i) {
      words[i] = __ldcs(reinterpret_cast<const uint4*>(from) + i);
    }
    Pack<T, Count> pack;
    memcpy(&pack, words, sizeof(words));
    return convert<float>(pack);
  }
  template <class T>
  static __device__ __forceinline__ void store(T* to, Floats values) {
    const Pack<T, Count> pack = convert<T>(values);
    uint4 words[sizeof(pack) / kVectorBytes];
    memcpy(words, &pack, sizeof(words));
    for (size_t i = 0; i < sizeof(words) / kVectorBytes; ++i) {
      __stcs(reinterpret_cast<uint4*>(to) + i, words[i]);
    }
  }
  template <class T>
  static __device__ __forceinline__ void store_copy(T* to, Floats values) {
    store(to, values);
  }

  template <class T>
  static __device__ __forceinline__ Floats round_to(Floats values) {
    return convert<float>(convert<T>(values));
  }
  static __device__ __forceinline__ bool differ(Floats left, Floats right) {
    bool any = false;
    for (int i = 0; i < Count; ++i) any |= left.at[i] != right.at[i];
    return any;
  }
};

// Some rows of the table, passed by value as the kernel's parameter. So a launch needs no device
// memory and no transfer, nothing has to outlive the call, and a CUDA graph can capture it.
template <class K>
struct Batch {
  // The 4 KiB of parameters that every driver accepts.
  static constexpr int kCapacity =
      (4096 - 32) / (sizeof(typename K::Row) + sizeof(int64_t) + sizeof(int32_t));

  typename K::Row rows[kCapacity];
  int64_t sizes[kCapacity];
  int32_t first_chunks[kCapacity];
  int32_t count;
  Weights weights;
};

// __grid_constant__ lets the batch be indexed where it lies, without a copy in local memory.
template <class K>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<K>)
    sweep_kernel(const __grid_constant__ Batch<K> batch) {
  // Enough elements for 128 bits of the narrowest dtype.
  constexpr bool kAllFloat = std::is_same_v<typename K::Source, float> &&
                             (!K::kCopies || std::is_same_v<typename K::Copy, float>);
  constexpr int kLanes = kAllFloat ? 4 : 8;

  const Span span =
      locate(batch.first_chunks, batch.sizes, batch.count, static_cast<int32_t>(blockIdx.x));
  const typename K::Row row = batch.rows[span.row];
  uintptr_t address_bits = 0;
  for (int i = 0; i < K::kPointers; ++i) {
    // Pointers from a table would otherwise get the slower generic loads and stores.
    __builtin_assume(__isGlobal(row.pointers[i]));
    address_bits |= reinterpret_cast<uintptr_t>(row.pointers[i]);
  }

  const int length = static_cast<int>(span.end - span.begin);
  const int packed = address_bits % kVectorBytes == 0 ? length / kLanes * kLanes : 0;
  for (int at = threadIdx.x * kLanes; at < packed; at += kThreads * kLanes) {
    sweep_at<K, PackedLanes<kLanes>>(row, span.begin + at, batch.weights);
  }
  for (int at = packed + threadIdx.x; at < length; at += kThreads) {
    sweep_at<K, OneLane>(row, span.begin + at, batch.weights);
  }
}

template <class K>
void launch_batches(const Job& job, cudaStream_t stream) {
  static_assert(sizeof(Batch<K>) <= 4096);
  for (int64_t row = 0; row < job.rows;) {
    Batch<K> batch{};
    batch.weights = job.weights;
    int64_t chunks = 0;
    for (; row < job.rows && batch.count < Batch<K>::kCapacity; ++row) {
      const int64_t size = K::size_of(job, row);
      batch.rows[batch.count] = K::row_of(job, row);
      batch.sizes[batch.count] = size;
      batch.first_chunks[batch.count++] = static_cast<int32_t>(chunks);
      chunks += chunks_in(size);
    }
    if (chunks == 0) continue;
    // 2^44 elements, far more than any device holds.
    STD_TORCH_CHECK(chunks <= std::numeric_limits<int32_t>::max(), "corehooks: grid too large");
    void* arguments[] = {&batch};
    const cudaError_t status = cudaLaunchKernel(
        sweep_kernel<K>, dim3(static_cast<unsigned>(chunks)), dim3(kThreads), arguments, 0, stream);
    if (status != cudaSuccess) {
      cudaGetLastError();  // Or torch's next launch would report this error as its own.
      STD_TORCH_CHECK(false, "corehooks: kernel launch failed: ", cudaGetErrorString(status));
    }
  }
}

}  // namespace

void launch(const Job& job, int32_t device) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  with_kernel(job, [&](auto kernel) {
    launch_batches<decltype(kernel)>(job, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace corehooks::cuda
