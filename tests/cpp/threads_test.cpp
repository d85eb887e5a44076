#include "platform/cpu/threads.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "core/error.h"
#include "platform/cpu/cores.h"
#include "platform/cpu/shares.h"
#include "platform/cpu/tasks.h"

namespace dk::cpu {
namespace {

class ThreadPool : public testing::Test {
 protected:
  void SetUp() override { set_own_thread_count(4); }
  void TearDown() override { set_own_thread_count(0); }
};

bool runs_each_once(int64_t count, const Context& context = {}) {
  std::vector<std::atomic<int>> runs(count);
  parallel_for(context, count, [&](int64_t i) { ++runs[i]; });
  return std::all_of(runs.begin(), runs.end(), [](const auto& n) { return n == 1; });
}

// Each task waits for all the others, so this returns only if `count` threads take part.
void meet(int64_t count) {
  std::atomic<int64_t> arrived = 0;
  parallel_for({}, count, [&](int64_t) {
    for (++arrived; arrived < count;) std::this_thread::yield();
  });
}

TEST_F(ThreadPool, RunsEachTaskOnce) {
  for (int64_t count = 0; count < 300; ++count) ASSERT_TRUE(runs_each_once(count)) << count;
}

TEST_F(ThreadPool, WakesAfterSleeping) {
  meet(4);
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  meet(4);
  EXPECT_TRUE(runs_each_once(100));
}

TEST_F(ThreadPool, ObeysALoweredCount) {
  meet(4);
  set_own_thread_count(2);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  parallel_for({}, 40, [&](int64_t) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    const std::lock_guard lock(mutex);
    seen.insert(std::this_thread::get_id());
  });
  EXPECT_LE(seen.size(), 2);
}

TEST_F(ThreadPool, TakesNestedAndConcurrentCalls) {
  std::atomic<int> good = 0;
  std::vector<std::thread> callers(3);
  for (auto& caller : callers) {
    caller = std::thread([&] {
      for (int i = 0; i < 50; ++i) {
        parallel_for({}, 5, [&](int64_t) { good += runs_each_once(7) ? 1 : 0; });
      }
    });
  }
  for (auto& caller : callers) caller.join();
  EXPECT_EQ(good, 3 * 50 * 5);
}

TEST_F(ThreadPool, StartsAnewAfterFork) {
#ifdef DK_CROSS_COMPILED
  GTEST_SKIP() << "qemu-user cannot start threads in the child of a threaded process";
#endif
  meet(4);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(4);
    _exit(runs_each_once(100) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_F(ThreadPool, GivesWayToTheCallers) {
  int calls = 0;
  const dk_thread_pool pool{
      sizeof(pool), &calls, 3,
      [](void* self, int64_t count, void (*task)(void*, int64_t), void* data) {
        ++*static_cast<int*>(self);
        while (count > 0) task(data, --count);
      }};
  const Context context{.thread_pool = &pool};
  EXPECT_EQ(thread_count(context), 3);
  EXPECT_TRUE(runs_each_once(10, context));
  EXPECT_EQ(calls, 1);
}

TEST_F(ThreadPool, CapsACountThatWouldOverflowSchedules) {
  const dk_thread_pool pool{.struct_size = sizeof(pool), .threads = INT64_MAX};
  EXPECT_EQ(thread_count({.thread_pool = &pool}), 4096);
  set_own_thread_count(INT64_MAX);
  EXPECT_EQ(thread_count({}), 4096);
}

TEST_F(ThreadPool, CountsOnlyCoresInTheAffinityMask) {
  cpu_set_t all;
  ASSERT_EQ(sched_getaffinity(0, sizeof(all), &all), 0);
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  EXPECT_EQ(usable_cores(), 1);
  ASSERT_EQ(sched_setaffinity(0, sizeof(all), &all), 0);
}

TEST_F(ThreadPool, ReadsItsSizeFromTheEnvironment) {
  set_own_thread_count(0);
  for (const char* text : {"many", "-1", "2x"}) {
    setenv("DELTAKERN_NUM_THREADS", text, 1);
    EXPECT_THROW(own_thread_count(), Error) << text;
  }
  setenv("DELTAKERN_NUM_THREADS", "5", 1);
  EXPECT_EQ(own_thread_count(), 5);
  unsetenv("DELTAKERN_NUM_THREADS");
}

TEST_F(ThreadPool, GivesEachTaskScratchOfItsOwn) {
  for (const size_t bytes : {size_t{1000}, kMostStackBytes + 1}) {
    std::vector<char> memory(workspace_for(bytes) + 64);
    const Context context{.workspace = &memory[-reinterpret_cast<uintptr_t>(memory.data()) % 64]};
    std::atomic<int> good = 0;
    run_tasks(context, 50, bytes, [&](int64_t i, void* scratch) {
      auto* data = static_cast<unsigned char*>(scratch);
      std::memset(data, static_cast<int>(i), bytes);
      std::this_thread::yield();
      const bool aligned = reinterpret_cast<uintptr_t>(data) % 64 == 0;
      good += aligned && data[0] == i && data[bytes - 1] == i ? 1 : 0;
    });
    EXPECT_EQ(good, 50) << bytes;
  }
}

TEST_F(ThreadPool, RunsEachTaskOfTheSharesOnce) {
  for (int64_t count = 0; count < 300; ++count) {
    std::vector<std::atomic<int>> runs(count);
    run_tasks_in_shares({}, count, 64, [&](SharedTask task) { ++runs[task.index]; });
    ASSERT_EQ(std::count(runs.begin(), runs.end(), 1), count);
  }
}

TEST_F(ThreadPool, HelpsWithOtherSharesFromTheirFarEnds) {
  const dk_thread_pool in_turn{sizeof(in_turn), nullptr, 3,
                               [](void*, int64_t count, void (*task)(void*, int64_t), void* data) {
                                 for (int64_t i = 0; i < count; ++i) task(data, i);
                               }};
  std::vector<int64_t> order;
  std::vector<int64_t> foreseen;
  run_tasks_in_shares({.thread_pool = &in_turn}, 8, 64, [&](SharedTask task) {
    order.push_back(task.index);
    foreseen.push_back(task.likely_next);
  });
  EXPECT_EQ(order, (std::vector<int64_t>{0, 1, 2, 5, 4, 3, 7, 6}));
  EXPECT_EQ(foreseen, (std::vector<int64_t>{1, 2, kNoTask, 4, 3, kNoTask, 6, kNoTask}));
}

TEST_F(ThreadPool, FlushesDenormalsOnlyInsideTasks) {
  const volatile float smallest = std::numeric_limits<float>::min();
  std::vector<float> halves(8, 1);
  run_tasks({}, 8, 64, [&](int64_t i, void*) { halves[i] = smallest / 2; });
  EXPECT_EQ(halves, std::vector<float>(8, 0));
  EXPECT_GT(smallest / 2, 0);
}

}  // namespace
}  // namespace dk::cpu
