#include "platform/cpu/shares.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "platform/cpu/threads.h"

namespace dk::cpu {
namespace {

constexpr int64_t kMostShares = 256;

// Its owner and its helpers claim from one count, so their two ends never cross.
struct Share {
  std::atomic<int64_t> unclaimed;
  std::atomic<int64_t> end;

  bool claim() { return unclaimed > 0 && unclaimed-- > 0; }
};

}  // namespace

void run_tasks_in_shares(const Context& context, int64_t count, size_t scratch_bytes,
                         void (*task)(void*, int64_t, void*), void* data) {
  const int64_t owners = std::min(thread_count(context), kMostShares);
  if (count <= owners) return run_tasks(context, count, scratch_bytes, task, data);
  const auto start = [&](int64_t owner) {
    return count / owners * owner + std::min(owner, count % owners);
  };
  std::array<Share, kMostShares> shares;
  for (int64_t owner = 0; owner < owners; ++owner) {
    shares[owner].unclaimed = start(owner + 1) - start(owner);
    shares[owner].end = start(owner + 1);
  }
  run_tasks(context, owners, scratch_bytes, [&](int64_t owner, void* scratch) {
    for (int64_t i = start(owner); shares[owner].claim(); ++i) task(data, i, scratch);
    for (int64_t step = 1; step < owners; ++step) {
      Share& other = shares[(owner + step) % owners];
      while (other.claim()) task(data, --other.end, scratch);
    }
  });
}

}  // namespace dk::cpu
