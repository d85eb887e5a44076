// Decides which thread of the emulated block runs next.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "emulator.h"
#include "fiber.h"

namespace dk::emulator {
namespace {

constexpr int kMaxThreads = 8 * 1024;  // Of a cluster
constexpr int kMaxWarps = kMaxThreads / kLanes;

struct Thread {
  Fiber fiber;
  dim3 index;
  // While its lane's bit is in Warp::polling, it waits for this.
  bool (*ready)(const void*) = nullptr;
  const void* ready_data = nullptr;
  std::vector<std::pair<const void*, std::shared_ptr<void>>> entries;
};

// The masks have a bit for each lane.
struct Warp {
  uint32_t alive = 0;
  uint32_t runnable = 0;
  uint32_t syncing = 0;
  uint32_t polling = 0;
  uint32_t last_synced = 0;
  // A lane may fill one buffer while slower lanes still read the other.
  unsigned buffer = 0;
  alignas(64) unsigned char buffers[2][kLanes * kMaxExchangeBytes] = {};
};

struct Barrier {
  int expected = 0;
  int arrived = 0;
  int votes = 0;
  int last_votes = 0;
  uint32_t waiting[kMaxWarps] = {};
};

uint32_t lane_bit(int rank) { return 1U << (static_cast<unsigned>(rank) % kLanes); }

class Scheduler {
 public:
  void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
    gridDim = grid;
    blockDim = block;
    kernel_ = &kernel;
    thread_count_ = static_cast<int>(block.x * block.y * block.z);
    warp_count_ = (thread_count_ + kLanes - 1) / kLanes;
    for (; fiber_count_ < thread_count_; ++fiber_count_) threads_[fiber_count_].fiber = Fiber(work);
    for (unsigned i = 0; i < block.x * block.y * block.z; ++i) {
      threads_[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    }
    const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
    ++launches_;
    for (uint64_t step = 0; step < blocks; ++step) {
      const uint64_t i = launches_ % 2 == 0 ? step : blocks - 1 - step;
      blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
      run_block(launches_ + step);
    }
  }

  void sync_warp() {
    warp().syncing |= lane_bit(rank);
    warp().runnable &= ~lane_bit(rank);
    release_if_complete(warp());
    yield();
  }

  int meet(int id, int threads, bool vote, bool waits) {
    if (id < 0 || id >= kBarriers || threads % kLanes != 0 || threads > warp_count_ * kLanes) {
      trap("a barrier's id or thread count is out of range");
    }
    Barrier& barrier = barriers_[id];
    if (barrier.arrived > 0 && barrier.expected != threads) {
      trap("threads disagree about a barrier's thread count");
    }
    barrier.expected = threads;
    barrier.arrived += 1;
    barrier.votes += vote ? 1 : 0;
    if (waits) {
      barrier.waiting[rank / kLanes] |= lane_bit(rank);
      warp().runnable &= ~lane_bit(rank);
    }
    release_if_complete(barrier);
    yield();
    return barrier.last_votes;
  }

  void wait_until(bool (*ready)(const void*), const void* data) {
    if (ready(data)) return;
    thread().ready = ready;
    thread().ready_data = data;
    warp().polling |= lane_bit(rank);
    warp().runnable &= ~lane_bit(rank);
    yield();
  }

  Thread& thread() { return threads_[rank]; }
  Warp& warp() { return warps_[rank / kLanes]; }

  int rank = 0;
  unsigned char* shared = nullptr;
  size_t shared_bytes = 0;

 private:
  static void work();

  void run_block(uint64_t turn) {
    std::memset(shared, 0xff, shared_bytes);
    std::iota(order_, order_ + warp_count_, 0);
    if (turn % 3 == 1) std::reverse(order_, order_ + warp_count_);
    if (turn % 3 == 2) std::shuffle(order_, order_ + warp_count_, std::minstd_rand(turn));
    lanes_descend_ = turn % 4 >= 2;
    for (int w = 0; w < warp_count_; ++w) {
      const int lanes = std::min(kLanes, thread_count_ - w * kLanes);
      warps_[w].alive = warps_[w].runnable = ~0U >> static_cast<unsigned>(kLanes - lanes);
    }
    std::fill(barriers_, barriers_ + kBarriers, Barrier{});
    alive_ = thread_count_;
    position_ = 0;
    choose_thread();
    host_.switch_to(thread().fiber);
  }

  void end_thread() {
    thread().entries.clear();
    warp().alive &= ~lane_bit(rank);
    warp().runnable &= ~lane_bit(rank);
    if (--alive_ == 0) {
      thread().fiber.switch_to(host_);
      return;
    }
    release_if_complete(warp());
    for (Barrier& barrier : barriers_) release_if_complete(barrier);
    yield();
  }

  static void release_if_complete(Warp& warp) {
    if (warp.syncing != warp.alive) return;
    warp.runnable = warp.last_synced = std::exchange(warp.syncing, 0);
    warp.buffer ^= 1U;
  }

