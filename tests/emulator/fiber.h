// Stacks that one host thread switches between. swapcontext would cost a system call a switch.
#pragma once

#include <cstddef>

namespace dk::emulator {

class Fiber {
 public:
  // Stands for the stack of whoever switches away from it first.
  Fiber() = default;
  // Has a stack of its own, which is never freed. `entry` must not return.
  explicit Fiber(void (*entry)());

  // Suspends this fiber, which must be the running one, and resumes `next`.
  void switch_to(Fiber& next);

 private:
  [[noreturn]] static void begin();
  static void finish_switch(void* fake_stack);

  void (*entry_)() = nullptr;
  void* stack_pointer_ = nullptr;
  const void* stack_bottom_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace dk::emulator
