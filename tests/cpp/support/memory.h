// Allocations of exact size on the host or a CUDA device, so that sanitizers see any overrun.
#pragma once

#include <cstddef>

#include "deltakern/base.h"

namespace dk::test {

// All bits set: NaN in every floating dtype.
inline constexpr unsigned char kPoison = 0xff;

class Memory {
 public:
  // Aligned to DK_WORKSPACE_ALIGNMENT. Large host blocks cost nothing until they are touched.
  Memory(dk_device device, size_t bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  enum class Direction { kUpload, kDownload };

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t size() const { return bytes_; }

  void poison() const;
  // Copies `rows` runs of `width` bytes, which are `pitch` apart here and adjacent at `host`.
  void copy(Direction direction, void* host, size_t offset, size_t width, size_t rows = 1,
            size_t pitch = 0) const;

 private:
  dk_device device_;
  size_t bytes_;
  std::byte* data_ = nullptr;
};

// Whether the device has that much memory, or for the host, that much address space.
bool can_hold(dk_device device, size_t bytes);

// Waits for all work on the device. Throws if any of it failed.
void synchronize(dk_device device);

}  // namespace dk::test
