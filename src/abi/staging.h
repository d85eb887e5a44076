// Runs a call on host tensors on WebGPU, by upload and download.
#pragma once

#include "core/op.h"
#include "core/profile.h"

namespace dk::abi {

// Whether the call's tensors are on the host, and it asks for WebGPU or names a kernel of it.
bool needs_staging(const Op& op, const Call& call);

// Validates `call.args` again, and passes the new problem to `use`.
using Revalidate = void (*)(const Call& call, void (*use)(void* self, const void* problem),
                            void* self);

// The host's tensors are written last, once nothing can fail. The caller needs no workspace.
void dispatch_staged(const Op& op, const Call& call, Revalidate revalidate,
                     const CallProfile& profile);
dk_plan plan_staged(const Op& op, const Call& call, Revalidate revalidate);

}  // namespace dk::abi
