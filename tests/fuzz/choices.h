// Turns a fuzzer's bytes into decisions. Zeros, and the end of the bytes, give the plainest one.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

namespace dk::fuzz {

// SplitMix64: the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t x = state_ += 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30U) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27U) * 0x94d049bb133111ebU;
    return x ^ x >> 31U;
  }

 private:
  uint64_t state_;
};

// Enough bytes for any one call.
inline std::vector<uint8_t> seeded_input(uint64_t seed) {
  Random random(seed);
  std::vector<uint8_t> bytes(768);
  for (uint8_t& byte : bytes) byte = random.next();
  return bytes;
}

class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  // `count` is 1 to 2^16.
  int64_t below(int64_t count) {
    const int64_t low = byte();
    return (count > 256 ? low + byte() * 256 : low) % count;
  }
  int64_t between(int64_t least, int64_t most) { return least + below(most - least + 1); }
  bool one_in(int64_t count) { return below(count) == count - 1; }
  bool flag() { return one_in(2); }

  template <class T>
  T among(std::initializer_list<T> items) {
    return items.begin()[below(items.size())];
  }
  template <class Items>
  auto& item_of(Items& items) {
    return items[below(items.size())];
  }

  // Near a limit of 32 or 64 bits, or of the library.
  int64_t huge() {
    const int64_t power = int64_t{1} << among({31, 32, 16, 20, 24, 28, 40, 48, 52, 55, 56, 62});
    return power + among({0, 0, -1, 1});
  }
  int64_t hostile() {
    if (flag()) return between(-2, 9);
    if (flag()) return among({INT64_MAX, INT64_MIN});
    return one_in(3) ? -huge() : huge();
  }

 private:
  int64_t byte() { return at_ < bytes_.size() ? bytes_[at_++] : 0; }

  std::span<const uint8_t> bytes_;
  size_t at_ = 0;
};

}  // namespace dk::fuzz
