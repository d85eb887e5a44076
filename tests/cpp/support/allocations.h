// Makes the library's host allocations fail. The test program's operator new does that.
#pragma once

#include <cstdint>
#include <functional>

#include "deltakern/base.h"

namespace dk::test {

// While it lives, allocation `first` of those within in_library() fails, counting from 0.
class AllocationFailure {
 public:
  // `for_good` fails the later ones too. Without `every_thread`, only the calling thread's count,
  // which spares the threads of a GPU's driver.
  AllocationFailure(int64_t first, bool for_good, bool every_thread);
  ~AllocationFailure();
  AllocationFailure(const AllocationFailure&) = delete;
  AllocationFailure& operator=(const AllocationFailure&) = delete;

  [[nodiscard]] static bool has_struck();
  // False if a sanitizer's operator new has taken the place of ours.
  [[nodiscard]] static bool is_possible();
};

// Runs `call`, which must itself allocate nothing.
dk_status in_library(const std::function<dk_status()>& call);

}  // namespace dk::test
