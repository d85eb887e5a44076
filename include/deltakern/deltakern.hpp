// A thin C++17 layer over deltakern.h: exceptions for statuses, and scopes for what must be undone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "deltakern/deltakern.h"

namespace deltakern {

class Error : public std::runtime_error {
 public:
  Error(dk_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] dk_status status() const { return status_; }

 private:
  dk_status status_;
};

inline void check(dk_status status) {
  if (status != DK_OK) throw Error(status, dk_last_error());
}

// An ABI struct with its size set and every other field at its default: `make<dk_call>()`.
template <class Struct>
Struct make() {
  Struct value = {};
  value.struct_size = sizeof(Struct);
  return value;
}

// A view of `data`, dense and row-major unless `strides` are given.
inline dk_tensor tensor(const void* data, dk_dtype dtype, const std::vector<int64_t>& shape,
                        dk_device device = {}, const std::vector<int64_t>& strides = {}) {
  if (shape.size() > DK_MAX_DIMS) {
    throw Error(DK_ERROR_SHAPE, "tensor: shape: expected at most " + std::to_string(DK_MAX_DIMS) +
                                    " axes, got " + std::to_string(shape.size()));
  }
  if (!strides.empty() && strides.size() != shape.size()) {
    throw Error(DK_ERROR_SHAPE, "tensor: strides: expected " + std::to_string(shape.size()) +
                                    " of them, got " + std::to_string(strides.size()));
  }
  dk_tensor view = {};
  view.data = const_cast<void*>(data);  // Only outputs are written through it.
  view.device = device;
  view.dtype = dtype;
  view.ndim = static_cast<int32_t>(shape.size());
  uint64_t dense = 1;  // May wrap; an op then refuses the shape.
  for (size_t axis = shape.size(); axis-- > 0;) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = strides.empty() ? static_cast<int64_t>(dense) : strides[axis];
    dense *= static_cast<uint64_t>(shape[axis]);
  }
  return view;
}

inline void run(const dk_delta_rule_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_delta_rule(&args, &call));
}

inline void run(const dk_delta_rule_backward_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_delta_rule_backward(&args, &call));
}

inline void run(const dk_delta_rule_summary_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_delta_rule_summary(&args, &call));
}

inline void run(const dk_causal_conv_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_causal_conv(&args, &call));
}

inline void run(const dk_causal_conv_backward_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_causal_conv_backward(&args, &call));
}

inline void run(const dk_gated_norm_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_gated_norm(&args, &call));
}

inline void run(const dk_gated_norm_backward_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_gated_norm_backward(&args, &call));
}

inline void run(const dk_affine_matmul_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_affine_matmul(&args, &call));
}

inline void run(const dk_linear_attention_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_linear_attention(&args, &call));
}

inline void run(const dk_linear_attention_backward_args& args,
                const dk_call& call = make<dk_call>()) {
  check(dk_linear_attention_backward(&args, &call));
}

inline void run(const dk_mixer_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_mixer(&args, &call));
}

inline void run(const dk_mixer_commit_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_mixer_commit(&args, &call));
}

inline void run(const dk_block_centroids_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_block_centroids(&args, &call));
}

inline void run(const dk_block_centroids_backward_args& args,
                const dk_call& call = make<dk_call>()) {
  check(dk_block_centroids_backward(&args, &call));
}

inline void run(const dk_block_topk_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_block_topk(&args, &call));
}

inline void run(const dk_superposition_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_superposition(&args, &call));
}

inline void run(const dk_superposition_backward_args& args, const dk_call& call = make<dk_call>()) {
  check(dk_superposition_backward(&args, &call));
}

// A dk_plan that owns its strings.
struct Plan {
  explicit Plan(const dk_plan& plan)
      : kernel(plan.kernel), workspace_bytes(plan.workspace_bytes), declined(plan.declined) {}

  std::string kernel;
  size_t workspace_bytes;
  std::string declined;
};

inline Plan plan(const dk_delta_rule_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_delta_rule_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_delta_rule_backward_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_delta_rule_backward_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_delta_rule_summary_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_delta_rule_summary_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_causal_conv_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_causal_conv_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_causal_conv_backward_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_causal_conv_backward_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_gated_norm_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_gated_norm_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_gated_norm_backward_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_gated_norm_backward_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_affine_matmul_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_affine_matmul_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_linear_attention_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_linear_attention_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_linear_attention_backward_args& args,
                 const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_linear_attention_backward_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_mixer_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_mixer_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_mixer_commit_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_mixer_commit_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_block_centroids_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_block_centroids_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_block_centroids_backward_args& args,
                 const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_block_centroids_backward_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_block_topk_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_block_topk_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_superposition_args& args, const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_superposition_plan(&args, &call, &result));
  return Plan(result);
}

inline Plan plan(const dk_superposition_backward_args& args,
                 const dk_call& call = make<dk_call>()) {
  auto result = make<dk_plan>();
  check(dk_superposition_backward_plan(&args, &call, &result));
  return Plan(result);
}

inline std::vector<dk_backend_info> backends() {
  std::vector<dk_backend_info> infos(dk_backend_count(), make<dk_backend_info>());
  for (size_t i = 0; i < infos.size(); ++i) check(dk_get_backend_info(i, &infos[i]));
  return infos;
}

inline std::vector<dk_kernel_info> kernels() {
  std::vector<dk_kernel_info> infos;
  // Not up to dk_kernel_count(): another thread may unregister a kernel meanwhile.
  for (auto info = make<dk_kernel_info>(); dk_get_kernel_info(infos.size(), &info) == DK_OK;) {
    infos.push_back(info);
  }
  return infos;
}

// Requests a back end for the whole process, and the previous one again when destroyed.
class ScopedBackend {
 public:
  explicit ScopedBackend(const char* name) {
    // Stays NULL, which returns to DELTAKERN_BACKEND, if that variable names no back end.
    dk_get_backend(&previous_);
    check(dk_set_backend(name));
  }
  ~ScopedBackend() { dk_set_backend(previous_); }
  ScopedBackend(const ScopedBackend&) = delete;
  ScopedBackend& operator=(const ScopedBackend&) = delete;

 private:
  const char* previous_ = nullptr;
};

// Keeps an outside kernel registered until destroyed.
class Registration {
 public:
  explicit Registration(const dk_kernel& kernel)
      : op_(kernel.op != nullptr ? kernel.op : ""),
        name_(kernel.name != nullptr ? kernel.name : "") {
    check(dk_register_kernel(&kernel));
  }
  Registration(Registration&& other) noexcept
      : op_(std::move(other.op_)), name_(std::exchange(other.name_, {})) {}
  Registration& operator=(Registration&& other) noexcept {
    op_.swap(other.op_);
    name_.swap(other.name_);
    return *this;
  }
  ~Registration() {
    if (!name_.empty()) dk_unregister_kernel(op_.c_str(), name_.c_str());
  }

 private:
  std::string op_;
  std::string name_;
};

}  // namespace deltakern
