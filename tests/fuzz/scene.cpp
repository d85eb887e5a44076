#include "scene.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/dtype.h"

namespace dk::fuzz {

void Tensor::alias(Tensor& other) {
  Tensor& root = other.host != nullptr ? *other.host : other;
  if (&root == this) return;
  view = other.view;
  host = &root;
  shift = other.host != nullptr ? other.shift : 0;
}

Scene::Scene(Choices& choices)
    : choose(choices),
      dtype(choose.among<dk_dtype>({DK_FLOAT32, DK_BFLOAT16, DK_FLOAT32, DK_FLOAT16, DK_FLOAT64})),
      extreme(choose.one_in(8)),
      wild(choose.one_in(8)),
      dense_(!choose.flag()),
      budget_(int64_t{1} << (choose.one_in(16) ? choose.between(16, 19) : choose.between(9, 15))) {}

int64_t Scene::spend(int64_t size) {
  if (extreme && choose.one_in(3)) return choose.huge();
  size = std::min(size, budget_);
  budget_ /= size;
  return size;
}

int64_t Scene::size() {
  const int64_t kind = choose.below(8);
  if (kind < 2) return spend(choose.between(1, 9));
  if (kind < 4) return spend(4 * choose.between(1, 12));
  if (kind < 5) return spend(choose.between(1, 200));
  const int64_t power = int64_t{1} << choose.between(3, kind < 7 ? 7 : 13);
  return spend(power + choose.among({0, 0, 0, -1, 1, 4}));
}

int64_t Scene::few(int64_t most) { return spend(choose.between(1, most)); }

dk_dtype Scene::any_dtype() {
  if (choose.one_in(6)) return choose.between(DK_FLOAT32, DK_FLOAT64);
  return choose.flag() ? DK_FLOAT32 : dtype;
}

void Scene::lay_out(Tensor& tensor) {
  dk_tensor& view = tensor.view;
  const bool dense = dense_ || !choose.flag();
  Integers order(view.ndim);  // Outermost first.
  std::iota(order.begin(), order.end(), 0);
  for (int swaps = dense ? 0 : choose.below(3); swaps > 0; --swaps) {
    int64_t& first = choose.item_of(order);
    std::swap(first, choose.item_of(order));
  }
  int64_t stride = 1;
  for (int i = view.ndim; i-- > 0;) {
    const int64_t axis = order[i];
    const int64_t kind = dense ? 0 : choose.below(10);
    if (kind == 5) stride += choose.between(1, 4);
    view.strides[axis] = kind == 6 ? -stride : stride;
    if (kind == 7 && !tensor.written && !tensor.inspected) view.strides[axis] = 0;
    if (kind >= 8 && view.shape[axis] <= 1) view.strides[axis] = choose.hostile();
    stride *= std::max<int64_t>(view.shape[axis], 1);
  }
  if (dense) return;
  tensor.shift = choose.below(4) * size_of(view.dtype);
  view.byte_offset = choose.among<int64_t>({0, 0, 3, -64, int64_t{1} << 33});
}

Tensor& Scene::add(Field field, const Integers& shape, dk_dtype type, Tensor role) {
  Tensor& tensor = tensors.emplace_back(std::move(role));
  tensor.field = &field;
  tensor.view.dtype = type != 0 ? type : any_dtype();
  tensor.view.ndim = shape.size();
  std::copy(shape.begin(), shape.end(), tensor.view.shape);
  lay_out(tensor);
  return tensor.when(true);
}

Tensor& Scene::input(Field field, const Integers& shape, dk_dtype type) {
  return add(field, shape, type, {});
}

Tensor& Scene::output(Field field, const Integers& shape, dk_dtype type) {
  return add(field, shape, type, {.written = true, .has_values = false});
}

Tensor& Scene::indices(Field field, const Integers& shape, const Integers& values) {
  const bool narrow = std::all_of(values.begin(), values.end(),
                                  [](int64_t value) { return value == int32_t(value); });
  const auto value_at = [values](int64_t i) {
    return values.empty() ? 0 : values[i % values.size()];
  };
  return add(field, shape, narrow && choose.flag() ? DK_INT32 : DK_INT64,
             {.inspected = true, .integer_at = value_at});
}

Tensor& Scene::gradient(Field field, Field source, dk_dtype type) {
  return output(field, of(source).shape(), type).when(source != nullptr);
}

Tensor& Scene::optional_gradient(Field field, Field source) {
  return gradient(field, source).when(source != nullptr && !choose.one_in(4));
}

Tensor& Scene::of(Field field) {
  return *std::find_if(tensors.begin(), tensors.end(),
                       [&](const Tensor& tensor) { return tensor.field == &field; });
}

void Scene::number(const double*& field, double value, bool present) {
  double& kept = numbers_.emplace_back();
  option(kept, value);
  link(field, kept, present);
}

double unit_scale(int64_t size) {
  return std::ldexp(1.0, -static_cast<int>(std::bit_width<uint64_t>(size - 1) + 1) / 2);
}

}  // namespace dk::fuzz
