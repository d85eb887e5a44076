// GCC's AddressSanitizer moves one byte at a time in memmove, which every copy of a vector calls.
// Its memcpy checks the same ranges, at full speed. The linker's --wrap sends memmove here.
#include <cstddef>
#include <cstdint>
#include <cstring>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __real_memmove(void* to, const void* from, size_t bytes);

extern "C" void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  const uintptr_t gap = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
  const bool apart = bytes > 0 && gap >= bytes && -gap >= bytes;
  return apart ? std::memcpy(to, from, bytes) : __real_memmove(to, from, bytes);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
