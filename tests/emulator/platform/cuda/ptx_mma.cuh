// Stands in for src/platform/cuda/ptx_mma.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/dtype.h"

// These loops take most of an emulated run, and touch only registers.
#define DK_UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined"), optimize("O2")))

namespace dk::cuda {

inline int fresh_lane() { return emulator::lane(); }

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - emulator::shared_memory();
}

inline void require_shared(const void* pointer, size_t bytes, size_t alignment) {
  const size_t address = shared_address(pointer);
  if (address % alignment != 0 || address + bytes > emulator::shared_memory_bytes()) {
    emulator::trap("a misaligned or out-of-bounds address in shared memory");
  }
}

struct MatrixRow {
  uint16_t element[8];
};

template <bool kTranspose>
DK_UNCHECKED void load_matrices(uint32_t (&m)[4], const void* row) {
  require_shared(row, 16, 16);
  const void* const* addresses = emulator::exchange(row);
  const int r = emulator::lane() / 4;
  const int c = emulator::lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto* const* rows = reinterpret_cast<const MatrixRow* const*>(addresses) + 8 * i;
    m[i] = kTranspose ? rows[c]->element[r] | uint32_t{rows[c + 1]->element[r]} << 16U
                      : rows[r]->element[c] | uint32_t{rows[r]->element[c + 1]} << 16U;
  }
  emulator::sync_warp();
}

inline uint32_t transpose_matrix(uint32_t m) {
  const uint32_t* pairs = emulator::exchange(m);
  const int r = emulator::lane() / 4;
  const int c = emulator::lane() % 4 * 2;
  const auto element = [&](int row) { return pairs[4 * row + r / 2] >> r % 2 * 16 & 0xffffU; };
  return element(c) | element(c + 1) << 16U;
}

// What one lane holds of a 16x16 and a 16x8 operand.
struct LaneOperands {
  float a[4][2];
  float b[2][2];
};

template <class T>
DK_UNCHECKED LaneOperands widen_operands(const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  LaneOperands wide;
  for (unsigned half = 0; half < 2; ++half) {
    for (int i = 0; i < 4; ++i) wide.a[i][half] = to_float(T{uint16_t(a[i] >> 16 * half)});
    wide.b[0][half] = to_float(T{uint16_t(b0 >> 16 * half)});
    wide.b[1][half] = to_float(T{uint16_t(b1 >> 16 * half)});
  }
  return wide;
}

template <class T>
DK_UNCHECKED void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const LaneOperands* lanes = emulator::exchange(widen_operands<T>(a, b0, b1));
  const int lane = emulator::lane();
  const LaneOperands* rows = lanes + lane / 4 * 4;
  const LaneOperands* columns = lanes + lane % 4 * 8;
  float sums[4] = {d[0], d[1], d[2], d[3]};  // Local, so that they stay in registers.
#pragma GCC unroll 16
  for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      sums[i] += rows[k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2] *
                 columns[i % 2 * 4 + k % 8 / 2].b[k / 8][k % 2];
    }
  }
  for (int i = 0; i < 4; ++i) d[i] = sums[i];
}

DK_UNCHECKED inline void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  std::array<float, 6> own = {a[0], a[1], a[2], a[3], b0, b1};
  for (float& x : own) x = bit_cast<float>(bit_cast<uint32_t>(x) & 0xffffe000U);
  const auto* lanes = emulator::exchange(own);
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      d[i] += lanes[lane / 4 * 4 + k % 4][k / 4 * 2 + i / 2] *
              lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
    }
  }
}

inline uint32_t warp_max(uint32_t x) {
  const uint32_t* values = emulator::exchange(x);
  return *std::max_element(values, values + emulator::kLanes);
}

inline float fast_log2(float x) { return std::log2(x); }

// Copies land only when they are waited for.
struct CopyGroups {
  struct Copy {
    void* to;
    int size;
    int group;
    std::array<char, 16> bytes;
  };

  std::vector<Copy> pending;
  int closed = 0;

  void start(void* to, const void* from, int size, bool valid) {
    require_shared(to, size, size);
    if (reinterpret_cast<uintptr_t>(from) % size != 0) emulator::trap("a misaligned cp.async");
    pending.push_back({to, size, closed, {}});
    if (valid) std::memcpy(pending.back().bytes.data(), from, size);
    std::memset(to, 0xff, size);
  }

  void finish_before(int group) {
    auto copy = pending.begin();
    for (; copy != pending.end() && copy->group < group; ++copy) {
      std::memcpy(copy->to, copy->bytes.data(), copy->size);
    }
    pending.erase(pending.begin(), copy);
  }
};

inline void copy_async(void* to, const void* from, bool valid) {
  emulator::thread_slot<CopyGroups>().start(to, from, 16, valid);
}

template <class Words>
void store_if(bool valid, void* to, Words words) {
  if (valid) *static_cast<Words*>(to) = words;
}

inline void wait_for_copies() {
  auto& groups = emulator::thread_slot<CopyGroups>();
  groups.finish_before(++groups.closed);
}

struct alignas(8) Barrier {
  uint32_t arrivals : 15;
  uint32_t missing : 15;
  uint32_t phase : 1;
  int32_t missing_bytes;

  void init(int count) { *this = {uint32_t(count), uint32_t(count), 0, 0}; }

  void arrive() {
    if (missing == 0) emulator::trap("too many arrivals at an mbarrier");
    --missing;
    end_phase_if_complete();
  }

  void end_phase_if_complete() {
    if (missing == 0 && missing_bytes == 0) *this = {arrivals, arrivals, phase ^ 1U, 0};
  }

  [[nodiscard]] bool has_ended(uint32_t parity) const { return phase != parity; }

  void wait(uint32_t parity) const {
    emulator::wait_until([&] { return has_ended(parity); });
  }
};

}  // namespace dk::cuda