  void release_if_complete(Barrier& barrier) {
    if (barrier.arrived < (barrier.expected == 0 ? alive_ : barrier.expected)) return;
    for (int w = 0; w < warp_count_; ++w) {
      warps_[w].runnable |= std::exchange(barrier.waiting[w], 0);
    }
    barrier.last_votes = std::exchange(barrier.votes, 0);
    barrier.arrived = 0;
  }

  // Returns when the running thread is runnable.
  void yield() {
    if ((warp().runnable & lane_bit(rank)) != 0) return;
    Thread& previous = thread();
    choose_thread();
    if (&thread() != &previous) previous.fiber.switch_to(thread().fiber);
  }

  void enter(int next) {
    rank = next;
    threadIdx = thread().index;
  }

  void choose_thread() {
    for (int tried = 0; tried < warp_count_; ++tried) {
      const int first = order_[position_] * kLanes;
      Warp& candidate = warps_[order_[position_]];
      if (candidate.runnable != 0) {
        enter(first + (lanes_descend_ ? kLanes - 1 - __builtin_clz(candidate.runnable)
                                      : __builtin_ctz(candidate.runnable)));
        return;
      }
      for (uint32_t rest = candidate.polling; rest != 0; rest &= rest - 1) {
        enter(first + __builtin_ctz(rest));
        if (!thread().ready(thread().ready_data)) continue;
        candidate.polling &= ~lane_bit(rank);
        candidate.runnable |= lane_bit(rank);
        return;
      }
      position_ = (position_ + 1) % warp_count_;
    }
    report_deadlock();
  }

  [[noreturn]] void report_deadlock() const {
    for (int w = 0; w < warp_count_; ++w) {
      std::fprintf(stderr, "warp %d: lanes alive %08x, in a warp-wide call %08x, polling %08x", w,
                   warps_[w].alive, warps_[w].syncing, warps_[w].polling);
      for (int id = 0; id < kBarriers; ++id) {
        const uint32_t lanes = barriers_[id].waiting[w];
        if (lanes != 0) std::fprintf(stderr, ", at barrier %d %08x", id, lanes);
      }
      std::fputc('\n', stderr);
    }
    trap("deadlock");
  }

  static uint64_t seed() {
    const char* text = std::getenv("DELTAKERN_EMULATOR_SEED");
    return text == nullptr ? 0 : std::strtoull(text, nullptr, 10);
  }

  const std::function<void()>* kernel_ = nullptr;
  uint64_t launches_ = seed();
  int thread_count_ = 0;
  int warp_count_ = 0;
  int fiber_count_ = 0;
  int alive_ = 0;
  int order_[kMaxWarps] = {};
  int position_ = 0;  // In order_, of the warp whose turn it is.
  bool lanes_descend_ = false;
  Fiber host_;
  Barrier barriers_[kBarriers];
  Thread threads_[kMaxThreads];
  Warp warps_[kMaxWarps];
};

Scheduler* scheduler = nullptr;  // Made by the first launch, and kept with its fibers.

// A fiber plays the same thread of every block.
void Scheduler::work() {
  for (;;) {
    (*scheduler->kernel_)();
    scheduler->end_thread();
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  static std::mutex turn;
  const std::scoped_lock lock(turn);
  if (scheduler == nullptr) scheduler = new Scheduler;
  constexpr std::align_val_t kAlignment{1024};
  scheduler->shared = static_cast<unsigned char*>(::operator new(shared_bytes, kAlignment));
  scheduler->shared_bytes = shared_bytes;
  scheduler->run_grid(grid, block, kernel);
  ::operator delete(scheduler->shared, kAlignment);
}

void trap(const char* message) {
  std::fprintf(stderr, "CUDA emulator: %s, in block (%u, %u, %u), thread (%u, %u, %u)\n", message,
               blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
  std::abort();
}

int thread_rank() { return scheduler->rank; }
unsigned char* shared_memory() { return scheduler->shared; }
size_t shared_memory_bytes() { return scheduler->shared_bytes; }
void sync_warp() { scheduler->sync_warp(); }
uint32_t exchanging_lanes() { return scheduler->warp().last_synced; }
void* exchange_buffer() { return scheduler->warp().buffers[scheduler->warp().buffer]; }
int barrier_sync(int id, int threads, bool vote) {
  return scheduler->meet(id, threads, vote, true);
}
void barrier_arrive(int id, int threads) { scheduler->meet(id, threads, false, false); }
void wait_until(bool (*ready)(const void*), const void* data) {
  scheduler->wait_until(ready, data);
}

std::shared_ptr<void>& thread_entry(const void* key) {
  auto& entries = scheduler->thread().entries;
  for (auto& entry : entries) {
    if (entry.first == key) return entry.second;
  }
  return entries.emplace_back(key, nullptr).second;
}

}  // namespace dk::emulator
