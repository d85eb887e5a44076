#include "fiber.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

// Null unless AddressSanitizer is linked. It has to be told which stack is in use.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
__attribute__((weak, visibility("default"))) void __sanitizer_start_switch_fiber(void** fake_stack,
                                                                                 const void* bottom,
                                                                                 size_t bytes);
__attribute__((weak, visibility("default"))) void __sanitizer_finish_switch_fiber(
    void* fake_stack, const void** old_bottom, size_t* old_bytes);
void dk_emulator_switch_stack(void** save, void* resume);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

// Pushes the registers that a callee must keep, swaps stacks, and pops the other fiber's.
asm(R"(
  .pushsection .text
  .globl dk_emulator_switch_stack
  .hidden dk_emulator_switch_stack
  .type dk_emulator_switch_stack, @function
dk_emulator_switch_stack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  pushq %\name
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  popq %\name
  .endr
  ret
  .size dk_emulator_switch_stack, . - dk_emulator_switch_stack
  .popsection
)");

namespace dk::emulator {
namespace {

constexpr size_t kStackBytes = size_t{512} << 10U;
constexpr size_t kGuardBytes = 4096;
constexpr int kSavedRegisters = 6;

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_bytes_(kStackBytes) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  stack_bottom_ = stack;

  // Stacks start at different offsets, or all their tops would share a few cache sets.
  static size_t made = 0;
  const size_t stagger = made++ % 64 * 1088;
  auto** top = reinterpret_cast<void**>(static_cast<char*>(stack) + kStackBytes - stagger);
  top[-2] = reinterpret_cast<void*>(&begin);  // top[-1] is where its return address would be.
  stack_pointer_ = static_cast<void*>(top - 2 - kSavedRegisters);
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  entering = &next;
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack, next.stack_bottom_, next.stack_bytes_);
  }
  dk_emulator_switch_stack(&stack_pointer_, next.stack_pointer_);
  finish_switch(fake_stack);
}

void Fiber::begin() {
  finish_switch(nullptr);
  entering->entry_();
  std::abort();
}

void Fiber::finish_switch(void* fake_stack) {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack_bottom_, &leaving->stack_bytes_);
  }
}

}  // namespace dk::emulator
