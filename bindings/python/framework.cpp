#include "framework.h"

#include <cstdint>
#include <utility>

namespace dk::python {
namespace {

const DLPackExchangeAPI* find_exchange_api(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* header =
      static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api != nullptr && api->dltensor_from_py_object_no_sync != nullptr ? api : nullptr;
}

}  // namespace

Framework::Framework(nb::handle exchange_api, nb::object to_capsule, nb::object current_stream,
                     nb::object allocate, const char* thread_library)
    : exchange_(find_exchange_api(exchange_api)),
      to_capsule_(std::move(to_capsule)),
      current_stream_(std::move(current_stream)),
      allocate_(std::move(allocate)),
      threads_(thread_library) {}

DLTensor Framework::view(nb::handle tensor, std::vector<nb::object>& owners) const {
  if (exchange_ != nullptr) {
    DLTensor result;
    if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &result) != 0) {
      throw nb::python_error();
    }
    return result;
  }
  // The capsule is never marked as used, so its own destructor frees the tensor.
  void* managed = PyCapsule_GetPointer(owners.emplace_back(to_capsule_(tensor)).ptr(), "dltensor");
  if (managed == nullptr) throw nb::python_error();
  return static_cast<DLManagedTensor*>(managed)->dl_tensor;
}

void* Framework::current_stream(int cuda_device) const {
  if (exchange_ == nullptr) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(current_stream_(cuda_device)));
  }
  void* stream = nullptr;
  if (exchange_->current_work_stream(kDLCUDA, cuda_device, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace dk::python
