// Builds a layer from its tensors.
#include "objects/layer.h"

#include <array>
#include <span>

#include "abi/status.h"
#include "core/arguments.h"
#include "core/describe.h"
#include "core/numbers.h"
#include "objects/state.h"
#include "ops/affine_matmul/problem.h"

namespace dk::objects {
namespace {

Array array_for(dk_device device, dk_dtype dtype, std::span<const int64_t> shape) {
  return {device, device.type != DK_DEVICE_CPU && dtype == DK_FLOAT64 ? DK_FLOAT32 : dtype, shape};
}

void copy_in(const std::string& name, const dk_tensor& given, const dk_tensor& own) {
  Transfer(name.c_str(), given, Transfer::Direction::kIn, own).run(nullptr);
}

Array own(dk_device device, const std::string& name, const dk_tensor* given,
          const Expected& expected) {
  require(name.c_str(), given);
  View<2> unused;
  Arguments().input(unused, name.c_str(), given, expected);
  Array array = array_for(device, given->dtype, shape_of(*given));
  copy_in(name, *given, array.view());
  return array;
}

// [C, 1, W] and [C, W, 1] as [C, W].
dk_tensor taps_of(const std::string& name, const dk_tensor* given, int64_t channels,
                  int64_t width) {
  require(name.c_str(), given);
  dk_tensor taps = *given;
  if (taps.ndim != 3) return taps;
  const int axis = taps.shape[1] == 1 ? 2 : 1;
  if (taps.shape[0] != channels || taps.shape[axis] != width || taps.shape[3 - axis] != 1) {
    fail(DK_ERROR_SHAPE, name, ": expected shape [C, 1, W] or [C, W, 1] with C = ", channels,
         " and W = ", width, ", got ", describe_shape(taps));
  }
  taps.ndim = 2;
  taps.shape[1] = taps.shape[axis];
  taps.strides[1] = taps.strides[axis];
  return taps;
}

// A caller's projection, checked.
struct Part : dk_projection {
  Part(const std::string& module, const dk_projection* given, int64_t rows, int64_t columns)
      : dk_projection(read_struct(module.c_str(), given)), name(module) {
    require((name + ".weight").c_str(), weight);
    if (weight->ndim != 2 || weight->shape[0] != rows) {
      fail(DK_ERROR_SHAPE, name, ".weight: expected a matrix of ", rows, " rows, got shape ",
           describe_shape(*weight));
    }
    if (bits != 0 && group_size > 0 && columns % group_size != 0) {
      fail(DK_ERROR_SHAPE, name, ".weight: expected a group_size that divides its ", columns,
           " columns, got ", group_size);
    }
    const dk_tensor x = dense_view(nullptr, weight->device, DK_FLOAT32, {{0, columns}});
    const dk_tensor y = dense_view(nullptr, weight->device, DK_FLOAT32, {{0, rows}});
    try {
      affine_matmul::validate({0, &x, weight, scales, biases, &y, bits, group_size});
    } catch (const Error& error) {
      fail(error.status(), name, ".", error.what());
    }
  }

  [[nodiscard]] bool stacks_on(const Part& other) const {
    return bits == other.bits && group_size == other.group_size &&
           weight->dtype == other.weight->dtype &&
           (bits == 0 || scales->dtype == other.scales->dtype);
  }

  std::string name;
};

Array stack(dk_device device, std::span<const Part> parts, const dk_tensor* dk_projection::*field,
            const char* suffix) {
  const dk_tensor* first = parts[0].*field;
  if (first == nullptr) return {};
  std::array shape = {int64_t{0}, first->shape[1]};
  for (const Part& part : parts) shape[0] += (part.*field)->shape[0];
  Array array = array_for(device, first->dtype, shape);
  int64_t row = 0;
  for (const Part& part : parts) {
    const dk_tensor& given = *(part.*field);
    copy_in(part.name + suffix, given, slice(array.view(), 0, row, given.shape[0]));
    row += given.shape[0];
  }
  return array;
}

Matrix matrix_of(dk_device device, std::span<const Part> parts) {
  return {stack(device, parts, &dk_projection::weight, ".weight"),
          stack(device, parts, &dk_projection::scales, ".scales"),
          stack(device, parts, &dk_projection::biases, ".biases"), parts[0].bits,
          parts[0].group_size};
}

}  // namespace

void ProjectionView::show(const Matrix& matrix, int64_t first, int64_t rows) {
  const auto part = [&](const Array& array, dk_tensor& view) -> const dk_tensor* {
    if (!array) return nullptr;
    view = slice(array.view(), 0, first, rows);
    return &view;
  };
  projection = {sizeof(projection),
                part(matrix.weight, weight),
                part(matrix.scales, scales),
                part(matrix.biases, biases),
                matrix.bits,
                matrix.group_size};
}

}  // namespace dk::objects

