#include "core/setting.h"

#include <algorithm>
#include <cstdlib>

namespace dk {

bool equal_in_any_case(std::string_view text, std::string_view lower_case) {
  // Not std::tolower, which follows the locale.
  return std::equal(text.begin(), text.end(), lower_case.begin(), lower_case.end(),
                    [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b; });
}

int parse_switch(const char* /*variable*/, const char* text) {
  for (const char* off : {"0", "false", "no", "off"}) {
    if (equal_in_any_case(text, off)) return 0;
  }
  return 1;
}

int Setting::read_environment() {
  const char* text = std::getenv(variable_);  // NOLINT(concurrency-mt-unsafe): we never set one.
  const int parsed = text == nullptr || *text == '\0' ? 0 : parse_(variable_, text);
  // A value that another thread has set meanwhile wins.
  int current = kFromEnvironment;
  return value_.compare_exchange_strong(current, parsed) ? parsed : current;
}

}  // namespace dk
