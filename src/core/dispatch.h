// Plans and runs a validated call of any op.
#pragma once

#include "core/op.h"
#include "core/profile.h"

namespace dk {

// Checks what every call shares.
Context make_context(const dk_call& options, dk_device device);

// `declined` is valid until this thread's next plan.
dk_plan plan(const Op& op, const Call& call);

// Runs the best row, and the next if that one fails to launch.
void dispatch(const Op& op, const Call& call, const CallProfile& profile);

}  // namespace dk
