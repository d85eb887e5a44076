#include "core/backend.h"

#include <string>

#include "core/describe.h"
#include "core/error.h"
#include "core/setting.h"

namespace dk {
namespace {

// Index 0 is "auto", and Backend's values follow.
constexpr std::array kNames = {"auto", "reference", "cpu", "cuda", "webgpu"};
static_assert(kNames.size() == kBackends.size() + 1);

BackendRequest request_at(int index) {
  return index == 0 ? BackendRequest() : static_cast<Backend>(index - 1);
}

int index_of(const char* source, const char* name) {
  for (size_t i = 0; name != nullptr && i < kNames.size(); ++i) {
    if (equal_in_any_case(name, kNames[i])) return static_cast<int>(i);
  }
  std::string valid;
  for (const char* item : kNames) append_item(valid, item);
  fail(DK_ERROR_VALUE, source, ": expected one of ", valid, ", got ", describe_text(name));
}

constinit Setting process_request("DELTAKERN_BACKEND", index_of);

}  // namespace

const char* backend_name(BackendRequest request) {
  return kNames[request ? static_cast<size_t>(*request) + 1 : 0];
}

BackendRequest parse_backend(const char* source, const char* name) {
  return request_at(index_of(source, name));
}

void request_backend(const char* name) {
  process_request.set(name == nullptr ? Setting::kFromEnvironment : index_of("backend", name));
}

BackendRequest requested_backend() { return request_at(process_request.get()); }

}  // namespace dk
