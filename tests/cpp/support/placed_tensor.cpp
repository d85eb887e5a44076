#include "support/placed_tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/dtype.h"

namespace dk::test {
namespace {

constexpr int64_t kMostGapElements = int64_t{1} << 24U;

int64_t visible_extent(const Tensor& tensor, int axis) {
  return tensor.shape[axis] + (axis == tensor.hidden_axis ? tensor.hidden : 0);
}

int64_t span_of(const Tensor& tensor) {
  if (tensor.values.empty()) return 0;
  int64_t span = tensor.misalignment + 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    span += (visible_extent(tensor, axis) - 1) * std::abs(tensor.strides[axis]);
  }
  return span;
}

}  // namespace

PlacedTensor::PlacedTensor(const Tensor& tensor, dk_device device)
    : shape_(tensor.shape),
      memory_(device, span_of(tensor) * size_of(tensor.dtype)),
      element_bytes_(size_of(tensor.dtype)),
      packed_(tensor.hidden > 0 || span_of(tensor) > tensor.size() + kMostGapElements),
      image_strides_(tensor.strides) {
  descriptor_ = {
      .data = memory_.data(), .device = device, .dtype = tensor.dtype, .ndim = tensor.rank()};
  int64_t origin = tensor.misalignment;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    descriptor_.shape[axis] = visible_extent(tensor, axis);
    descriptor_.strides[axis] = tensor.strides[axis];
    origin += (descriptor_.shape[axis] - 1) * std::max<int64_t>(-tensor.strides[axis], 0);
  }
  if (tensor.values.empty()) return;
  descriptor_.byte_offset = origin * element_bytes_;
  first_ = origin + tensor.hidden * tensor.strides[tensor.hidden_axis];
  if (!packed_) return;

  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (shape_[axis] > 1 && tensor.strides[axis] != 0) packed_axes_.push_back(axis);
  }
  std::sort(packed_axes_.begin(), packed_axes_.end(),
            [&](int64_t a, int64_t b) { return tensor.strides[a] < tensor.strides[b]; });
  int64_t stride = 1;
  for (const int64_t axis : packed_axes_) {
    image_strides_[axis] = stride;
    stride *= shape_[axis];
  }
}

// Calls `visit(row-major index, byte offset in the image)` with the start of each row.
template <class Visit>
void PlacedTensor::for_each_row(Visit visit) const {
  if (memory_.size() == 0) return;
  const int last = static_cast<int>(shape_.size()) - 1;
  const int64_t width = shape_[last];
  int64_t rows = 1;
  for (int axis = 0; axis < last; ++axis) rows *= shape_[axis];
  for (int64_t row = 0; row < rows; ++row) {
    int64_t start = packed_ ? 0 : first_;
    for (int64_t axis = last - 1, rest = row; axis >= 0; rest /= shape_[axis--]) {
      start += rest % shape_[axis] * image_strides_[axis];
    }
    visit(row * width, start * element_bytes_);
  }
}

void PlacedTensor::transfer(Memory::Direction direction, std::byte* image) const {
  if (!packed_) {
    memory_.copy(direction, image, 0, memory_.size());
    return;
  }
  // The dense inner axes make a run, the next axis repeats it, and each further index is a copy.
  auto axis = packed_axes_.begin();
  int64_t run = 1;
  for (; axis != packed_axes_.end() && descriptor_.strides[*axis] == run; ++axis) {
    run *= shape_[*axis];
  }
  int64_t rows = 1;
  int64_t pitch = 0;
  if (axis != packed_axes_.end()) {
    rows = shape_[*axis];
    pitch = descriptor_.strides[*axis++];
  }
  int64_t copies = 1;
  for (auto outer = axis; outer != packed_axes_.end(); ++outer) copies *= shape_[*outer];
  for (int64_t copy = 0; copy < copies; ++copy) {
    int64_t start = first_;
    int64_t rest = copy;
    for (auto outer = axis; outer != packed_axes_.end(); rest /= shape_[*outer++]) {
      start += rest % shape_[*outer] * descriptor_.strides[*outer];
    }
    memory_.copy(direction, image + copy * rows * run * element_bytes_, start * element_bytes_,
                 run * element_bytes_, rows, pitch * element_bytes_);
  }
}

void PlacedTensor::upload(const Tensor& tensor) {
  image_.resize(packed_ ? tensor.size() * element_bytes_ : memory_.size());
  if (image_.empty()) return;
  memset(image_.data(), kPoison, image_.size());
  for_each_row([&](int64_t i, int64_t at) {
    encode(std::span(tensor.values).subspan(i, shape_.back()), tensor.dtype, &image_[at],
           image_strides_.back());
  });
  transfer(Memory::Direction::kUpload, image_.data());
}

Tensor PlacedTensor::download() {
  std::vector<std::byte> now(image_.size());
  transfer(Memory::Direction::kDownload, now.data());
  Tensor tensor(descriptor_.dtype, shape_);
  const int64_t stride = image_strides_.back();
  const int64_t runs = stride == 1 ? 1 : shape_.back();
  const int64_t run_bytes = (stride == 1 ? shape_.back() : 1) * element_bytes_;
  for_each_row([&](int64_t i, int64_t at) {
    decode(&now[at], stride, tensor.dtype, std::span(tensor.values).subspan(i, shape_.back()));
    for (int64_t run = 0; run < runs; ++run, at += stride * element_bytes_) {
      memcpy(&image_[at], &now[at], run_bytes);
    }
  });
  return tensor;
}

bool PlacedTensor::has_stray_writes() const {
  std::vector<std::byte> now = image_;
  transfer(Memory::Direction::kDownload, now.data());
  return !now.empty() && memcmp(now.data(), image_.data(), now.size()) != 0;
}

}  // namespace dk::test
