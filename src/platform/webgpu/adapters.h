// Starts the back end, and lists, chooses and limits its adapters.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "platform/webgpu/driver.h"

namespace dk::webgpu {

// The one lock of the back end. Throws in a process that was forked after the start.
std::unique_lock<std::recursive_mutex> lock();

// Starts the back end on first use. Why it has no adapter, or nullptr.
const char* unavailable_reason();
// The same, but it never starts the back end.
const char* idle_reason();

// Used unless DELTAKERN_WGPU_LIBRARY is set. A start that failed is then tried again.
void set_library(const char* path);

// Fastest kind first. These throw DK_ERROR_DEVICE if the back end is unavailable.
const std::vector<Adapter>& adapters();
const Adapter& adapter_at(int index);

// "auto", an index, or a part of a name. nullptr returns to DELTAKERN_WEBGPU_ADAPTER.
void choose_adapter(const char* choice);
int chosen_adapter();

// Such as "subgroups=0,groups=16". nullptr returns to DELTAKERN_WEBGPU_LIMITS.
void lower_limits(const char* text);

// "0: name (Vulkan), 1: name (Vulkan, software)".
std::string describe_adapters();

}  // namespace dk::webgpu
