#include "core/dispatch.h"

#include <cstdint>
#include <string>
#include <utility>

#include "core/error.h"
#include "core/fallback.h"
#include "core/selection.h"
#include "core/shared_state.h"
#include "core/structs.h"

namespace dk {
namespace {

void check_thread_pool(const dk_thread_pool& pool) {
  if (pool.threads < 1) {
    fail(DK_ERROR_VALUE, "thread_pool.threads: expected 1 or more, got ", pool.threads);
  }
  if (pool.parallel_for == nullptr) {
    fail(DK_ERROR_VALUE, "thread_pool.parallel_for: expected a function, got NULL");
  }
}

void check_workspace(const Row& row, const Call& call) {
  const dk_call& options = *call.options;
  const size_t bytes = row.workspace_bytes(call);
  if (workspace_fits(options, bytes)) return;
  fail(DK_ERROR_WORKSPACE, "workspace: expected ", bytes, " bytes aligned to ",
       int{DK_WORKSPACE_ALIGNMENT}, " for ", row.name(), ", got ",
       options.workspace == nullptr
           ? "NULL"
           : concat(options.workspace_bytes, " bytes at ", options.workspace));
}

// Disabling a device's last row would leave that device with nothing, whatever the cause was.
bool is_last_resort(const Op& op, const Row& row) {
  const Row* last = nullptr;
  for (const Row* other : op.built_in) {
    if (device_type_of(other->backend()) == device_type_of(row.backend())) last = other;
  }
  return last == &row;
}

}  // namespace

Context make_context(const dk_call& options, dk_device device) {
  if ((options.flags & ~uint64_t{DK_CALL_INVARIANT}) != 0) {
    fail(DK_ERROR_VALUE, "flags: expected 0 or DK_CALL_INVARIANT, got ", options.flags);
  }
  if (reinterpret_cast<uintptr_t>(options.error_flag) % alignof(int32_t) != 0) {
    fail(DK_ERROR_VALUE, "error_flag: expected an address aligned to 4 bytes, got ",
         options.error_flag);
  }
  if (options.thread_pool != nullptr) {
    check_thread_pool(read_struct("thread_pool", options.thread_pool));
  }
  return {.device = device,
          .stream = options.stream,
          .workspace = options.workspace,
          .thread_pool = options.thread_pool,
          .error_flag = options.error_flag,
          .invariant = (options.flags & DK_CALL_INVARIANT) != 0};
}

dk_plan plan(const Op& op, const Call& call) {
  // The buffer is reused, but taken out meanwhile: an outside kernel may itself ask for a plan.
  thread_local std::string buffer;
  std::string declined = std::exchange(buffer, {});
  declined.clear();
  const Rows rows(op);
  const Row& row = *choose(rows, call, &declined).row;
  const size_t workspace_bytes = row.workspace_bytes(call);
  buffer = std::move(declined);
  return {.kernel = row.name(), .workspace_bytes = workspace_bytes, .declined = buffer.c_str()};
}

void dispatch(const Op& op, const Call& call, const CallProfile& profile) {
  const Rows rows(op);
  Choice choice = choose(rows, call);
  // Before any warning: callers may try with no workspace and repeat the call with one.
  check_workspace(*choice.row, call);
  // Bounded, as another thread may enable failed rows again.
  for (size_t attempts_left = rows.size();; --attempts_left) {
    report_falls(op, choice);
    Row& row = *choice.row;
    try {
      return profile.run(op, row, call);
    } catch (const Error& error) {
      if (error.status() != DK_ERROR_LAUNCH) throw;
      const std::string failure = concat("failed to launch: ", error.what());
      choice = {};
      if (!is_last_resort(op, row)) {
        row.state().failure.store(intern(failure), std::memory_order_release);
        if (attempts_left > 1) choice = choose_after_failure(rows, call);
      }
      if (choice.row == nullptr) fail(DK_ERROR_LAUNCH, row.name(), " ", failure);
    }
  }
}

}  // namespace dk
