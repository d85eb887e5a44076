#include "platform/webgpu/adapters.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <optional>
#include <string_view>

#include "core/describe.h"
#include "core/error.h"
#include "core/setting.h"
#include "core/shared_state.h"

namespace dk::webgpu {
namespace {

#ifdef __APPLE__
constexpr const char* kLibraryName = "libwgpu_native.dylib";
#else
constexpr const char* kLibraryName = "libwgpu_native.so";
#endif
constexpr const char* kForked =
    "WebGPU cannot be used in a process that was forked after it started";

struct NamedLimit {
  const char* name;
  int64_t Limits::*field;
};

constexpr NamedLimit kNamedLimits[] = {
    {"buffer_bytes", &Limits::buffer_bytes}, {"binding_bytes", &Limits::binding_bytes},
    {"bindings", &Limits::bindings},         {"groups", &Limits::groups},
    {"threads", &Limits::threads},           {"workgroup_bytes", &Limits::workgroup_bytes},
    {"subgroups", &Limits::subgroups},       {"f16", &Limits::f16}};

struct State {
  std::recursive_mutex mutex;
  std::string library = kLibraryName;
  std::vector<Adapter> adapters;
  const char* failure = nullptr;
  std::optional<int> chosen;
  std::optional<Limits> ceiling;
};

State& state() {
  static auto* const kState = new State();
  return *kState;
}

constinit std::atomic<bool> started = false;
constinit std::atomic<bool> forked = false;

const char* variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : nullptr;
}

std::optional<int64_t> parse_count(std::string_view text) {
  int64_t value = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(&*text.begin(), last, value);
  return error == std::errc() && end == last && value >= 0 ? std::optional(value) : std::nullopt;
}

void start(State& s) {
  static const int kHooked = pthread_atfork(nullptr, nullptr, [] { forked = true; });
  static_cast<void>(kHooked);
  started = true;
  try {
    const char* path = variable("DELTAKERN_WGPU_LIBRARY");
    s.adapters = find_adapters(path != nullptr ? path : s.library);
    if (s.adapters.empty()) s.failure = "no adapter was found: is a Vulkan driver installed?";
    std::ranges::stable_sort(s.adapters, {}, &Adapter::kind);
  } catch (const Error& error) {
    s.failure = intern(error.what());
  }
}

int find_adapter(const char* source, const char* choice) {
  const std::vector<Adapter>& all = adapters();
  if (equal_in_any_case(choice, "auto")) {
    if (all.front().kind != DK_WEBGPU_SOFTWARE) return 0;
    fail(DK_ERROR_DEVICE, "adapter 'auto' never picks a software adapter, and there is no other: ",
         "name one in DELTAKERN_WEBGPU_ADAPTER, among ", describe_adapters());
  }
  const std::string_view part = choice;
  // A longer number, such as 4090, is a part of a name.
  constexpr size_t kIndexDigits = 2;
  std::optional<int64_t> number;
  if (part.size() <= kIndexDigits) number = part.empty() ? -1 : parse_count(part);
  const auto same = [](unsigned char a, unsigned char b) { return tolower(a) == tolower(b); };
  for (int index = 0; index < std::ssize(all); ++index) {
    const bool named = !std::ranges::search(all[index].name, part, same).empty();
    if (number ? *number == index : named) return index;
  }
  fail(DK_ERROR_VALUE, source, ": expected auto, or an index or a part of a name among ",
       describe_adapters(), ", got ", describe_text(choice));
}

Limits parse_ceiling(const char* source, const char* text) {
  Limits ceiling;
  std::string names;
  for (const NamedLimit& limit : kNamedLimits) {
    ceiling.*limit.field = std::numeric_limits<int64_t>::max();
    append_item(names, limit.name);
  }
  for (std::string_view rest = text != nullptr ? text : ""; !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    const size_t equals = std::min(item.find('='), item.size());
    const auto* limit = std::ranges::find(kNamedLimits, item.substr(0, equals), &NamedLimit::name);
    const auto value =
        equals + 1 < item.size() ? parse_count(item.substr(equals + 1)) : std::nullopt;
    if (limit == std::end(kNamedLimits) || !value) {
      fail(DK_ERROR_VALUE, source, ": expected name=count with a name among ", names, ", got '",
           item, "'");
    }
    ceiling.*limit->field = *value;
  }
  return ceiling;
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  if (forked) fail(DK_ERROR_DEVICE, kForked);
  return std::unique_lock(state().mutex);
}

const char* unavailable_reason() {
  if (forked) return kForked;
  if (const char* reason = why_no_driver()) return reason;
  const auto held = lock();
  if (!started) start(state());
  return state().failure;
}

const char* idle_reason() {
  if (started || why_no_driver() != nullptr) return unavailable_reason();
  return "not started: it starts when it is requested, or its adapters are listed";
}

void set_library(const char* path) {
  const auto held = lock();
  State& s = state();
  if (!s.adapters.empty()) fail(DK_ERROR_VALUE, "path: expected one before the back end starts");
  s.library = path != nullptr ? path : kLibraryName;
  s.failure = nullptr;
  started = false;
}

const std::vector<Adapter>& adapters() {
  if (const char* reason = unavailable_reason()) {
    fail(DK_ERROR_DEVICE, "back end webgpu is unavailable: ", reason);
  }
  return state().adapters;
}

const Adapter& adapter_at(int index) {
  const std::vector<Adapter>& all = adapters();
  if (index < 0 || index >= std::ssize(all)) {
    fail(DK_ERROR_DEVICE, "expected an adapter among ", describe_adapters(),
         ", got webgpu:", index);
  }
  return all[index];
}

void choose_adapter(const char* choice) {
  const auto held = lock();
  state().chosen = choice != nullptr ? std::optional(find_adapter("choice", choice)) : std::nullopt;
}

int chosen_adapter() {
  const auto held = lock();
  if (const std::optional<int> chosen = state().chosen) return *chosen;
  const char* choice = variable("DELTAKERN_WEBGPU_ADAPTER");
  return state().chosen.emplace(
      find_adapter("DELTAKERN_WEBGPU_ADAPTER", choice != nullptr ? choice : "auto"));
}

void lower_limits(const char* text) {
  const auto held = lock();
  state().ceiling = text != nullptr ? std::optional(parse_ceiling("limits", text)) : std::nullopt;
}

Limits limits_of(dk_device device) {
  const auto held = lock();
  std::optional<Limits>& ceiling = state().ceiling;
  if (!ceiling) {
    ceiling = parse_ceiling("DELTAKERN_WEBGPU_LIMITS", variable("DELTAKERN_WEBGPU_LIMITS"));
  }
  Limits limits = adapter_at(device.index).limits;
  for (const NamedLimit& limit : kNamedLimits) {
    limits.*limit.field = std::min(limits.*limit.field, (*ceiling).*limit.field);
  }
  return limits;
}

std::string describe_adapters() {
  std::string text;
  int index = 0;
  for (const Adapter& adapter : adapters()) {
    append_item(text, concat(index++, ": ", adapter.name, " (", adapter.api,
                             adapter.kind == DK_WEBGPU_SOFTWARE ? ", software)" : ")"));
  }
  return text;
}

}  // namespace dk::webgpu
