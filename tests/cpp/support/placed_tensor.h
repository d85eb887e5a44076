// A tensor in the memory of a device, with the layout that it asks for.
#pragma once

#include <cstddef>
#include <vector>

#include "support/memory.h"
#include "support/tensor.h"

namespace dk::test {

class PlacedTensor {
 public:
  // Allocates exactly the bytes from the lowest element to the highest, and sets none of them.
  PlacedTensor(const Tensor& tensor, dk_device device);

  [[nodiscard]] const dk_tensor* descriptor() const { return &descriptor_; }

  // Writes `tensor`, which has the shape and layout given at construction, and NaN in the gaps.
  void upload(const Tensor& tensor);
  [[nodiscard]] Tensor download();
  // Whether the memory differs from what upload() wrote, not counting what download() has read.
  [[nodiscard]] bool has_stray_writes() const;

 private:
  void transfer(Memory::Direction direction, std::byte* image) const;
  template <class Visit>
  void for_each_row(Visit visit) const;

  Integers shape_;  // Without hidden indices.
  Memory memory_;
  dk_tensor descriptor_ = {};
  int64_t element_bytes_;
  int64_t first_ = 0;  // Elements from the start of the memory to the first that is not hidden.

  // The host's copy mirrors the memory, unless that is mostly gaps: then it has the elements alone,
  // in memory order.
  bool packed_ = false;
  Integers packed_axes_;  // Innermost first.
  Integers image_strides_;
  std::vector<std::byte> image_;
};

}  // namespace dk::test
