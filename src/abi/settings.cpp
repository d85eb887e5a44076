// The entry points for the version, the back ends and the process-wide settings.
#include "abi/platforms.h"
#include "abi/status.h"
#include "core/error.h"
#include "core/fallback.h"
#include "core/profile.h"
#include "core/shared_state.h"
#include "core/structs.h"
#include "deltakern/runtime.h"
#include "platform/cpu/threads.h"

using dk::abi::guard;

#define DK_QUOTE(text) #text
#define DK_VERSION_TEXT(major, minor, patch) DK_QUOTE(major) "." DK_QUOTE(minor) "." DK_QUOTE(patch)

const char* dk_version() {
  return DK_VERSION_TEXT(DK_VERSION_MAJOR, DK_VERSION_MINOR, DK_VERSION_PATCH);
}

dk_status dk_set_backend(const char* name) {
  return guard("set_backend", [&] { dk::request_backend(name); });
}

dk_status dk_get_backend(const char** name) {
  return guard("get_backend", [&] {
    dk::check_pointer("name", static_cast<const void*>(name));
    *name = dk::backend_name(dk::requested_backend());
  });
}

size_t dk_backend_count() { return dk::kBackends.size(); }

dk_status dk_get_backend_info(size_t index, dk_backend_info* info) {
  return guard("get_backend_info", [&] {
    dk::check_struct("info", info);
    if (index >= dk::kBackends.size()) {
      dk::fail(DK_ERROR_VALUE, "index: expected less than ", dk::kBackends.size(), ", got ", index);
    }
    const dk::Backend backend = dk::kBackends[index];
    const bool allowed = dk::requested_backend().value_or(backend) == backend;
    const char* missing = dk::abi::why_not_started(backend);
    if (missing == nullptr) missing = dk::backend_unavailable(backend);
    const char* reason = missing ? missing : dk::intern(dk::abi::describe_backend(backend));
    dk::write_struct({.name = dk::backend_name(backend),
                      .reason = reason,
                      .available = missing == nullptr ? 1 : 0,
                      .active = missing == nullptr && allowed ? 1 : 0},
                     info);
  });
}

dk_status dk_set_num_threads(int64_t threads) {
  return guard("set_num_threads", [&] {
    if (threads < 0) dk::fail(DK_ERROR_VALUE, "threads: expected 0 or more, got ", threads);
    dk::cpu::set_own_thread_count(threads);
  });
}

int64_t dk_get_num_threads() {
  int64_t threads = 0;
  guard("get_num_threads", [&] { threads = dk::cpu::own_thread_count(); });
  return threads;
}

dk_status dk_set_strict(int32_t strict) {
  static_assert(dk::Setting::kFromEnvironment == -1);
  return guard("set_strict", [&] {
    if (strict < -1 || strict > 1) {
      dk::fail(DK_ERROR_VALUE, "strict: expected -1, 0 or 1, got ", strict);
    }
    dk::strict_mode.set(strict);
  });
}

int32_t dk_get_strict() { return dk::strict_mode.get(); }

void dk_set_warning_handler(dk_warning_handler handler, void* self) {
  dk::set_warning_handler(handler, self);
}

void dk_set_profiling(int32_t enabled) { dk::profiling.set(enabled != 0 ? 1 : 0); }

int32_t dk_get_profiling() { return dk::profiling.get(); }
