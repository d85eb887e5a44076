// A layer's forward pass: the input projections, the mixer and the output projection.
#include <algorithm>
#include <array>
#include <string>
#include <type_traits>

#include "abi/platforms.h"
#include "abi/status.h"
#include "core/arguments.h"
#include "core/describe.h"
#include "core/dispatch.h"
#include "core/fallback.h"
#include "objects/layer.h"
#include "objects/state.h"
#include "ops/affine_matmul/kernels.h"
#include "ops/mixer/kernels.h"

namespace dk::objects {
namespace {

constexpr int64_t kRowMultiple = 64;  // Elements. Tuned kernels want aligned rows.
// Stands for the workspace while its size is unknown. No tensor lies there, and nothing reads it.
constexpr uintptr_t kNoAddress = uintptr_t{1} << 62U;

// Validates a call of an op, and returns `use(the call, the choice of kernel)` without running it.
template <auto kValidate, class Args, class Use>
auto rehearse(const Op& op, const Args& args, const dk_call& options, Use use) {
  const auto problem = kValidate(args);
  const Call call = {&problem, &args, &options, make_context(options, problem.device)};
  const Rows rows(op);
  return use(call, choose(rows, call));
}

size_t workspace_of(const Call& call, const Choice& choice) {
  return choice.row->workspace_bytes(call);
}

// [B, T, H] as [B T, H].
dk_tensor rows_of(const char* name, dk_tensor tensor) {
  const int64_t batch = tensor.shape[0];
  const int64_t tokens = tensor.shape[1];
  if (batch > 1 && tokens > 1 && tensor.strides[0] != tokens * tensor.strides[1]) {
    fail(DK_ERROR_SHAPE, name, ": expected a stride 0 of T times stride 1, got shape ",
         describe_shape(tensor), " with strides ", describe_list({tensor.strides, 3}));
  }
  tensor.ndim = 2;
  tensor.shape[0] = batch * tokens;
  tensor.shape[1] = tensor.shape[2];
  if (tokens != 1) tensor.strides[0] = tensor.strides[1];
  tensor.strides[1] = tensor.strides[2];
  return tensor;
}

dk_affine_matmul_args product(const Matrix& matrix, const dk_tensor& x, const dk_tensor& y) {
  return {.struct_size = sizeof(dk_affine_matmul_args),
          .x = &x,
          .weight = matrix.weight.get(),
          .scales = matrix.scales.get(),
          .biases = matrix.biases.get(),
          .y = &y,
          .bits = matrix.bits,
          .group_size = matrix.group_size,
          .constant_weights = 1};
}

// The workspace holds the projected rows, the mixer's output, and then the ops' own scratch.
class Pass {
 public:
  Pass(const dk_layer& layer, const dk_state& state, const dk_layer_args& args, const dk_call& call)
      : layer_(layer),
        state_(state),
        sizes_(layer.state_config),
        values_(sizes_.value_heads * sizes_.value_dim),
        scope_(sizes_.device),
        mixer_call_(call) {
    read(args);
    const int64_t pitch = round_up(layer.channels + values_ + 2 * sizes_.value_heads, kRowMultiple);
    check_element_count("x", std::array{x_.shape[0], pitch});
    projected_ = dense_view(nullptr, sizes_.device, x_.dtype, {{x_.shape[0], pitch}});
    mixed_ = dense_view(nullptr, sizes_.device, x_.dtype, {{x_.shape[0], values_}});
    mixed_.byte_offset = aligned_bytes(projected_);
    scratch_offset_ = mixed_.byte_offset + aligned_bytes(mixed_);
    place(reinterpret_cast<void*>(kNoAddress), 0);
  }

  [[nodiscard]] int64_t tokens() const { return tokens_; }

  // WebGPU gathers a call's launches, and drops them all if the call fails.
  [[nodiscard]] bool is_undone_by_failure() const { return sizes_.device.type == DK_DEVICE_WEBGPU; }

  // Also refuses what any of the ops would.
  [[nodiscard]] size_t workspace_bytes() const {
    size_t most = with_mixer([&](const dk_mixer_args& args) {
      return rehearse<mixer::validate>(mixer::op, args, mixer_call_, workspace_of);
    });
    const auto include = [&](const dk_affine_matmul_args& args) {
      most = std::max(most, rehearse<affine_matmul::validate>(affine_matmul::op, args,
                                                              product_call_, workspace_of));
    };
    for_each_input_product(include);
    include(output_product());
    return scratch_offset_ + most;
  }

