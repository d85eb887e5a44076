// Reads the ABI's structs, whose size depends on the header the caller was compiled with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace dk {

// A struct's size in the first release that had it. Specialise this when a struct grows.
template <class Struct>
inline constexpr size_t kOldestSize = sizeof(Struct);

// Throws unless `data` starts with a size of at least `oldest` and is zero past `known` bytes.
void check_struct_size(const char* name, const void* data, size_t oldest, size_t known);

template <class Struct>
void check_struct(const char* name, const Struct* given) {
  if (given != nullptr && given->struct_size == sizeof(Struct)) return;
  check_struct_size(name, given, kOldestSize<Struct>, sizeof(Struct));
}

// A copy at this library's size, with the fields that the caller does not know at zero.
template <class Struct>
Struct read_struct(const char* name, const Struct* given) {
  check_struct(name, given);
  if (given->struct_size == sizeof(Struct)) return *given;
  Struct copy{};
  std::memcpy(&copy, given, std::min(given->struct_size, sizeof(Struct)));
  copy.struct_size = sizeof(Struct);
  return copy;
}

// Fills the fields of a checked struct that the caller knows.
template <class Struct>
void write_struct(Struct value, Struct* out) {
  value.struct_size = out->struct_size;
  std::memcpy(out, &value, std::min(out->struct_size, sizeof(Struct)));
}

}  // namespace dk
