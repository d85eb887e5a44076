#include "common/host.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "deltakern/runtime.h"

namespace dk::bindings {
namespace {

std::atomic<bool>& count_was_set() {
  static std::atomic<bool> set = false;
  return set;
}

}  // namespace

dk_status set_thread_count(int64_t threads) {
  const dk_status status = dk_set_num_threads(threads);
  if (status == DK_OK) count_was_set() = threads != 0;
  return status;
}

bool own_pool_is_requested() {
  static const bool in_environment = [] {
    const char* value = std::getenv("DELTAKERN_NUM_THREADS");
    return value != nullptr && *value != '\0';
  }();
  return count_was_set() || in_environment;
}

// Only advice, for the whole pages within the range, so a failure is of no concern.
void advise_huge_pages([[maybe_unused]] const void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < size_t{4} << 20U) return;
  const auto address = reinterpret_cast<uintptr_t>(start);
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t begin = (address + page - 1) / page * page;
  const uintptr_t end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace dk::bindings
