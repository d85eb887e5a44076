#include "core/fallback.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/shared_state.h"

namespace dk {

constinit Setting strict_mode("DELTAKERN_STRICT", parse_switch);

namespace {

struct Handler {
  dk_warning_handler function = nullptr;
  void* self = nullptr;
};

constinit Handler handler;  // Needs the lock.

// Hashes of the (op, reason) pairs already warned of; 0 is a free entry. A decode loop may miss on
// every call, so looking one up takes no lock. Reasons are literals, far fewer than the entries.
constinit std::array<std::atomic<size_t>, 512> reported_misses = {};

bool is_new_miss(const char* op, const char* reason) {
  const std::hash<std::string_view> hash;
  const size_t key = (hash(op) * 31 + hash(reason)) | 1U;
  for (size_t probe = 0; probe < reported_misses.size(); ++probe) {
    std::atomic<size_t>& entry = reported_misses[(key / 2 + probe) % reported_misses.size()];
    size_t found = entry.load(std::memory_order_relaxed);
    if (found == 0 && entry.compare_exchange_strong(found, key)) return true;
    if (found == key) return false;
  }
  return true;
}

void warn(const Op& op, const std::string& text) {
  const std::string message = concat(op.name, ": ", text);
  auto held = lock_shared_state();
  const Handler current = handler;
  held.unlock();
  if (current.function != nullptr) {
    current.function(current.self, message.c_str());
  } else {
    static_cast<void>(std::fprintf(stderr, "deltakern: warning: %s\n", message.c_str()));
  }
}

std::string describe_failure(const Choice& choice) {
  return concat("falling back to ", choice.row->name(), ", as ", choice.disabled->name(), " ",
                choice.failure);
}

std::string describe_miss(const Choice& choice) {
  return concat("falling back to the much slower ", choice.row->name(), ", as ",
                choice.missed->name(), " cannot run this call: ", choice.miss_reason);
}

}  // namespace

void set_warning_handler(dk_warning_handler function, void* self) {
  const auto held = lock_shared_state();
  handler = {function, self};
}

void report_falls(const Op& op, const Choice& choice) {
  if (choice.disabled == nullptr && choice.missed == nullptr) return;
  if (strict_mode.get() != 0) {
    fail(DK_ERROR_FALLBACK, "strict mode forbids ",
         choice.disabled != nullptr ? describe_failure(choice) : describe_miss(choice));
  }
  if (choice.disabled != nullptr && !choice.disabled->state().failure_reported.exchange(true)) {
    warn(op, describe_failure(choice));
  }
  if (choice.missed != nullptr && is_new_miss(op.name, choice.miss_reason)) {
    warn(op, describe_miss(choice));
  }
}

void forget_misses() {
  for (std::atomic<size_t>& entry : reported_misses) entry.store(0);
}

}  // namespace dk
