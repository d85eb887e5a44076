#include "buffers.h"

#include <algorithm>
#include <cstring>

#include "core/view.h"

namespace dk::fuzz {
namespace {

constexpr int64_t kMostElements = 1 << 21;

// The bytes [begin, end) of a view, counted from its first element.
struct Reach {
  int64_t begin = 0;
  int64_t end = 0;
  bool too_large = false;
};

bool has_elements(const dk_tensor& view) {
  return view.ndim >= 0 && view.ndim <= DK_MAX_DIMS &&
         std::all_of(view.shape, view.shape + view.ndim, [](int64_t size) { return size > 0; });
}

// Even an empty tensor is too large if its other sizes are, as kernels may loop over them.
Reach reach_of(const dk_tensor& view) {
  Reach reach = {.end = size_of(view.dtype)};
  int64_t count = 1;
  for (int axis = 0; axis < std::min<int>(view.ndim, DK_MAX_DIMS); ++axis) {
    const int64_t size = view.shape[axis];
    const int64_t stride = view.strides[axis];
    if (size <= 1) continue;
    if (size > kMostElements / count || stride > 4 * kMostElements / size ||
        stride < -4 * kMostElements / size) {
      return {.too_large = true};
    }
    count *= size;
    (stride < 0 ? reach.begin : reach.end) += stride * (size - 1) * size_of(view.dtype);
  }
  return has_elements(view) ? reach : Reach{};
}

// Calls `visit(address)` for each element, in row-major order.
template <class Visit>
void for_each_element(const dk_tensor& view, Visit visit) {
  if (!has_elements(view) || view.data == nullptr) return;
  const int64_t element = size_of(view.dtype);
  auto* address = static_cast<std::byte*>(view.data) + view.byte_offset;
  int64_t index[DK_MAX_DIMS] = {};
  for (int axis = 0; axis >= 0;) {
    visit(address);
    for (axis = view.ndim - 1; axis >= 0 && ++index[axis] == view.shape[axis]; --axis) {
      address -= (index[axis] - 1) * view.strides[axis] * element;
      index[axis] = 0;
    }
    if (axis >= 0) address += view.strides[axis] * element;
  }
}

bool is_floating(dk_dtype dtype) { return dtype >= DK_FLOAT32 && dtype <= DK_FLOAT64; }

void fill(const Tensor& tensor, bool wild, Random& random) {
  const dk_dtype dtype = tensor.view.dtype;
  int64_t index = 0;
  for_each_element(tensor.view, [&](std::byte* address) {
    const std::optional<int64_t> given =
        tensor.integer_at ? tensor.integer_at(index++) : std::nullopt;
    uint64_t bits = given ? *given : random.next();
    if (is_floating(dtype) && (given || !wild)) {
      const int sign = tensor.both_signs && bits >> 63U != 0 ? -1 : 1;
      const double tame = sign * tensor.scale * static_cast<double>(32 + bits % 96) / 128;
      alignas(double) std::byte encoded[sizeof(double)] = {};
      View<1>{encoded, dtype}.store(0, given ? static_cast<double>(*given) : tame);
      std::memcpy(&bits, encoded, sizeof(bits));
    }
    std::memcpy(address, &bits, size_of(dtype));
  });
}

}  // namespace

Memory::Memory(Scene& scene) {
  for (const Tensor& root : scene.tensors) {
    std::vector<Tensor*> group;
    for (Tensor& tensor : scene.tensors) {
      const Tensor* host = tensor.host != nullptr ? tensor.host : &tensor;
      if (tensor.present() && host == &root) group.push_back(&tensor);
    }
    if (!group.empty()) place(group);
  }
  Random random(scene.choose.below(256));
  for (const Tensor& tensor : scene.tensors) {
    if (!tensor.present() || tensor.unreachable) continue;
    if (tensor.has_values && (complete_ || tensor.inspected)) fill(tensor, scene.wild, random);
    if (tensor.written) outputs_.push_back(tensor);
  }
}

void Memory::place(const std::vector<Tensor*>& group) {
  const auto first_of = [](const Tensor* tensor) { return tensor->host ? tensor->shift : 0; };
  Reach all = {INT64_MAX, INT64_MIN};
  for (const Tensor* tensor : group) {
    const Reach reach = reach_of(tensor->view);
    all = {std::min(all.begin, first_of(tensor) + reach.begin),
           std::max(all.end, first_of(tensor) + reach.end),
           all.too_large || reach.too_large || tensor->unreachable};
  }
  uintptr_t origin = absent_ += uintptr_t{1} << 58U;
  if (!all.too_large) {
    const int64_t lead = (group[0]->host != nullptr ? group[0]->host : group[0])->shift;
    // The origin keeps its alignment even if a guest of a smaller dtype comes first.
    const int64_t before = group.size() > 1 ? round_up<int64_t>(-all.begin, 8) : -all.begin;
    buffers_.emplace_back(owned_.emplace_back(lead + before + all.end, std::byte{0xff}));
    origin = reinterpret_cast<uintptr_t>(buffers_.back().data()) + lead + before;
  }
  for (Tensor* tensor : group) {
    const int64_t offset = tensor->unreachable ? 0 : tensor->view.byte_offset;
    const bool null = tensor->lacks_data || (!all.too_large && all.begin == all.end);
    tensor->view.data =
        null ? nullptr : reinterpret_cast<void*>(origin + first_of(tensor) - offset);
    tensor->unreachable = all.too_large;
    complete_ = complete_ && !all.too_large;
    plannable_ = plannable_ && !(all.too_large && tensor->inspected);
  }
}

void Memory::adopt(const dk_state& state) {
  dk_tensor views[2];
  dk_state_get_tensors(&state, &views[0], &views[1]);
  for (const dk_tensor& view : views) {
    const Reach reach = reach_of(view);
    complete_ = complete_ && !reach.too_large;
    buffers_.emplace_back(static_cast<std::byte*>(view.data) + view.byte_offset, reach.end);
    outputs_.push_back({.view = view, .written = true});
  }
}

Snapshot Memory::save() const {
  Snapshot snapshot;
  for (const auto buffer : buffers_) snapshot.emplace_back(buffer.begin(), buffer.end());
  return snapshot;
}

void Memory::restore(const Snapshot& snapshot) const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    std::copy(snapshot[i].begin(), snapshot[i].end(), buffers_[i].begin());
  }
}

bool Memory::only_outputs_differ(const Snapshot& snapshot) const {
  Snapshot expected = snapshot;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    for (const Tensor& output : outputs_) {
      const dk_tensor& view = output.view;
      const auto offset_of = [&](const void* address) {
        return reinterpret_cast<uintptr_t>(address) -
               reinterpret_cast<uintptr_t>(buffers_[i].data());
      };
      if (offset_of(view.data) + view.byte_offset >= buffers_[i].size()) continue;
      for_each_element(view, [&](const std::byte* address) {
        std::memcpy(&expected[i][offset_of(address)], address, size_of(view.dtype));
      });
    }
  }
  return expected == save();
}

std::vector<double> values_of(const dk_tensor& view) {
  std::vector<double> values;
  for_each_element(view, [&](std::byte* address) {
    const View<1> element = {address, view.dtype};
    values.push_back(is_floating(view.dtype) ? element.load<double>(0)
                                             : static_cast<double>(element.load_integer(0)));
  });
  return values;
}

}  // namespace dk::fuzz
