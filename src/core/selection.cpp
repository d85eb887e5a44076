#include "core/selection.h"

#include <cstdint>

#include "core/describe.h"
#include "core/error.h"

namespace dk {
namespace {

// `source` and `name` say what asked for the back end.
void check_device(const char* source, const char* name, Backend backend, dk_device device) {
  if (device_type_of(backend) == device.type) return;
  const char* missing = backend_unavailable(backend);
  fail(DK_ERROR_DEVICE, source, ": expected one that runs on ", describe_device(device),
       ", where the tensors are, got ", describe_text(name),
       missing != nullptr ? concat(", which is also unavailable: ", missing) : "");
}

BackendRequest backend_request(const Call& call) {
  const char* name = call.options->backend;
  const BackendRequest request =
      name != nullptr ? parse_backend("backend", name) : requested_backend();
  if (request) check_device("backend", backend_name(request), *request, call.context.device);
  return request;
}

Row& named_row(const Rows& rows, const Call& call) {
  const char* name = call.options->kernel;
  Row* row = rows.find(name);
  if (row == nullptr) {
    fail(DK_ERROR_VALUE, "kernel: expected one of ", rows.names(), ", got ", describe_text(name));
  }
  if (call.options->backend != nullptr) {
    const BackendRequest request = parse_backend("backend", call.options->backend);
    if (request && *request != row->backend()) {
      fail(DK_ERROR_VALUE, "kernel: expected one of back end ", backend_name(request), ", got ",
           describe_text(name), " of back end ", backend_name(row->backend()));
    }
  }
  check_device("kernel", name, row->backend(), call.context.device);
  const char* reason = row->unavailable(call.context.device);
  if (reason == nullptr) reason = row->state().failure.load();
  if (reason == nullptr) {
    const Verdict verdict = row->supports(call);
    if (verdict.kind == Verdict::kAccepts || verdict.kind == Verdict::kDefers) return *row;
    reason = verdict.reason;
  }
  fail(DK_ERROR_UNSUPPORTED, "kernel: ", name, " cannot run this call: ", reason);
}

// The row's own verdict, if the device and the request let it be asked.
Verdict ask(const Row& row, const Call& call, BackendRequest request) {
  const Backend backend = row.backend();
  if (device_type_of(backend) != call.context.device.type) {
    return declines("the tensors are on another kind of device");
  }
  if (request && backend != *request) return declines("another back end was requested");
  if (const char* reason = row.unavailable(call.context.device)) return declines(reason);
  return row.supports(call);
}

// Remembers why a row was passed over, where that calls for a warning.
void note_fall(Row& row, Verdict verdict, const char* failure, Choice& choice) {
  if (verdict.kind == Verdict::kMisses && choice.missed == nullptr) {
    choice.missed = &row;
    choice.miss_reason = verdict.reason;
  }
  if (verdict.kind == Verdict::kAccepts && failure != nullptr &&
      (choice.disabled == nullptr || choice.disabled->state().failure_reported.load())) {
    choice.disabled = &row;
    choice.failure = failure;
  }
}

Choice walk(const Rows& rows, const Call& call, bool must_fit, std::string* declined) {
  const BackendRequest request = backend_request(call);
  Choice choice;
  Row* deferring = nullptr;  // Runs if no later row does.
  size_t lines_above_deferring = 0;
  for (size_t i = 0; i < rows.size() && choice.row == nullptr; ++i) {
    Row& row = rows[i];
    const Verdict verdict = ask(row, call, request);
    const char* failure = row.state().failure.load(std::memory_order_acquire);
    const bool able = verdict.kind == Verdict::kAccepts || verdict.kind == Verdict::kDefers;
    if (able && failure == nullptr) {
      if (must_fit && !workspace_fits(*call.options, row.workspace_bytes(call))) continue;
      if (verdict.kind == Verdict::kAccepts) {
        choice.row = &row;
        continue;
      }
      if (deferring == nullptr) {
        deferring = &row;
        lines_above_deferring = declined != nullptr ? declined->size() : 0;
      }
    }
    note_fall(row, verdict, failure, choice);
    if (declined != nullptr) {
      const char* reason = able && failure != nullptr ? failure : verdict.reason;
      declined->append(row.name()).append(": ").append(reason).append("\n");
    }
  }
  if (choice.row == nullptr && deferring != nullptr) {
    choice.row = deferring;
    if (declined != nullptr) declined->resize(lines_above_deferring);
  }
  if (choice.row == nullptr || !choice.row->general()) choice.missed = nullptr;
  return choice;
}

[[noreturn]] void fail_without_row(const Rows& rows, const Call& call) {
  const dk_device device = call.context.device;
  for (const Backend backend : kBackends) {
    if (device_type_of(backend) != device.type) continue;
    if (const char* reason = backend_unavailable(backend)) {
      fail(DK_ERROR_DEVICE, "the tensors are on ", describe_device(device), ", but back end ",
           backend_name(backend), " is unavailable: ", reason);
    }
  }
  bool has_row = false;
  for (size_t i = 0; i < rows.size(); ++i) {
    has_row = has_row || device_type_of(rows[i].backend()) == device.type;
  }
  if (!has_row) {
    fail(DK_ERROR_UNSUPPORTED, "no kernel of this op runs on ", describe_device(device),
         ": run it on host tensors with back end cpu or auto, or on CUDA tensors");
  }
  std::string declined;
  walk(rows, call, false, &declined);
  if (!declined.empty()) declined.pop_back();
  fail(DK_ERROR_UNSUPPORTED, "no kernel of back end ", backend_name(backend_request(call)),
       " can run this call on ", describe_device(device), ":\n", declined);
}

}  // namespace

Choice choose(const Rows& rows, const Call& call, std::string* declined) {
  if (call.options->kernel != nullptr) return {.row = &named_row(rows, call)};
  const Choice choice = walk(rows, call, false, declined);
  if (choice.row == nullptr) fail_without_row(rows, call);
  return choice;
}

Choice choose_after_failure(const Rows& rows, const Call& call) {
  return call.options->kernel != nullptr ? Choice() : walk(rows, call, true, nullptr);
}

bool workspace_fits(const dk_call& options, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(options.workspace);
  return bytes == 0 || (address != 0 && address % DK_WORKSPACE_ALIGNMENT == 0 &&
                        options.workspace_bytes >= bytes);
}

}  // namespace dk
