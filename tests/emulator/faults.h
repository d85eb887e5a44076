// Makes the emulated runtime misbehave, for tests of what the library then does.
#pragma once

namespace dk::emulator {

// After this many more launches, every launch fails. A negative number ends that.
void fail_launches_after(int launches);

// The same for cudaMalloc.
void fail_allocations_after(int allocations);

}  // namespace dk::emulator
