// Runs every kernel on fixed numbers, and prints a hash of what each wrote. SOURCE and LAUNCHER
// name the instruction set. It needs torch's headers, but none of its libraries.
#include <termios.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <vector>

#include SOURCE

namespace corehooks::cpu {

static bool is_large;

// In the place of launch.cpp, which asks torch for threads.
int64_t count_partials(const Job&, Loop loop) { return loop.sums; }
void launch(const Job& job, Loop loop, void (*)()) {
  *job.partials = loop.run(job, {0, 0, job.rows.sizes[0]}, is_large);
}

namespace {

constexpr int64_t kSize = 4123;  // Whole blocks, a whole register of any width, and a tail.

// The engine's own are compiled for the instruction set, and cannot be called from here.
template <class To, class From>
To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

struct FixedArguments final : Arguments {
  double number(const char* name) override { return std::string(name) == "beta2" ? 0.999 : 0.3; }
  void numbers(const char*, float* values, int count) override {
    for (int i = 0; i < count; ++i) values[i] = 0.1f / (i + 1);
  }
  Scalar scalar(const char* name) override {
    return {nullptr, std::string(name) == "skip" ? 0.0f : 0.7f};
  }
};

// Mostly ordinary numbers. With `wild`, also any bits at all, and those that rounding finds hard.
float next_number(bool wild) {
  static uint64_t state = 1;
  state = state * 6364136223846793005 + 1442695040888963407;
  const uint32_t bits = state >> 32, choice = wild ? state >> 24 & 15 : 15;
  const float special[] = {0.0f, -0.0f, INFINITY, -INFINITY, NAN, 1e-41f, 65520.0f, 3e19f};
  if (choice == 0) return special[bits % 8];
  if (choice == 1) return same_bits<float>(bits);
  if (choice == 2) return same_bits<float>((bits & 0xffff0000) | 0x8000);
  return same_bits<float>((bits & 0x83ffffff) | 0x3c000000);
}

template <class C>
void* new_column(bool wild) {
  auto* values = new typename C::Type[kSize];
  for (int64_t i = 0; i < kSize; ++i) values[i] = next_number(wild);
  if (C::kAccess == Access::kPerRow) values[0] = 4.0f;
  return values;
}

// Processors differ in the bits of a NaN.
void add_to(uint64_t& hash, float value) {
  hash = (hash ^ (value != value ? 1 : same_bits<uint32_t>(value))) * 1099511628211;
}

template <class K, class... C>
void print_hash(int number, List<C...>) {
  void* const cells[] = {new_column<C>(!kSums<K>)...};
  FixedArguments arguments;
  const auto scalars = K::Scalars::from(arguments);
  float sum = 0;
  const float row_scalars[] = {0.3f, 0.2f};
  LAUNCHER()->launch({number, {1, &kSize, cells}, 0, {}, &scalars, row_scalars, &sum});
  uint64_t hash = 0;
  add_to(hash, sum);
  for (int64_t i = 0; i < kSize; ++i) {
    void* const* cell = cells;
    (add_to(hash, static_cast<typename C::Type*>(*cell++)[i]), ...);
  }
  std::printf("kernel %d %s %016lx\n", number, K::kName, hash);
}

template <class... K>
void print_hashes(List<K...>) {
  int number = 0;
  (print_hash<K>(number++, typename K::Columns{}), ...);
}

}  // namespace
}  // namespace corehooks::cpu

int main() {
  if (!corehooks::cpu::LAUNCHER()) return std::puts("This processor lacks those instructions.");
  for (const bool large : {false, true}) {
    corehooks::cpu::is_large = large;
    corehooks::cpu::print_hashes(corehooks::Kernels{});
  }
  tcdrain(STDOUT_FILENO);  // An emulated machine stops when this program ends.
}
