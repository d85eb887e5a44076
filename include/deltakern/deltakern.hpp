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

// A dk_plan that owns its strings.
struct Plan {
  explicit Plan(const dk_plan& plan)
      : kernel(plan.kernel), workspace_bytes(plan.workspace_bytes), declined(plan.declined) {}

  std::string kernel;
  size_t workspace_bytes;
  std::string declined;
};

// `run(args, call)` and `plan(args, call)` take the argument struct of any op.
#define DK_WRAP_OP(op)                                                             \
  inline void run(const op##_args& args, const dk_call& call = make<dk_call>()) {  \
    check(op(&args, &call));                                                       \
  }                                                                                \
  inline Plan plan(const op##_args& args, const dk_call& call = make<dk_call>()) { \
    auto result = make<dk_plan>();                                                 \
    check(op##_plan(&args, &call, &result));                                       \
    return Plan(result);                                                           \
  }

DK_WRAP_OP(dk_delta_rule)
DK_WRAP_OP(dk_delta_rule_backward)
DK_WRAP_OP(dk_delta_rule_summary)
DK_WRAP_OP(dk_causal_conv)
DK_WRAP_OP(dk_causal_conv_backward)
DK_WRAP_OP(dk_gated_norm)
DK_WRAP_OP(dk_gated_norm_backward)
DK_WRAP_OP(dk_affine_matmul)
DK_WRAP_OP(dk_linear_attention)
DK_WRAP_OP(dk_linear_attention_backward)
DK_WRAP_OP(dk_mixer)
DK_WRAP_OP(dk_mixer_commit)
DK_WRAP_OP(dk_block_centroids)
DK_WRAP_OP(dk_block_centroids_backward)
DK_WRAP_OP(dk_block_topk)
DK_WRAP_OP(dk_superposition)
DK_WRAP_OP(dk_superposition_backward)
#undef DK_WRAP_OP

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
