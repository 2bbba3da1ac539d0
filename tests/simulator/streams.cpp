// The cards, streams, events and graphs that torch sees.
//
// Work runs at once, in the order in which it is queued, but for copies to the host. Each stream
// and event knows which of those come before it, and they arrive when the host waits for it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>
#include <vector>

#include "simulator.h"

namespace simulator {
namespace {

using c10::Device, c10::DeviceIndex, c10::Stream;

// By the order in which they were queued. One that has arrived is an empty function.
using Copies = std::map<int64_t, std::shared_ptr<std::function<void()>>>;
using Graph = std::vector<std::function<void()>>;

std::recursive_mutex lock;
auto& pending = *new std::map<std::pair<int, c10::StreamId>, Copies>;
int64_t copies_queued = 0, streams_made = 0, synchronizations = 0;
bool synchronizing_is_an_error = false;
Graph* capturing = nullptr;
thread_local DeviceIndex card_of_thread = 0;
thread_local c10::StreamId streams_of_thread[kCards] = {};

Copies& copies_on(const Stream& stream) {
  Copies& copies = pending[{stream.device_index(), stream.id()}];
  std::erase_if(copies, [](const auto& entry) { return !*entry.second; });
  return copies;
}

void arrive(const Copies& copies) {
  TORCH_CHECK(!capturing, "The host may not wait while a stream is capturing.");
  for (const auto& [_, copy] : copies) {
    if (*copy) std::exchange(*copy, nullptr)();
  }
}

void count_synchronization(const char* cause) {
  ++synchronizations;
  TORCH_CHECK(!synchronizing_is_an_error, "called a synchronizing CUDA operation: ", cause);
}

struct Cards final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kCards; }
  Device getDevice() const override { return {c10::kCUDA, card_of_thread}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) card_of_thread = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kCards, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Device resolved(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, resolved(device), streams_of_thread[resolved(device).index()]);
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, resolved(device));
  }
  Stream getNewStream(Device device, int) const override {
    const std::lock_guard guard(lock);
    return Stream(Stream::UNSAFE, resolved(device), ++streams_made);
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    streams_of_thread[stream.device_index()] = stream.id();
    return previous;
  }
  bool isStreamCapturing(const Stream&) const override { return capturing; }
  void synchronizeStream(const Stream& stream) const override {
    const std::lock_guard guard(lock);
    count_synchronization("Stream.synchronize");
    arrive(copies_on(stream));
  }
  void synchronizeDevice(DeviceIndex card) const override {
    const std::lock_guard guard(lock);
    count_synchronization("torch.cuda.synchronize");
    for (const auto& [place, copies] : pending) {
      if (place.first == card) arrive(copies);
    }
  }

  // An event is the copies that came before it. As in torch, waiting for one is never an error.
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    const std::lock_guard guard(lock);
    destroyEvent(*event, 0);
    *event = new Copies(copies_on(stream));
  }
  void block(void* event, const Stream& stream) const override {
    const std::lock_guard guard(lock);
    if (event) copies_on(stream).merge(Copies(*static_cast<Copies*>(event)));
  }
  void synchronizeEvent(void* event) const override {
    const std::lock_guard guard(lock);
    if (event) arrive(*static_cast<Copies*>(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Copies*>(event);
  }
};

}  // namespace

int current_card() { return card_of_thread; }

void* current_stream_handle(int card) {
  return reinterpret_cast<void*>(streams_of_thread[card] * kCards + card);
}

void when_waited_for(int card, std::function<void()> arrive) {
  const std::lock_guard guard(lock);
  copies_on(Cards().getStream(Device(c10::kCUDA, card)))[++copies_queued] =
      std::make_shared<std::function<void()>>(std::move(arrive));
}

void synchronize(int card, const char* cause) {
  const std::lock_guard guard(lock);
  count_synchronization(cause);
  arrive(copies_on(Cards().getStream(Device(c10::kCUDA, card))));
}

bool is_capturing() { return capturing; }
void capture(std::function<void()> work) { capturing->push_back(std::move(work)); }

extern "C" {
int simulated_current_card() { return card_of_thread; }
void simulated_set_card(int card) { card_of_thread = card; }
int64_t simulated_synchronizations() { return synchronizations; }
int64_t simulated_streams_made() { return streams_made; }
void simulated_forbid_synchronizing(bool forbid) { synchronizing_is_an_error = forbid; }
bool simulated_synchronizing_is_forbidden() { return synchronizing_is_an_error; }
bool simulated_is_capturing() { return capturing; }
void simulated_begin_capture() { capturing = new Graph; }
void* simulated_end_capture() { return std::exchange(capturing, nullptr); }
void simulated_replay(void* graph) {
  for (const auto& work : *static_cast<Graph*>(graph)) work();
}
}

C10_REGISTER_GUARD_IMPL(CUDA, Cards);

}  // namespace simulator

namespace at {

// torch looks for a class of this name, once. So the library must load before torch does.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulator::kCards; }
  DeviceIndex getCurrentDevice() const override { return simulator::current_card(); }
  DeviceIndex current_device() const override { return simulator::current_card(); }
  Allocator* getCUDADeviceAllocator() const override { return simulator::card_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return simulator::pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return simulator::is_pinned(data); }
  // The CPU's kernels draw the random numbers.
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
