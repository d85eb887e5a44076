// What lies behind a dk_layer.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "deltakern/layer.h"
#include "platform/array.h"

namespace dk::objects {

// One projection, or several of one format stacked, which then take one launch.
struct Matrix {
  Array weight, scales, biases;
  int32_t bits = 0;
  int32_t group_size = 0;

  [[nodiscard]] int64_t rows() const { return weight.view().shape[0]; }
};

// One projection's rows of a Matrix, as a caller sees them. It points into itself.
struct ProjectionView {
  ProjectionView() = default;
  ProjectionView(const ProjectionView&) = delete;
  ProjectionView& operator=(const ProjectionView&) = delete;

  void show(const Matrix& matrix, int64_t first, int64_t rows);

  dk_tensor weight = {}, scales = {}, biases = {};
  dk_projection projection = {};
};

}  // namespace dk::objects

struct dk_layer {  // NOLINT(readability-identifier-naming)
  // Errors name a tensor as checkpoints do, after `prefix`.
  dk_layer(const dk_layer_config& given, const dk_layer_weights& weights,
           const std::string& prefix);

  dk_state_config state_config;
  int64_t hidden_size;
  int64_t channels;
  double qk_eps;
  double eps;
  std::vector<dk::objects::Matrix> in_proj;  // Their rows are qkv, z, a and b.
  dk::objects::Matrix out_proj;
  std::array<dk::objects::ProjectionView, 5> views;  // In the order of dk_layer_weights.
  dk::Array conv_weight, a_log, dt_bias, norm_weight;
};
