// Makes a large allocation fail with an exception. ASan's own `new` would end the process.
#include <algorithm>
#include <cstdlib>
#include <new>

namespace {

void* allocate(size_t bytes, size_t alignment) {
  constexpr size_t kLargest = size_t{128} << 20U;
  void* memory = nullptr;
  if (bytes > kLargest || posix_memalign(&memory, alignment, bytes) != 0) throw std::bad_alloc();
  return memory;
}

}  // namespace

// The library's arrays and workspaces are aligned, and are all that a caller can make large.
void* operator new(size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, std::max(static_cast<size_t>(alignment), sizeof(void*)));
}
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}
