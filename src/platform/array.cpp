#include "platform/array.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "core/backend.h"
#include "core/describe.h"
#include "core/error.h"
#include "core/view.h"
#include "platform/cuda/device.h"
#include "platform/cuda/memory.h"
#include "platform/webgpu/adapters.h"
#include "platform/webgpu/memory.h"

namespace dk {
namespace {

#ifdef DK_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

constexpr std::align_val_t kAlignment{DK_WORKSPACE_ALIGNMENT};

bool on_host(dk_device device) { return device.type == DK_DEVICE_CPU; }

bool on_webgpu(dk_device device) { return device.type == DK_DEVICE_WEBGPU; }

std::byte* first_byte(const dk_tensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

size_t bytes_of(const dk_tensor& tensor) {
  int64_t bytes = size_of(tensor.dtype);
  for (const int64_t size : shape_of(tensor)) bytes *= size;
  return bytes;
}

bool is_dense(const dk_tensor& tensor) {
  if (bytes_of(tensor) == 0) return true;
  int64_t stride = 1;
  for (int axis = tensor.ndim; axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

void copy_dense(const dk_tensor& to, const dk_tensor& from, [[maybe_unused]] void* stream) {
  const size_t bytes = bytes_of(to);
  if (bytes == 0 || first_byte(to) == first_byte(from)) return;
  if (on_host(to.device) && on_host(from.device)) {
    std::memmove(first_byte(to), first_byte(from), bytes);
  } else if (on_webgpu(to.device)) {
    (on_host(from.device) ? webgpu::upload : webgpu::copy)(first_byte(to), first_byte(from), bytes);
  } else if (on_webgpu(from.device)) {
    webgpu::download(first_byte(to), first_byte(from), bytes);
  } else if constexpr (kWithCuda) {
    const int index = on_host(to.device) ? from.device.index : to.device.index;
    cuda::copy(index, first_byte(to), first_byte(from), bytes, stream);
    if (on_host(to.device) || on_host(from.device)) cuda::synchronize(index, stream);
  }
}

}  // namespace

void convert(const dk_tensor& to, const dk_tensor& from) {
  const int64_t element = size_of(to.dtype);
  const auto count = static_cast<int64_t>(bytes_of(to)) / element;
  if (count == 0) return;
  const View<1> target = {first_byte(to), to.dtype};
  const View<1> source = {first_byte(from), from.dtype};
  for (int64_t flat = 0; flat < count; ++flat) {
    int64_t rest = flat;
    int64_t write = 0;
    int64_t read = 0;
    for (int axis = to.ndim; axis-- > 0; rest /= to.shape[axis]) {
      write += rest % to.shape[axis] * to.strides[axis];
      read += rest % to.shape[axis] * from.strides[axis];
    }
    if (to.dtype == from.dtype) {
      std::memcpy(first_byte(to) + write * element, first_byte(from) + read * element, element);
    } else {
      target.store(write, source.load<double>(read));
    }
  }
}

dk_device usable_device(const char* name, dk_device device) {
  if (on_host(device)) return {};
  if (device.type != DK_DEVICE_CUDA && !on_webgpu(device)) {
    fail(DK_ERROR_DEVICE, name, ": expected a cpu, cuda or webgpu device, got ",
         describe_device(device));
  }
  if (const char* reason =
          backend_unavailable(on_webgpu(device) ? Backend::kWebGpu : Backend::kCuda)) {
    fail(DK_ERROR_DEVICE, name, ": cannot use ", describe_device(device), ": ", reason);
  }
  // These throw if there is none.
  if (on_webgpu(device)) {
    webgpu::adapter_at(device.index);
  } else if constexpr (kWithCuda) {
    cuda::device_info(device.index);
  }
  return device;
}

void synchronize(dk_device device, [[maybe_unused]] void* stream) {
  if (on_host(device)) return;
  if (on_webgpu(device)) return webgpu::flush(device.index, /*wait=*/true);
  if constexpr (kWithCuda) cuda::synchronize(device.index, stream);
}

dk_tensor dense_view(void* data, dk_device device, dk_dtype dtype, std::span<const int64_t> shape) {
  dk_tensor view = {
      .data = data, .device = device, .dtype = dtype, .ndim = static_cast<int32_t>(shape.size())};
  int64_t stride = 1;
  for (int axis = view.ndim; axis-- > 0; stride *= std::max<int64_t>(shape[axis], 1)) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
  }
  return view;
}

dk_tensor slice(dk_tensor tensor, int axis, int64_t begin, int64_t count) {
  tensor.byte_offset += begin * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  return tensor;
}

Block::Block(dk_device device, size_t bytes) : data_(nullptr, Release{device}), bytes_(bytes) {
  if (bytes == 0) return;
  if (on_host(device)) {
    data_.reset(::operator new(bytes, kAlignment));
  } else if (on_webgpu(device)) {
    data_.reset(webgpu::allocate(device.index, bytes));
  } else if constexpr (kWithCuda) {
    data_.reset(cuda::allocate(device.index, bytes));
  }
}

void Block::Release::operator()(void* data) const {
  if (on_host(device)) {
    ::operator delete(data, kAlignment);
  } else if (on_webgpu(device)) {
    webgpu::release_quietly(data);
  } else if constexpr (kWithCuda) {
    cuda::release(device.index, data);
  }
}

Array::Array(dk_device device, dk_dtype dtype, std::span<const int64_t> shape)
    : view_(dense_view(nullptr, device, dtype, shape)) {
  block_ = Block(device, bytes_of(view_));
  view_.data = block_.data();
}

void Array::clear([[maybe_unused]] void* stream) const {
  if (block_.size() == 0) return;
  if (on_host(view_.device)) {
    std::memset(block_.data(), 0, block_.size());
  } else if (on_webgpu(view_.device)) {
    webgpu::clear(block_.data(), block_.size());
  } else if constexpr (kWithCuda) {
    cuda::clear(view_.device.index, block_.data(), block_.size(), stream);
  }
}

Transfer::Transfer(const char* name, const dk_tensor& given, Direction direction,
                   const dk_tensor& own)
    : given_(given), own_(own), direction_(direction) {
  usable_device(name, given.device);
  if (!on_host(given.device) && !on_host(own.device) && given.device.type != own.device.type) {
    fail(DK_ERROR_DEVICE, name, ": expected a tensor on cpu or ", describe_device(own.device),
         ", got one on ", describe_device(given.device));
  }
  if (on_webgpu(given.device) && is_dense(given) && bytes_of(given) != 0) {
    const auto held = webgpu::lock();
    webgpu::find_buffer(name, reinterpret_cast<uintptr_t>(first_byte(given)), bytes_of(given));
  }
  if (given.dtype == own.dtype && is_dense(given)) return;
  if (on_host(given.device)) {
    staged_ = Array({}, own.dtype, shape_of(own));
    if (direction == Direction::kIn) convert(staged_.view(), given);
    return;
  }
  if (given.dtype != own.dtype) {
    fail(DK_ERROR_DTYPE, name, ": expected ", describe_dtype(own.dtype), " on ",
         describe_device(given.device), ", got ", describe_dtype(given.dtype));
  }
  fail(DK_ERROR_SHAPE, name, ": expected a dense tensor on ", describe_device(given.device),
       ", got shape ", describe_shape(given), " with strides ",
       describe_list({given.strides, static_cast<size_t>(given.ndim)}));
}

void Transfer::run(void* stream) const {
  const dk_tensor& dense = staged_ ? staged_.view() : given_;
  if (direction_ == Direction::kIn) return copy_dense(own_, dense, stream);
  copy_dense(dense, own_, stream);
  if (staged_) convert(given_, dense);
}

}  // namespace dk