namespace objects = dk::objects;
using dk::required;
using dk::abi::guard;

dk_layer::dk_layer(const dk_layer_config& given, const dk_layer_weights& weights,
                   const std::string& prefix)
    : state_config{sizeof(dk_state_config), 1,
                   given.key_heads,         given.value_heads,
                   given.key_dim,           given.value_dim,
                   given.conv_width,        dk::usable_device("device", given.device)},
      hidden_size(given.hidden_size),
      channels(objects::checked_channels(state_config)),
      qk_eps(dk::read_eps("qk_eps", given.qk_eps)),
      eps(dk::read_eps("eps", given.eps)) {
  using dk::kFloating;
  using objects::own;
  if (hidden_size < 1) {
    dk::fail(DK_ERROR_SHAPE, "config.hidden_size: expected 1 or more, got ", hidden_size);
  }
  dk::check_element_count("config", std::array{channels, hidden_size});
  const dk_device device = state_config.device;
  const int64_t heads = given.value_heads;
  const int64_t values = heads * given.value_dim;
  const objects::Part in[] = {{prefix + "in_proj_qkv", weights.in_proj_qkv, channels, hidden_size},
                              {prefix + "in_proj_z", weights.in_proj_z, values, hidden_size},
                              {prefix + "in_proj_a", weights.in_proj_a, heads, hidden_size},
                              {prefix + "in_proj_b", weights.in_proj_b, heads, hidden_size}};
  const objects::Part out[] = {{prefix + "out_proj", weights.out_proj, hidden_size, values}};

  const std::string conv = prefix + "conv1d.weight";
  const dk_tensor taps = objects::taps_of(conv, weights.conv_weight, channels, given.conv_width);
  conv_weight = own(device, conv, &taps, {kFloating, "C, W", {channels, given.conv_width}});
  a_log = own(device, prefix + "A_log", weights.a_log, {kFloating, "Hv", {heads}});
  dt_bias = own(device, prefix + "dt_bias", weights.dt_bias, {kFloating, "Hv", {heads}});
  norm_weight =
      own(device, prefix + "norm.weight", weights.norm_weight, {kFloating, "V", {given.value_dim}});
  size_t shown = 0;
  for (std::span<const objects::Part> rest = in; !rest.empty();) {
    size_t count = 1;
    while (count < rest.size() && rest[count].stacks_on(rest[0])) ++count;
    in_proj.push_back(objects::matrix_of(device, rest.first(count)));
    for (int64_t row = 0; const objects::Part& part : rest.first(count)) {
      views.at(shown++).show(in_proj.back(), row, part.weight->shape[0]);
      row += part.weight->shape[0];
    }
    rest = rest.subspan(count);
  }
  out_proj = objects::matrix_of(device, out);
  views.back().show(out_proj, 0, hidden_size);
  state_config.dtype = (in_proj[0].bits == 0 ? in_proj[0].weight : in_proj[0].scales).view().dtype;
  dk::synchronize(device, nullptr);  // The weights are constant from here on.
}

dk_status dk_layer_create(const dk_layer_config* config, const dk_layer_weights* weights,
                          dk_layer** layer) {
  return guard("layer_create", [&] {
    dk_layer*& out = required("layer", layer);
    out = new dk_layer(dk::read_struct("config", config), dk::read_struct("weights", weights), "");
  });
}

void dk_layer_destroy(dk_layer* layer) { delete layer; }

dk_status dk_layer_get_config(const dk_layer* layer, dk_layer_config* config) {
  return guard("layer_get_config", [&] {
    dk::check_struct("config", config);
    const dk_state_config& sizes = required("layer", layer).state_config;
    dk::write_struct({0, layer->hidden_size, sizes.key_heads, sizes.value_heads, sizes.key_dim,
                      sizes.value_dim, sizes.conv_width, &layer->qk_eps, &layer->eps, sizes.device},
                     config);
  });
}

dk_status dk_layer_get_weights(const dk_layer* layer, dk_layer_weights* weights) {
  return guard("layer_get_weights", [&] {
    dk::check_struct("weights", weights);
    const auto& views = required("layer", layer).views;
    dk::write_struct({0, &views[0].projection, &views[1].projection, &views[2].projection,
                      &views[3].projection, &views[4].projection, layer->conv_weight.get(),
                      layer->a_log.get(), layer->dt_bias.get(), layer->norm_weight.get()},
                     weights);
  });
}

dk_status dk_layer_get_state_config(const dk_layer* layer, dk_state_config* config) {
  return guard("layer_get_state_config", [&] {
    dk::check_struct("config", config);
    dk::write_struct(required("layer", layer).state_config, config);
  });
}
