// What a call borrows from the framework that owns its tensors: their memory, the current stream,
// the allocator and the thread pool.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <vector>

#include "errors.h"
#include "threads.h"

namespace dk::python {

class Framework {
 public:
  // _native.pyi describes the arguments.
  Framework(nb::handle exchange_api, nb::object to_capsule, nb::object current_stream,
            nb::object allocate, const char* thread_library);

  // Valid while `tensor` is unchanged and whatever this adds to `owners` lives.
  DLTensor view(nb::handle tensor, std::vector<nb::object>& owners) const;

  [[nodiscard]] void* current_stream(int cuda_device) const;

  // A tensor of `bytes` bytes on the device of `like`.
  [[nodiscard]] nb::object allocate(nb::handle like, size_t bytes) const {
    return allocate_(like, bytes);
  }

  TorchThreads& threads() { return threads_; }

 private:
  const DLPackExchangeAPI* exchange_;  // nullptr: go through Python
  nb::object to_capsule_;
  nb::object current_stream_;
  nb::object allocate_;
  TorchThreads threads_;
};

}  // namespace dk::python
