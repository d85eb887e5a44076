// A process-wide setting whose default comes from an environment variable.
#pragma once

#include <atomic>
#include <string_view>

namespace dk {

bool equal_in_any_case(std::string_view text, std::string_view lower_case);

// 0 for "0", "false", "no" and "off", else 1.
int parse_switch(const char* variable, const char* text);

// The variable is read on first use. Unset or empty, it means 0.
class Setting {
 public:
  static constexpr int kFromEnvironment = -1;

  // Returns 0 or more, or throws.
  using Parser = int (*)(const char* variable, const char* text);

  constexpr Setting(const char* variable, Parser parse) : variable_(variable), parse_(parse) {}

  int get() {
    const int value = value_.load(std::memory_order_relaxed);
    return value != kFromEnvironment ? value : read_environment();
  }
  void set(int value) { value_.store(value, std::memory_order_relaxed); }

 private:
  int read_environment();

  const char* variable_;
  Parser parse_;
  std::atomic<int> value_ = kFromEnvironment;
};

}  // namespace dk
