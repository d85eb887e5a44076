#include "platform/cpu/tasks.h"

#include <algorithm>
#include <atomic>

#include "platform/cpu/threads.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace dk::cpu {
namespace {

constexpr size_t kAlignment = 64;

// Scratch areas in a workspace, and so the most threads that work on such a call.
constexpr int64_t kWorkspaceAreas = 32;

#if defined(__x86_64__)
using FloatMode = unsigned;
constexpr FloatMode kFlushDenormals = 0x8040;  // FTZ and DAZ
FloatMode float_mode() { return _mm_getcsr(); }
void set_float_mode(FloatMode mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
using FloatMode = uint64_t;
constexpr FloatMode kFlushDenormals = FloatMode{1} << 24U;  // FZ
FloatMode float_mode() {
  FloatMode mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
using FloatMode = unsigned;
constexpr FloatMode kFlushDenormals = 0;
FloatMode float_mode() { return 0; }
void set_float_mode(FloatMode /*mode*/) {}
#endif

// A decaying state passes through the denormals, where many processors are a hundred times slower.
class FlushDenormals {
 public:
  FlushDenormals() { set_float_mode(saved_ | kFlushDenormals); }
  ~FlushDenormals() { set_float_mode(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  FloatMode saved_ = float_mode();
};

}  // namespace

size_t workspace_for(size_t scratch_bytes, int64_t count) {
  if (scratch_bytes <= kMostStackBytes) return 0;
  return std::min(count, kWorkspaceAreas) * round_up(scratch_bytes, kAlignment);
}

void run_tasks(const Context& context, int64_t count, size_t scratch_bytes,
               void (*task)(void*, int64_t, void*), void* data) {
  if (scratch_bytes <= kMostStackBytes) {
    parallel_for(context, count, [&](int64_t i) {
      const FlushDenormals flush;
      task(data, i, __builtin_alloca_with_align(scratch_bytes, kAlignment * 8));
    });
    return;
  }
  std::atomic<int64_t> next = 0;
  parallel_for(context, std::min(count, kWorkspaceAreas), [&](int64_t area) {
    const FlushDenormals flush;
    char* scratch =
        static_cast<char*>(context.workspace) + area * round_up(scratch_bytes, kAlignment);
    for (int64_t i = next++; i < count; i = next++) task(data, i, scratch);
  });
}

}  // namespace dk::cpu