  void plan_mixer(dk_plan* plan) const {
    check_status(with_mixer(
        [&](const dk_mixer_args& args) { return dk_mixer_plan(&args, &mixer_call_, plan); }));
  }

  void place(void* workspace, size_t bytes) {
    projected_.data = mixed_.data = workspace;
    const bool has_scratch = bytes > scratch_offset_;
    mixer_call_.workspace = has_scratch ? static_cast<char*>(workspace) + scratch_offset_ : nullptr;
    mixer_call_.workspace_bytes = has_scratch ? bytes - scratch_offset_ : 0;
    product_call_ = mixer_call_;
    product_call_.kernel = nullptr;
  }

  // Up to the mixer. If this throws, the state is as it was.
  void advance() const {
    for_each_input_product([&](const dk_affine_matmul_args& args) {
      check_status(dk_affine_matmul(&args, &product_call_));
    });
    settle_output_product();  // Only now: a launch above may have failed, and disabled its kernel.
    check_status(
        with_mixer([&](const dk_mixer_args& args) { return dk_mixer(&args, &mixer_call_); }));
  }

  // It is too late to refuse. If the settled kernel has dropped out, the best that fits the
  // workspace runs by name, which strict mode allows.
  void finish() const {
    const dk_affine_matmul_args args = output_product();
    dk_status status = dk_affine_matmul(&args, &product_call_);
    if (status == DK_OK) return;
    std::string failure = dk_last_error();
    const auto problem = affine_matmul::validate(args);
    const Call call = {&problem, &args, &product_call_, make_context(product_call_, sizes_.device)};
    const Rows rows(affine_matmul::op);
    for (size_t attempt = 0; attempt < rows.size() && has_dropped_out(status); ++attempt) {
      const Row* row = choose_after_failure(rows, call).row;
      if (row == nullptr) break;
      dk_call named = product_call_;
      named.kernel = row->name();
      status = dk_affine_matmul(&args, &named);
      if (status == DK_OK) return;
      failure = dk_last_error();
    }
    if (is_undone_by_failure()) fail(status, "out_proj: ", failure);
    fail(DK_ERROR_INTERNAL, "out_proj failed after the state had advanced: ", failure);
  }

 private:
  static int64_t aligned_bytes(const dk_tensor& matrix) {
    return round_up<int64_t>(matrix.shape[0] * matrix.shape[1] * size_of(matrix.dtype),
                             DK_WORKSPACE_ALIGNMENT);
  }

  static bool has_dropped_out(dk_status status) {
    return status == DK_ERROR_LAUNCH || status == DK_ERROR_FALLBACK || status == DK_ERROR_WORKSPACE;
  }

  // Refuses what the last product would.
  void settle_output_product() const {
    rehearse<affine_matmul::validate>(
        affine_matmul::op, output_product(), product_call_,
        [&](const Call& call, const Choice& choice) {
          const size_t bytes = workspace_of(call, choice);
          if (!workspace_fits(product_call_, bytes)) {
            fail(DK_ERROR_WORKSPACE, "workspace: expected ", scratch_offset_ + bytes,
                 " bytes, now that out_proj falls to ", choice.row->name());
          }
          report_falls(affine_matmul::op, choice);
        });
  }

  void read(const dk_layer_args& args) {
    check_same_heads("state", state_.config, "the layer", sizes_);
    require("x", args.x);
    require("y", args.y);
    const int64_t batch = state_.config.batch;
    Arguments arguments;
    View<4> unused;
    const auto any = {kAnySize, kAnySize, kAnySize, kAnySize};
    arguments.input(unused, "the layer", layer_.a_log.get(), {kFloating, "", {kAnySize}});
    arguments.input(unused, "state", state_.recurrent.get(), {kFloating, "", any});
    arguments.input(unused, "state", state_.history.get(),
                    {kFloating, "", {kAnySize, kAnySize, kAnySize}});
    View<3> x;
    arguments.input(x, "x", args.x, {kFloating, "B, T, H", {batch, kAnySize, layer_.hidden_size}});
    tokens_ = args.x->shape[1];
    arguments.output(unused, "y", args.y,
                     {dtype_of("x", x), "B, T, H", {batch, tokens_, layer_.hidden_size}}, "x");
    x_ = rows_of("x", *args.x);
    y_ = rows_of("y", *args.y);
  }

