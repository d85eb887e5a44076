// A JSON reader, for the configuration and the headers of a checkpoint.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace dk::objects {

struct Json {
  enum class Kind { kWord, kString, kArray, kObject };  // A word is a number or a constant.

  // nullptr unless this is an object with that key. Of equal keys the last counts, as in Python.
  [[nodiscard]] const Json* find(std::string_view key) const {
    for (size_t i = keys.size(); i-- > 0;) {
      if (keys[i] == key) return &items[i];
    }
    return nullptr;
  }

  [[nodiscard]] std::optional<int64_t> integer() const {
    int64_t value = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (kind != Kind::kWord || error != std::errc() || stop != end) return {};
    return value;
  }

  [[nodiscard]] std::optional<double> number() const {
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    double value = 0;
    if (kind != Kind::kWord || !(stream >> value) || !stream.eof()) return {};
    return value;
  }

  Kind kind = Kind::kWord;
  std::string text;
  std::vector<std::string> keys;
  std::vector<Json> items;
};

class JsonParser {
 public:
  // Throws DK_ERROR_VALUE, with `source` in front.
  static Json parse(const std::string& source, std::string_view text) {
    JsonParser parser(source, text);
    Json json = parser.value(0);
    parser.skip_space();
    if (parser.at_ != text.size()) parser.expected("the end");
    return json;
  }

 private:
  static constexpr int kDeepest = 64;  // Bounds the recursion.

  JsonParser(std::string_view source, std::string_view text) : source_(source), text_(text) {}

  [[noreturn]] void expected(const char* what) const {
    fail(DK_ERROR_VALUE, source_, ": expected JSON with ", what, " at byte ", at_, ", got ",
         at_ < text_.size() ? "something else" : "the end");
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take(char wanted) {
    skip_space();
    if (at_ == text_.size() || text_[at_] != wanted) return false;
    ++at_;
    return true;
  }

  Json value(int depth) {
    if (depth > kDeepest) expected("less nesting");
    if (take('"')) return {Json::Kind::kString, rest_of_string()};
    const bool object = take('{');
    if (!object && !take('[')) return word();
    Json json = {object ? Json::Kind::kObject : Json::Kind::kArray};
    const char close = object ? '}' : ']';
    while (!take(close)) {
      if (!json.items.empty() && !take(',')) expected("a comma");
      if (object) {
        if (!take('"')) expected("a key");
        json.keys.push_back(rest_of_string());
        if (!take(':')) expected("a colon");
      }
      json.items.push_back(value(depth + 1));
    }
    return json;
  }

  Json word() {
    const size_t end = std::min(text_.find_first_of(",]} \t\r\n", at_), text_.size());
    Json json = {Json::Kind::kWord, std::string(text_.substr(at_, end - at_))};
    // Python writes the last three.
    constexpr std::string_view kConstants[] = {"true", "false",    "null",
                                               "NaN",  "Infinity", "-Infinity"};
    if (!json.integer() && std::ranges::count(kConstants, json.text) == 0 && !json.number()) {
      expected("a value");
    }
    at_ = end;
    return json;
  }

  char next_in_string() {
    if (at_ == text_.size()) expected("a closing quote");
    return text_[at_++];
  }

  std::string rest_of_string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    std::string out;
    for (char c = next_in_string(); c != '"'; c = next_in_string()) {
      if (c != '\\') {
        out += c;
      } else if (c = next_in_string(); c == 'u') {
        append_utf8(out, code_point());
      } else if (const size_t which = kEscapes.find(c); which != std::string_view::npos) {
        out += "\"\\/\b\f\n\r\t"[which];
      } else {
        expected("an escape");
      }
    }
    return out;
  }

  uint32_t code_unit() {
    const std::string_view digits = text_.substr(at_, 4);
    uint32_t unit = 0;
    const char* stop = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (stop - digits.data() != 4) expected("four hexadecimal digits");
    at_ += 4;
    return unit;
  }

  uint32_t code_point() {
    const uint32_t unit = code_unit();
    if (unit >> 10U != 0xd800U >> 10U || text_.substr(at_, 2) != "\\u") return unit;
    at_ += 2;
    return 0x10000U + ((unit & 0x3ffU) << 10U | (code_unit() & 0x3ffU));
  }

  static void append_utf8(std::string& out, uint32_t point) {
    const uint32_t more = point < 0x80U ? 0 : point < 0x800U ? 1 : point < 0x10000U ? 2 : 3;
    constexpr uint32_t kLeads[] = {0, 0xc0, 0xe0, 0xf0};
    out += static_cast<char>(kLeads[more] | point >> 6 * more);
    for (uint32_t i = more; i-- > 0;) out += static_cast<char>(0x80U | (point >> 6 * i & 0x3fU));
  }

  std::string_view source_;
  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace dk::objects
