#include "support/allocations.h"

#include <dlfcn.h>

#include <atomic>
#include <new>

namespace dk::test {
namespace {

// No address space holds this much. A sanitizer would end the process instead of throwing.
constexpr size_t kImpossibleBytes = size_t{1} << 47U;

struct FailurePlan {
  std::atomic<bool> armed = false;
  std::atomic<bool> for_good = false;
  std::atomic<bool> every_thread = false;
  std::atomic<bool> struck = false;
  std::atomic<int64_t> countdown = 0;
  std::atomic<int> open_calls = 0;
};

constinit FailurePlan failure_plan;
constinit thread_local bool calls_library = false;

void grant_or_throw(size_t bytes) {
  if (bytes >= kImpossibleBytes) throw std::bad_alloc();
  FailurePlan& plan = failure_plan;
  if (!plan.armed || !(calls_library || (plan.every_thread && plan.open_calls > 0))) return;
  const int64_t left = plan.countdown--;
  if (left > 0 || (left < 0 && !plan.for_good)) return;
  plan.struck = true;
  throw std::bad_alloc();
}

}  // namespace

AllocationFailure::AllocationFailure(int64_t first, bool for_good, bool every_thread) {
  failure_plan.countdown = first;
  failure_plan.for_good = for_good;
  failure_plan.every_thread = every_thread;
  failure_plan.struck = false;
  failure_plan.armed = true;
}

AllocationFailure::~AllocationFailure() { failure_plan.armed = false; }

bool AllocationFailure::has_struck() { return failure_plan.struck; }

bool AllocationFailure::is_possible() {
  const AllocationFailure failure(0, false, false);
  return DK_ERROR_MEMORY == in_library([]() -> dk_status {
           void* probe = nullptr;
           try {
             probe = ::operator new(1);
           } catch (const std::bad_alloc&) {
             return DK_ERROR_MEMORY;
           }
           ::operator delete(probe);
           return DK_OK;
         });
}

dk_status in_library(const std::function<dk_status()>& call) {
  struct Scope {
    Scope() { ++failure_plan.open_calls, calls_library = true; }
    ~Scope() { --failure_plan.open_calls, calls_library = false; }
  };
  if (!failure_plan.armed) return call();  // Other tests share nothing between their threads here.
  const Scope scope;
  return call();
}

}  // namespace dk::test

// They hand on to the usual ones, so operator delete stays as it is and sanitizers still see both.
// NOLINTBEGIN(misc-new-delete-overloads, cert-dcl54-cpp)
[[gnu::weak]] void* operator new(size_t bytes) {
  static const auto kUsual = reinterpret_cast<void* (*)(size_t)>(dlsym(RTLD_NEXT, "_Znwm"));
  dk::test::grant_or_throw(bytes);
  return kUsual(bytes);
}

[[gnu::weak]] void* operator new(size_t bytes, std::align_val_t alignment) {
  static const auto kUsual = reinterpret_cast<void* (*)(size_t, std::align_val_t)>(
      dlsym(RTLD_NEXT, "_ZnwmSt11align_val_t"));
  dk::test::grant_or_throw(bytes);
  return kUsual(bytes, alignment);
}
// NOLINTEND(misc-new-delete-overloads, cert-dcl54-cpp)
