#include "core/structs.h"

#include "core/error.h"

namespace dk {

void check_struct_size(const char* name, const void* data, size_t oldest, size_t known) {
  // An uninitialised size is refused rather than followed through memory.
  constexpr size_t kLargest = 4096;
  if (data == nullptr) fail(DK_ERROR_VALUE, name, ": expected a struct, got NULL");
  const size_t size = *static_cast<const size_t*>(data);
  if (size < oldest || size > kLargest) {
    fail(DK_ERROR_VALUE, name, ".struct_size: expected the struct's size (", known, "), got ",
         size);
  }
  for (size_t i = known; i < size; ++i) {
    if (static_cast<const unsigned char*>(data)[i] != 0) {
      fail(DK_ERROR_VALUE, name, ".struct_size: expected zeros past the ", known,
           " bytes that this version knows, got a newer field set at byte ", i);
    }
  }
}

}  // namespace dk
