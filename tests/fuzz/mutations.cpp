// The ways in which a caller gets a call wrong. Some leave it valid.
#include <algorithm>
#include <limits>
#include <type_traits>

#include "scene.h"

namespace dk::fuzz {
namespace {

void mutate_view(Choices& choose, Tensor& tensor) {
  dk_tensor& view = tensor.view;
  const int64_t axis = choose.below(std::clamp<int32_t>(view.ndim, 1, DK_MAX_DIMS));
  switch (choose.below(9)) {
    case 0:
      view.shape[axis] += choose.among({1, -1});
      break;
    case 1:
      view.shape[axis] = choose.hostile();
      break;
    case 2:
      view.strides[axis] = choose.hostile();
      break;
    case 3:
      view.dtype = choose.flag() ? choose.hostile() : choose.between(DK_FLOAT32, DK_UINT32);
      break;
    case 4:
      view.ndim = choose.flag() ? choose.hostile() : view.ndim + choose.among({1, -1});
      break;
    case 5:
      view.device = {choose.among({0, 3, -1}), choose.among({1, -1, INT32_MAX})};
      break;
    case 6:
      tensor.shift += choose.between(1, 7);
      break;
    case 7:
      tensor.lacks_data = true;
      break;
    default:
      tensor.unreachable = true;
      view.byte_offset = choose.among({INT64_MAX, INT64_MIN, INT64_MAX - 7, -(INT64_MAX / 2 + 1)});
  }
}

void share_memory(Scene& scene, Tensor& tensor) {
  Tensor& other = scene.choose.item_of(scene.tensors);
  const bool is_host = std::any_of(scene.tensors.begin(), scene.tensors.end(),
                                   [&](const Tensor& guest) { return guest.host == &tensor; });
  if (is_host) return;
  const dk_tensor own = tensor.view;
  tensor.alias(other);
  if (tensor.host == nullptr || scene.choose.flag()) return;
  tensor.view = own;
  tensor.shift += 4 * scene.choose.between(-16, 16);
}

void mutate_index(Scene& scene) {
  std::vector<Tensor*> candidates;
  for (Tensor& tensor : scene.tensors) {
    if (tensor.present() && tensor.integer_at) candidates.push_back(&tensor);
  }
  if (candidates.empty()) return;
  Tensor& tensor = *scene.choose.item_of(candidates);
  const int64_t at = scene.choose.below(8);
  const int64_t value = scene.choose.hostile();
  tensor.integer_at = [at, value, before = tensor.integer_at,
                       seen = int64_t{0}](int64_t index) mutable -> std::optional<int64_t> {
    const std::optional<int64_t> original = before(index);
    return original && seen++ == at ? value : original;
  };
}

void mutate_option(Scene& scene) {
  using Limits = std::numeric_limits<double>;
  const auto change = [&]<class T>(T* field) {
    if constexpr (std::is_same_v<T, double>) {
      *field = scene.choose.among({0.0, -1.0, 1.0, 1e30, 1e300, -1e300, Limits::denorm_min(),
                                   Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()});
    } else {
      *field = static_cast<T>(scene.choose.hostile());
    }
  };
  if (!scene.options.empty()) std::visit(change, scene.choose.item_of(scene.options));
}

// Never claims more than the struct has, unless that is more than any struct may have.
void mutate_struct(Choices& choose, std::vector<uint64_t>& words) {
  const size_t bytes = words.size() * 8;
  words[0] = choose.among<size_t>({0, 8, bytes - 8, bytes - 1, 4097, SIZE_MAX});
}

}  // namespace

void mutate(Scene& scene) {
  Choices& choose = scene.choose;
  scene.valid = false;
  const int64_t kind = choose.below(16);
  if (kind < 3) return mutate_index(scene);
  scene.tame = false;
  if (kind < 6) return mutate_option(scene);
  if (kind == 6 && !scene.structs.empty()) {
    return mutate_struct(choose, choose.item_of(scene.structs));
  }
  if (kind == 7 && !scene.toggles.empty()) return choose.item_of(scene.toggles)();
  if (scene.tensors.empty()) return;
  Tensor& tensor = choose.item_of(scene.tensors);
  if (kind < 10 || !tensor.present()) {
    tensor.when(!tensor.present());
  } else if (kind < 12) {
    share_memory(scene, tensor);
  } else {
    mutate_view(choose, tensor);
  }
}

}  // namespace dk::fuzz
