// The memory of a scene's tensors. Each buffer ends where its views do, so ASan sees any access
// beyond them.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "scene.h"

namespace dk::fuzz {

using Snapshot = std::vector<std::vector<std::byte>>;

class Memory {
 public:
  // Points the tensors at new buffers, and fills those.
  explicit Memory(Scene& scene);

  // A tensor that is too large gets an address and no memory. Only a call that is refused may run.
  [[nodiscard]] bool complete() const { return complete_; }
  // Whether those that validation reads have memory.
  [[nodiscard]] bool plannable() const { return plannable_; }

  // Counts a state's two tensors among the outputs.
  void adopt(const dk_state& state);

  [[nodiscard]] Snapshot save() const;
  void restore(const Snapshot& snapshot) const;
  // Whether every byte outside the outputs is as in `snapshot`.
  [[nodiscard]] bool only_outputs_differ(const Snapshot& snapshot) const;

  [[nodiscard]] const std::vector<Tensor>& outputs() const { return outputs_; }

 private:
  void place(const std::vector<Tensor*>& group);

  Snapshot owned_;
  std::vector<std::span<std::byte>> buffers_;
  std::vector<Tensor> outputs_;
  uintptr_t absent_ = 0;  // The last address without memory.
  bool complete_ = true;
  bool plannable_ = true;
};

// The elements of a tensor that has memory, in row-major order.
std::vector<double> values_of(const dk_tensor& view);

}  // namespace dk::fuzz
