// For ThreadSanitizer: the thread pool and its schedulers alone, which compile in seconds.
//
//     deltakern_pool_races [ROUNDS]
//
// Tasks use plain memory, so only the scheduler orders them with each other and with their caller.
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "choices.h"
#include "platform/cpu/shares.h"
#include "platform/cpu/threads.h"

namespace dk::fuzz {
namespace {

constexpr int kCallers = 3;

struct Totals {
  int64_t tasks = 0;
  int64_t on_workers = 0;
  int64_t taken_over = 0;  // From another thread's share.
  int64_t wrong = 0;       // Not run exactly once.
};

struct Record {
  int runs = 0;
  std::thread::id thread;
  bool descending = false;
};

void run_job(Choices& choose, void* workspace, Totals& totals) {
  std::vector<Record> records(choose.below(40));
  const auto count = std::ssize(records);
  const auto task = [&](cpu::SharedTask shared) {
    Record& record = records[shared.index];
    *static_cast<int64_t*>(shared.scratch) = shared.index;
    if (shared.index % 3 == 0) std::this_thread::yield();  // Lets others in on a single core.
    record.runs += *static_cast<int64_t*>(shared.scratch) == shared.index ? 1 : 2;
    record.thread = std::this_thread::get_id();
    record.descending = shared.likely_next != cpu::kNoTask && shared.likely_next < shared.index;
  };
  const Context context = {.workspace = workspace};
  const size_t bytes = choose.one_in(4) ? cpu::kMostStackBytes + 1 : 64;
  if (choose.flag()) {
    cpu::run_tasks_in_shares(context, count, bytes, task);
  } else {
    cpu::run_tasks(context, count, bytes, [&](int64_t i, void* scratch) {
      task({i, cpu::kNoTask, scratch});
    });
  }
  for (const Record& record : records) {
    const bool on_worker = record.thread != std::this_thread::get_id();
    totals.on_workers += on_worker ? 1 : 0;
    totals.taken_over += on_worker && record.descending ? 1 : 0;
    totals.wrong += record.runs != 1 ? 1 : 0;
  }
  totals.tasks += count;
}

void call(int64_t caller, int64_t rounds, Totals& totals) {
  std::vector<int64_t> workspace(cpu::workspace_for(cpu::kMostStackBytes + 1) / sizeof(int64_t));
  for (int64_t round = 0; round < rounds; ++round) {
    const std::vector<uint8_t> bytes = seeded_input(round * kCallers + caller);
    Choices choose(bytes);
    if (choose.one_in(8)) cpu::set_own_thread_count(choose.between(2, 6));
    // Long enough for idle workers to fall asleep.
    if (choose.one_in(16)) std::this_thread::sleep_for(std::chrono::microseconds(200));
    run_job(choose, workspace.data(), totals);
  }
}

bool run(int64_t rounds) {
  cpu::set_own_thread_count(4);
  std::vector<Totals> totals(kCallers);
  {
    std::jthread callers[kCallers];
    for (int i = 0; i < kCallers; ++i) {
      callers[i] = std::jthread(call, i, rounds, std::ref(totals[i]));
    }
  }
  Totals all;
  for (const Totals& own : totals) {
    all = {all.tasks + own.tasks, all.on_workers + own.on_workers, all.taken_over + own.taken_over,
           all.wrong + own.wrong};
  }
  std::printf("%" PRId64 " tasks: %" PRId64 " on workers, %" PRId64
              " of them from another's share; %" PRId64 " did not run exactly once\n",
              all.tasks, all.on_workers, all.taken_over, all.wrong);
  return all.wrong == 0 && all.taken_over > 0;
}

}  // namespace
}  // namespace dk::fuzz

int main(int argc, char** argv) {
  return dk::fuzz::run(argc > 1 ? std::atoll(argv[1]) : 1000) ? EXIT_SUCCESS : EXIT_FAILURE;
}
