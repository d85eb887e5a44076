// Errors travel as exceptions inside the library and become a status at the C ABI.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "deltakern/base.h"

namespace dk {

class Error : public std::runtime_error {
 public:
  Error(dk_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] dk_status status() const { return status_; }

 private:
  dk_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// The ABI puts the op's name in front of the message. Parts come by value: a reference would keep
// the caller's variables in memory on the path that does not fail.
template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(
    dk_status status, Parts... parts) {  // NOLINT(performance-unnecessary-value-param)
  throw Error(status, concat(parts...));
}

}  // namespace dk
