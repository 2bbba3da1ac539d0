// What the C that ptx.py writes is made of, and what cuda_runtime.cpp hands to it.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MOST_ACCESSES 256

struct Range {
  uint64_t begin, end;
};

struct Launch {
  uint64_t parameter;                 // The address of the kernel's one struct.
  struct Range known[MOST_ACCESSES];  // The allocation that each instruction last touched.
  uint64_t fault;                     // The address at which a thread stopped.
};

// A kernel returns 0, or one of these, which are CUDA's own numbers.
enum { kIllegalAddress = 700, kMisalignedAddress = 716 };

#ifdef __cplusplus
extern "C" {
#endif
// The allocation of the current card that has this address, or an empty range. See memory.cpp.
struct Range simulated_allocation_at(uint64_t address);
#ifdef __cplusplus
}
#else

#define STOP(error, at) return launch->fault = (at), (error)

static __attribute__((noinline)) int is_allocated(struct Range* known, uint64_t at, size_t size) {
  *known = simulated_allocation_at(at);
  return at + size <= known->end;
}

#define CHECK_GLOBAL(access, at, size)                                                     \
  if ((at) % (size)) STOP(kMisalignedAddress, at);                                         \
  if (((at) < launch->known[access].begin || (at) + (size) > launch->known[access].end) && \
      !is_allocated(&launch->known[access], at, size))                                     \
  STOP(kIllegalAddress, at)

#define CHECK_PARAMETER(at, size, bytes) \
  if ((at) - launch->parameter > (bytes) - (size)) STOP(kIllegalAddress, at)

// PTX clamps the distance, where C leaves a long one undefined.
#define SHIFT_LEFT(value, by) ((uint32_t)(by) < 8 * sizeof(value) ? (value) << (by) : 0)
#define SHIFT_RIGHT(value, by) \
  ((uint32_t)(by) < 8 * sizeof(value) ? (value) >> (by) : (value) >> (8 * sizeof(value) - 1) >> 1)

static inline float as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

static inline uint32_t as_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

static inline float from_bf16(uint16_t bits) { return as_float((uint32_t)bits << 16); }

static inline float from_f16(uint16_t bits) {
  _Float16 value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// Toward zero. PTX clamps, where C leaves a value out of range undefined.
static inline int32_t to_s32(float value) {
  if (isnan(value)) return 0;
  return value >= 0x1p31f ? INT32_MAX : value <= -0x1p31f ? INT32_MIN : (int32_t)value;
}

// A card's conversions give 0x7fff for any NaN.
static inline uint16_t to_bf16(float value) {
  const uint32_t bits = as_bits(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline uint16_t to_f16(float value) {
  const _Float16 narrow = value;
  uint16_t bits;
  memcpy(&bits, &narrow, sizeof(bits));
  return isnan(value) ? 0x7fff : bits;
}
#endif
