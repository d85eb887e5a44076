// Tensors that the library owns, on the host or a GPU, and copies to and from them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>

#include "deltakern/base.h"

namespace dk {

// The device, with the host's index at 0. Throws unless this process can allocate there.
dk_device usable_device(const char* name, dk_device device);

// Waits for a WebGPU adapter, or for the stream of a CUDA device.
void synchronize(dk_device device, void* stream);

// A dense row-major view.
dk_tensor dense_view(void* data, dk_device device, dk_dtype dtype, std::span<const int64_t> shape);

// The indices [begin, begin + count) of an axis.
dk_tensor slice(dk_tensor tensor, int axis, int64_t begin, int64_t count);

inline std::span<const int64_t> shape_of(const dk_tensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

// Copies between host tensors with any strides. Their dtypes are the same, or both floating.
void convert(const dk_tensor& to, const dk_tensor& from);

// Uninitialised memory, aligned to DK_WORKSPACE_ALIGNMENT.
class Block {
 public:
  Block() : Block({}, 0) {}
  Block(dk_device device, size_t bytes);

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return bytes_; }

 private:
  struct Release {
    dk_device device;
    void operator()(void* data) const;
  };

  std::unique_ptr<void, Release> data_;
  size_t bytes_;
};

// A dense tensor, uninitialised. Its sizes must have been checked for overflow.
class Array {
 public:
  Array() = default;
  Array(dk_device device, dk_dtype dtype, std::span<const int64_t> shape);
  Array(dk_device device, dk_dtype dtype, std::initializer_list<int64_t> shape)
      : Array(device, dtype, std::span(shape.begin(), shape.size())) {}

  explicit operator bool() const { return view_.dtype != 0; }
  [[nodiscard]] const dk_tensor& view() const { return view_; }
  // nullptr if the array is absent.
  [[nodiscard]] const dk_tensor* get() const { return *this ? &view_ : nullptr; }

  void clear(void* stream) const;

 private:
  Block block_;
  dk_tensor view_ = {};
};

// Copies a caller's validated tensor into a dense one of its shape, or the other way. Whatever can
// be refused is refused on construction, which writes nothing.
class Transfer {
 public:
  enum class Direction { kIn, kOut };

  Transfer(const char* name, const dk_tensor& given, Direction direction, const dk_tensor& own);

  // Complete on return, unless both tensors are on GPUs.
  void run(void* stream) const;

 private:
  dk_tensor given_;
  dk_tensor own_;
  Direction direction_;
  Array staged_;  // On the host, if strides or dtypes differ.
};

}  // namespace dk
