#include "platform/cpu/shares.h"

#include <algorithm>
#include <atomic>

#include "platform/cpu/threads.h"

namespace dk::cpu {
namespace {

constexpr int64_t kMostShares = 256;

// Its owner and its helpers claim from one count, so their two ends never cross. The fields are
// plain, so that unused shares cost nothing to construct.
struct alignas(64) Share {
  int64_t unclaimed;
  int64_t end;

  // How many tasks are left after the claimed one. Negative if there was none to claim.
  int64_t claim() {
    const std::atomic_ref count(unclaimed);
    return count > 0 ? --count : -1;  // Looking first leaves the line shared among late helpers.
  }
  int64_t take_last() { return --std::atomic_ref(end); }
};

}  // namespace

void run_tasks_in_shares(const Context& context, int64_t count, size_t scratch_bytes,
                         void (*task)(void*, SharedTask), void* data) {
  const int64_t owners = std::min(thread_count(context), kMostShares);
  if (count <= owners) {
    run_tasks(context, count, scratch_bytes, [&](int64_t i, void* scratch) {
      task(data, {i, kNoTask, scratch});
    });
    return;
  }
  const auto start = [&](int64_t owner) {
    return count / owners * owner + std::min(owner, count % owners);
  };
  Share shares[kMostShares];
  for (int64_t owner = 0; owner < owners; ++owner) {
    shares[owner] = {.unclaimed = start(owner + 1) - start(owner), .end = start(owner + 1)};
  }
  run_tasks(context, owners, scratch_bytes, [&](int64_t owner, void* scratch) {
    int64_t first = start(owner);
    for (int64_t step = 0; step < owners; ++step) {
      Share& share = shares[(owner + step) % owners];
      for (int64_t left = share.claim(); left >= 0; left = share.claim()) {
        const int64_t i = step == 0 ? first++ : share.take_last();
        const int64_t next = step == 0 ? i + 1 : i - 1;
        task(data, {i, left > 0 ? next : kNoTask, scratch});
      }
    }
  });
}

}  // namespace dk::cpu
