// What the front ends share in running a call on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "deltakern/base.h"

namespace dk::bindings {

// A thread count that was asked of deltakern itself puts its own pool in charge, and not the
// framework's. 0 undoes that.
dk_status set_thread_count(int64_t threads);
bool own_pool_is_requested();

// For a large new result, whose page faults would outcost a convolution.
void advise_huge_pages(const void* start, size_t bytes);

}  // namespace dk::bindings