  template <class Visit>
  void for_each_input_product(Visit visit) const {
    int64_t column = 0;
    for (const Matrix& matrix : layer_.in_proj) {
      const dk_tensor part = slice(projected_, 1, column, matrix.rows());
      visit(product(matrix, x_, part));
      column += matrix.rows();
    }
  }

  [[nodiscard]] dk_affine_matmul_args output_product() const {
    return product(layer_.out_proj, mixed_, y_);
  }

  // A matrix's columns from `first` on, as [B, T, heads] or, with `size`, [B, T, heads, size].
  [[nodiscard]] dk_tensor heads_of(const dk_tensor& matrix, int64_t first, int64_t heads,
                                   int64_t size = 0) const {
    const int64_t pitch = matrix.strides[0];
    return {.data = matrix.data,
            .byte_offset = matrix.byte_offset + first * size_of(matrix.dtype),
            .device = matrix.device,
            .dtype = matrix.dtype,
            .ndim = size == 0 ? 3 : 4,
            .shape = {state_.config.batch, tokens_, heads, size},
            .strides = {tokens_ * pitch, pitch, std::max<int64_t>(size, 1), 1}};
  }

  template <class Use>
  std::invoke_result_t<Use, dk_mixer_args> with_mixer(Use use) const {
    const int64_t heads = sizes_.value_heads;
    const dk_tensor qkv = heads_of(projected_, 0, layer_.channels);
    const dk_tensor z = heads_of(projected_, layer_.channels, heads, sizes_.value_dim);
    const dk_tensor a = heads_of(projected_, layer_.channels + values_, heads);
    const dk_tensor b = heads_of(projected_, layer_.channels + values_ + heads, heads);
    const dk_tensor y = heads_of(mixed_, 0, heads, sizes_.value_dim);
    dk_mixer_args args = {.struct_size = sizeof(args),
                          .qkv = &qkv,
                          .z = &z,
                          .g = &a,
                          .beta = &b,
                          .conv_weight = layer_.conv_weight.get(),
                          .a_log = layer_.a_log.get(),
                          .dt_bias = layer_.dt_bias.get(),
                          .norm_weight = layer_.norm_weight.get(),
                          .y = &y,
                          .qk_eps = &layer_.qk_eps,
                          .eps = &layer_.eps,
                          .decay_form = DK_DECAY_SOFTPLUS,
                          .gate_form = DK_GATE_SIGMOID};
    state_.attach(args);
    return use(args);
  }

  const dk_layer& layer_;
  const dk_state& state_;
  const dk_state_config& sizes_;
  int64_t values_;  // Hv V
  [[maybe_unused]] abi::DeviceScope scope_;
  dk_call mixer_call_;
  dk_call product_call_ = {};
  int64_t tokens_ = 0;
  size_t scratch_offset_ = 0;
  dk_tensor x_, y_, projected_, mixed_;  // A row for each token.
};

}  // namespace
}  // namespace dk::objects

namespace objects = dk::objects;
using dk::required;

dk_status dk_layer_forward(const dk_layer* layer, dk_state* state, const dk_layer_args* args,
                           const dk_call* call) {
  return dk::abi::guard("layer_forward", [&] {
    dk_call options = dk::read_call(call);
    objects::Pass pass(required("layer", layer), required("state", state),
                       dk::read_struct("args", args), options);
    const int64_t offset = state->offset_after(pass.tokens());
    const size_t bytes = pass.workspace_bytes();
    const dk::Block borrowed =
        options.workspace == nullptr ? state->lend_workspace(bytes, options) : dk::Block();
    if (!dk::workspace_fits(options, bytes)) {
      dk::fail(DK_ERROR_WORKSPACE, "workspace: expected ", bytes, " bytes aligned to ",
               int{DK_WORKSPACE_ALIGNMENT}, ", got ", options.workspace_bytes, " bytes at ",
               options.workspace);
    }
    pass.place(options.workspace, options.workspace_bytes);
    pass.advance();
    if (!pass.is_undone_by_failure()) state->offset = offset;
    pass.finish();
    state->offset = offset;
  });
}

dk_status dk_layer_forward_plan(const dk_layer* layer, const dk_state* state,
                                const dk_layer_args* args, const dk_call* call, dk_plan* plan) {
  return dk::abi::guard("layer_forward", [&] {
    const objects::Pass pass(required("layer", layer), required("state", state),
                             dk::read_struct("args", args), dk::read_call(call));
    const size_t bytes = pass.workspace_bytes();
    pass.plan_mixer(plan);
    plan->workspace_bytes = bytes;
  });
}
