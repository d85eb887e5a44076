// Chooses the row that runs a call. Choosing changes nothing and gives no warning.
#pragma once

#include <string>

#include "core/op.h"
#include "core/registry.h"

namespace dk {

struct Choice {
  Row* row = nullptr;
  // A better row that answered `misses`, if `row` is a general one, and its reason.
  Row* missed = nullptr;
  const char* miss_reason = nullptr;
  // A better row that would have run, had it not failed to launch, and that failure.
  Row* disabled = nullptr;
  const char* failure = nullptr;
};

// Throws if no row can run the call. Appends a line to `declined`, if given, for each better row.
Choice choose(const Rows& rows, const Call& call, std::string* declined = nullptr);

// The best row that the call's workspace is enough for. There may be none.
Choice choose_after_failure(const Rows& rows, const Call& call);

// Whether the call's workspace is aligned and has `bytes`.
bool workspace_fits(const dk_call& options, size_t bytes);

}  // namespace dk
