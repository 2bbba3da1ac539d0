// What the parts of the simulated card ask of each other.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>

namespace c10 {
struct Allocator;
}

namespace simulator {

constexpr int kCards = 2;

// streams.cpp
int current_card();
void* current_stream_handle(int card);
// Does this once the host has waited for all that is now on the card's current stream.
void when_waited_for(int card, std::function<void()> arrive);
// The host waits for the card's current stream, which torch.cuda.set_sync_debug_mode may forbid.
void synchronize(int card, const char* cause);
bool is_capturing();
// Adds to the graph that is being captured. The graph keeps whatever `work` holds.
void capture(std::function<void()> work);

// memory.cpp
c10::Allocator* card_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
void install_allocators();

// While one lives, what torch's CPU kernels allocate in this thread is memory of that card.
class AllocatingOn {
 public:
  explicit AllocatingOn(int card);
  ~AllocatingOn();

 private:
  int previous_;
};

}  // namespace simulator
