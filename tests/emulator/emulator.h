// Runs CUDA kernels on the CPU, to check their logic where there is no GPU.
//
// Each thread of a block is a fiber. A warp runs as far as it can before another gets a turn, so a
// missing barrier gives a wrong result. The order of warps changes from block to block (forward,
// backward, shuffled), and blocks run one after another, backward in every other launch. A deadlock
// or a misused barrier prints the state of the block and aborts.
//
// DELTAKERN_EMULATOR_SEED changes those orders. DELTAKERN_EMULATOR_SMS sets the device's number of
// multiprocessors (132).
//
// This header is for writing stand-ins of instructions. Kernels see only cuda_runtime.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>

// NOLINTBEGIN(readability-identifier-naming, google-explicit-constructor): CUDA's names.
struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

// Launches take turns, so plain globals will do.
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
// NOLINTEND(readability-identifier-naming, google-explicit-constructor)

namespace dk::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kBarriers = 16;
inline constexpr size_t kMaxExchangeBytes = 256;

// Calls `kernel` once for each thread of the grid.
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// Prints `message` with the running thread's position, and aborts.
[[noreturn]] void trap(const char* message);

// The running thread's number in its block, and in its warp.
int thread_rank();
inline int lane() { return thread_rank() % kLanes; }

// Exactly as large as the launch asked for, aligned to 1024 bytes, and at first all NaN.
unsigned char* shared_memory();
size_t shared_memory_bytes();

// Waits for the lanes of the warp that have not ended.
void sync_warp();

// A bit for each lane that took part in the warp's last sync_warp().
uint32_t exchanging_lanes();

// Where this warp's lanes put their values for its next sync_warp().
void* exchange_buffer();

// Every lane gives a value and gets all 32, by lane. They last until its next warp-wide call.
template <class T>
const T* exchange(const T& value) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kMaxExchangeBytes);
  auto* values = static_cast<T*>(exchange_buffer());
  std::memcpy(static_cast<void*>(values + lane()), &value, sizeof(T));
  sync_warp();
  return values;
}

// bar.sync and bar.arrive. `threads` is a multiple of 32, or 0 for all that have not ended.
// barrier_sync returns the number of threads that came with a true `vote`.
int barrier_sync(int id, int threads, bool vote = false);
void barrier_arrive(int id, int threads);

// Lets other threads run until `ready(data)` holds. It is called often, and must not wait itself.
void wait_until(bool (*ready)(const void* data), const void* data);

template <class Predicate>
void wait_until(const Predicate& ready) {
  wait_until([](const void* data) -> bool { return (*static_cast<const Predicate*>(data))(); },
             &ready);
}

// The running thread's entry for `key`. Entries are dropped when the thread ends.
std::shared_ptr<void>& thread_entry(const void* key);

// The running thread's own T, made on first use: a place for its pending asynchronous operations.
template <class T>
T& thread_slot() {
  static char key = 0;
  std::shared_ptr<void>& entry = thread_entry(&key);
  if (!entry) entry = std::make_shared<T>();
  return *static_cast<T*>(entry.get());
}

}  // namespace dk::emulator
