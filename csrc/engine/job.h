// What a launcher is handed: checked rows, and the number of the kernel to run on them.
#pragma once

#include <cstdint>

namespace corehooks {

constexpr int kMostAverages = 4;
constexpr int kMostColumns = 6 + kMostAverages;

// Tensors of one shape, dense and ordered alike in memory.
struct Row {
  int64_t size;
  void* cells[kMostColumns];
};

// A number that the host knows, or one that earlier work on the device has left there.
struct Scalar {
  const float* on_device;
  float value;
};

// The keyword arguments of one call. An op asks for its own by name.
class Arguments {
 public:
  virtual double number(const char* name) = 0;
  virtual void numbers(const char* name, float* values, int count) = 0;
  virtual Scalar scalar(const char* name) = 0;

 protected:
  ~Arguments() = default;
};

struct Job {
  int kernel;  // Its place in ops/all.h.
  const Row* rows;
  int64_t count;
  int32_t device;
  Scalar skip;          // Unless it is 0, nothing is written.
  const void* scalars;  // The kernel's Scalars.
  float* partials;      // Where a sum leaves its parts.
};

struct Launcher {
  // On a GPU it only queues the work. Nothing of the job has to outlive the call.
  void (*launch)(const Job& job);
  int64_t (*count_partials)(const Job& job);
};

constexpr const char* kLauncherCapsule = "corehooks.Launcher";

}  // namespace corehooks
