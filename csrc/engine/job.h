// What a launcher is handed: checked rows, and the number of the kernel to run on them.
#pragma once

#include <cstdint>

namespace corehooks {

constexpr int kMostAverages = 4;
constexpr int kMostColumns = 6 + kMostAverages;

// Each row is tensors of one shape, dense and ordered alike in memory.
struct Rows {
  int64_t count;
  const int64_t* sizes;
  void* const* cells;  // Row by row, the address in each of the kernel's columns.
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
  Rows rows;
  int32_t device;
  Scalar skip;               // Unless it is 0, nothing is written.
  const void* scalars;       // The kernel's Scalars.
  const float* row_scalars;  // Row by row, the values of its kRowScalars.
  float* partials;           // Where a sum leaves its parts.
};

struct Launcher {
  // On a GPU it only queues the work. Nothing of the job has to outlive the call.
  void (*launch)(const Job& job);
  int64_t (*count_partials)(const Job& job);
};

constexpr const char* kLauncherCapsule = "corehooks.Launcher";

}  // namespace corehooks
