// The memory of the simulated cards. It is the host's, with a record of which card owns what.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "ptx_helpers.h"
#include "simulator.h"

namespace simulator {
namespace {

constexpr int kHost = -1, kPinned = kCards;

struct Allocation {
  size_t bytes;
  int owner;  // A card, or kPinned.
};

struct Usage {
  size_t now = 0, peak = 0, limit = SIZE_MAX;
};

std::mutex lock;
auto& allocations = *new std::map<uint64_t, Allocation>;  // Tensors may outlive any destructor.
Usage usage[kCards + 1];
thread_local int allocating_on = kHost;

void release(void* data) {
  const std::lock_guard guard(lock);
  const auto found = allocations.find(reinterpret_cast<uint64_t>(data));
  usage[found->second.owner].now -= found->second.bytes;
  allocations.erase(found);
  std::free(data);
}

c10::DataPtr allocate_for(int owner, size_t bytes, c10::Device label) {
  if (!bytes) return {nullptr, label};
  void* data = nullptr;
  {
    const std::lock_guard guard(lock);
    Usage& used = usage[owner];
    TORCH_CHECK_WITH(OutOfMemoryError,
                     used.now + bytes <= used.limit && !posix_memalign(&data, 512, bytes),
                     "CUDA out of memory on the simulated card. Tried to allocate ", bytes);
    used.peak = std::max(used.peak, used.now += bytes);
    allocations[reinterpret_cast<uint64_t>(data)] = {bytes, owner};
  }
  c10::reportMemoryUsageToProfiler(data, bytes, 0, 0, label);
  std::memset(data, 0xff, bytes);  // NaN in every float type, for whoever reads it unwritten.
  return {data, data, release, label};
}

std::pair<Range, int> find(uint64_t address) {
  const std::lock_guard guard(lock);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return {{}, kHost};
  const auto& [begin, allocation] = *--found;
  if (address >= begin + allocation.bytes) return {{}, kHost};
  return {{begin, begin + allocation.bytes}, allocation.owner};
}

struct Allocator : c10::Allocator {
  explicit Allocator(c10::DataPtr (*how)(size_t)) : how(how) {}
  c10::DataPtr allocate(size_t bytes) override { return how(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  c10::DataPtr (*how)(size_t);
};

c10::DataPtr allocate_for_a_cpu_kernel(size_t bytes) {
  if (allocating_on == kHost) return c10::GetDefaultCPUAllocator()->allocate(bytes);
  return allocate_for(allocating_on, bytes, c10::kCPU);
}

}  // namespace

AllocatingOn::AllocatingOn(int card) : previous_(std::exchange(allocating_on, card)) {}
AllocatingOn::~AllocatingOn() { allocating_on = previous_; }

c10::Allocator* card_allocator() {
  static auto* allocator = new Allocator([](size_t bytes) {
    // A CPU kernel that resizes a tensor must see it stay on the CPU.
    if (allocating_on != kHost) return allocate_for_a_cpu_kernel(bytes);
    return allocate_for(current_card(), bytes, c10::Device(c10::kCUDA, current_card()));
  });
  return allocator;
}

// As torch's own, it rounds each request up to a power of two.
c10::Allocator* pinned_allocator() {
  static auto* allocator = new Allocator([](size_t bytes) {
    return allocate_for(kPinned, bytes ? std::bit_ceil(bytes) : 0, c10::kCPU);
  });
  return allocator;
}

bool is_pinned(const void* address) {
  return find(reinterpret_cast<uint64_t>(address)).second == kPinned;
}

void install_allocators() {
  c10::SetAllocator(c10::kCUDA, card_allocator());
  c10::SetCPUAllocator(new Allocator(allocate_for_a_cpu_kernel), /*priority=*/1);
}

extern "C" {

Range simulated_allocation_at(uint64_t address) {
  const auto [range, owner] = find(address);
  return owner == current_card() ? range : Range{};
}

size_t simulated_bytes_in_use(int owner) { return usage[owner].now; }
size_t simulated_peak_bytes(int owner) { return usage[owner].peak; }
void simulated_reset_peak(int owner) { usage[owner].peak = usage[owner].now; }
void simulated_set_limit(int owner, size_t bytes) { usage[owner].limit = bytes; }

void simulated_resize(c10::StorageImpl* storage, size_t bytes) {
  c10::DataPtr data = allocate_for(storage->device().index(), bytes, storage->device());
  if (const size_t kept = std::min(bytes, storage->nbytes())) {
    std::memcpy(data.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}
}

}  // namespace simulator
