// Lets a call on host tensors run on a GPU, whatever its op: it is validated once to learn its
// memory, and again to get a problem whose views lie in the GPU's copies.
#pragma once

#include <cstdint>

#include "core/overlap.h"

namespace dk {

// While a RelocationScope lives, this thread's Arguments tell it of each tensor that is not empty.
class Relocation {
 public:
  Relocation() = default;
  Relocation(const Relocation&) = delete;
  Relocation& operator=(const Relocation&) = delete;
  virtual ~Relocation() = default;

  // The device that the tensors count as being on.
  [[nodiscard]] virtual dk_device device() const = 0;
  // Where the tensor's first element counts as being.
  virtual void* place(const Footprint& footprint, void* first) = 0;
  virtual void note_output(const Footprint& footprint) = 0;
};

class RelocationScope {
 public:
  explicit RelocationScope(Relocation& relocation);
  ~RelocationScope();
  RelocationScope(const RelocationScope&) = delete;
  RelocationScope& operator=(const RelocationScope&) = delete;
};

}  // namespace dk
