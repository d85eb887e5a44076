// Reads what a caller points to. A struct's size depends on the header it was compiled with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/error.h"
#include "deltakern/base.h"

namespace dk {

inline void check_pointer(const char* name, const void* pointer) {
  if (pointer == nullptr) fail(DK_ERROR_VALUE, name, ": expected a pointer, got NULL");
}

template <class T>
T& required(const char* name, T* pointer) {
  check_pointer(name, static_cast<const void*>(pointer));
  return *pointer;
}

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

inline dk_call read_call(const dk_call* call) {
  return call != nullptr ? read_struct("call", call) : dk_call{sizeof(dk_call)};
}

// Fills the fields of a checked struct that the caller knows.
template <class Struct>
void write_struct(Struct value, Struct* out) {
  value.struct_size = out->struct_size;
  std::memcpy(out, &value, std::min(out->struct_size, sizeof(Struct)));
}

}  // namespace dk
