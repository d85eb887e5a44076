#include "platform/cpu/cores.h"

#include <algorithm>
#include <fstream>
#include <thread>

#include "core/portable.h"

#ifdef __linux__
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>
#endif

namespace dk::cpu {

#ifdef __linux__
namespace {

template <class Function>
Function* loaded_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// With OMP_PROC_BIND, an OpenMP runtime pins the main thread to one core as it loads. The mask
// that the process started with then survives only as that runtime's list of places.
void add_openmp_places(cpu_set_t& mask) {
  auto* places = loaded_function<int()>("omp_get_num_places");
  auto* size = loaded_function<int(int)>("omp_get_place_num_procs");
  auto* members = loaded_function<void(int, int*)>("omp_get_place_proc_ids");
  if (places == nullptr || size == nullptr || members == nullptr) return;
  for (int place = 0; place < places(); ++place) {
    int cores[CPU_SETSIZE];  // A new worker comes here, and has no one to throw to.
    const int count = size(place);
    if (count > CPU_SETSIZE) continue;
    members(place, cores);
    for (int i = 0; i < count; ++i) CPU_SET(cores[i], &mask);
  }
}

bool read_process_mask(cpu_set_t& mask) {
  if (sched_getaffinity(getpid(), sizeof(mask), &mask) != 0) return false;
  add_openmp_places(mask);
  return true;
}

// 0 without a limit, where the file starts with "max".
int64_t quota_in_cores() {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return quota > 0 && period > 0 ? ceil_div(quota, period) : 0;
}

}  // namespace

int64_t usable_cores() {
  cpu_set_t mask;
  const int64_t cores = read_process_mask(mask)
                            ? CPU_COUNT(&mask)
                            : std::max<int64_t>(std::thread::hardware_concurrency(), 1);
  const int64_t quota = quota_in_cores();
  return quota > 0 ? std::min(cores, quota) : cores;
}

void spread_over_usable_cores() {
  cpu_set_t mask;
  if (read_process_mask(mask)) sched_setaffinity(0, sizeof(mask), &mask);
}
#else
int64_t usable_cores() { return std::max<int64_t>(std::thread::hardware_concurrency(), 1); }

void spread_over_usable_cores() {}
#endif

}  // namespace dk::cpu
