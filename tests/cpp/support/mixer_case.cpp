#include "support/mixer_case.h"

#include <cmath>
#include <list>
#include <stdexcept>

#include "core/dtype.h"
#include "core/error.h"
#include "deltakern/causal_conv.h"
#include "support/allocations.h"
#include "support/cuda.h"

namespace dk::test {
namespace {

constexpr double kScale = 0.7;
constexpr double kQkEps = 0.05;
constexpr double kEps = 0.01;
constexpr double kMixerLowerBound = -3;

Tensor normal(dk_dtype dtype, const Integers& shape, Random& random, double size, double mean = 0) {
  Tensor tensor(dtype, shape);
  tensor.generate([&](int64_t) { return mean + size * random.normal(); });
  return tensor;
}

const double* constant(const MixerCase& spec, const double& value) {
  return spec.other_constants ? &value : nullptr;
}
double weight_shift(const MixerCase& spec) {
  return spec.other_constants && spec.norm_weight ? 1 : 0;
}
double lower_bound(const MixerCase& spec) {
  return spec.decay_form == DK_DECAY_BOUNDED ? kMixerLowerBound : 0;
}

void require_ok(dk_status status) {
  if (status != DK_OK) throw std::runtime_error(dk_last_error());
}

// A call's tensors on a device.
class Placement {
 public:
  explicit Placement(dk_device device) : device_(device) {}

  const dk_tensor* input(const char* name, const Tensor& tensor) {
    return output(name, tensor, nullptr);
  }

  // finish() reads it back into `result`.
  const dk_tensor* output(const char* name, const Tensor& tensor, Tensor* result) {
    if (!tensor) return nullptr;
    Item& item = items_.emplace_back(name, tensor, result, device_);
    item.placed.upload(tensor);
    return item.placed.descriptor();
  }

  void upload_indices(bool as_zeros) {
    for (Item& item : items_) {
      if (is_floating(item.source->dtype)) continue;
      Tensor values = *item.source;
      if (as_zeros) values.fill(0);
      item.placed.upload(values);
    }
    synchronize(device_);
  }

  // Returns the names of the tensors with stray writes.
  std::string finish() {
    synchronize(device_);
    std::string strays;
    for (Item& item : items_) {
      if (item.result != nullptr) item.result->values = item.placed.download().values;
      if (item.placed.has_stray_writes()) strays.append(" ").append(item.name);
    }
    return strays;
  }

 private:
  struct Item {
    Item(const char* label, const Tensor& tensor, Tensor* out, dk_device device)
        : name(label), source(&tensor), result(out), placed(tensor, device) {}

    const char* name;
    const Tensor* source;
    Tensor* result;
    PlacedTensor placed;
  };

  dk_device device_;
  std::list<Item> items_;
};

dk_status run_in_graph([[maybe_unused]] const Entry& entry, [[maybe_unused]] dk_call options,
                       [[maybe_unused]] Placement& placement) {
#ifdef DK_WITH_CUDA
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  DK_TEST_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  options.stream = stream;
  placement.upload_indices(/*as_zeros=*/true);
  DK_TEST_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  const dk_status status = entry(&options, nullptr);
  DK_TEST_CUDA(cudaStreamEndCapture(stream, &graph));
  DK_TEST_CUDA(cudaGraphInstantiate(&replay, graph, 0));
  placement.upload_indices(/*as_zeros=*/false);
  DK_TEST_CUDA(cudaGraphLaunch(replay, stream));
  DK_TEST_CUDA(cudaStreamSynchronize(stream));
  DK_TEST_CUDA(cudaGraphExecDestroy(replay));
  DK_TEST_CUDA(cudaGraphDestroy(graph));
  DK_TEST_CUDA(cudaStreamDestroy(stream));
  return status;
#else
  throw std::runtime_error("this build has no CUDA graphs");
#endif
}

// Dense float64 views of host values.
class Views {
 public:
  const dk_tensor* of(const double* data, const Integers& shape) {
    dk_tensor& view = views_.emplace_back();
    view = {.data = const_cast<double*>(data),
            .dtype = DK_FLOAT64,
            .ndim = static_cast<int32_t>(shape.size())};
    int64_t stride = 1;
    for (int axis = view.ndim; axis-- > 0; stride *= shape[axis]) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = stride;
    }
    return &view;
  }
  const dk_tensor* whole(const Tensor& tensor) {
    return tensor ? of(tensor.values.data(), tensor.shape) : nullptr;
  }
  // `token` is counted through all rows.
  const dk_tensor* token(const Tensor& tensor, int64_t token) {
    Integers shape = tensor.shape;
    const int64_t size = tensor.size() / (shape[0] * shape[1]);
    shape[0] = shape[1] = 1;
    return of(tensor.values.data() + token * size, shape);
  }

 private:
  std::list<dk_tensor> views_;
};

}  // namespace

std::string MixerCase::describe() const {
  return concat("Hk=", key_heads, " Hv=", value_heads, " K=", key_dim, " V=", value_dim,
                " W=", width, " S=", columns, " L=", capacity, " ", name_of_dtype(dtype), " state ",
                name_of_dtype(state_dtype), state_layout == DK_STATE_VK ? " VK" : " KV",
                per_channel ? " KDA" : " GDN", " tokens ", name_of(token_layout), " pool ",
                name_of(pool_layout), " history ", name_of(history_layout), " seed ", seed);
}

MixerCall::MixerCall(const MixerCase& given, Random& random) : spec(given) {
  if (spec.gate_dtype == 0) spec.gate_dtype = spec.dtype;
  const int64_t heads = spec.value_heads;
  conv_weight = normal(spec.gate_dtype, {spec.channels(), spec.width}, random, 0.5);
  if (spec.conv_bias) conv_bias = normal(spec.gate_dtype, {spec.channels()}, random, 0.5);
  if (spec.norm_weight) norm_weight = normal(spec.gate_dtype, {spec.value_dim}, random, 0.2, 1);
  if (spec.decay_form != DK_DECAY_LOG) {
    a_log = normal(spec.gate_dtype, {heads}, random, 0.3, -0.5);
    dt_bias =
        normal(spec.gate_dtype, spec.per_channel ? Integers{heads, spec.key_dim} : Integers{heads},
               random, 0.5, -2);
  }
  if (spec.slots == 0) return;
  Integers shape = {spec.slots, heads, spec.key_dim, spec.value_dim};
  if (spec.state_layout == DK_STATE_VK) std::swap(shape[2], shape[3]);
  pools = {normal(spec.state_dtype, shape, random, 0.1),
           normal(spec.dtype, {spec.slots, spec.channels(), spec.columns}, random, 1)};
  pools.state.lay_out(spec.pool_layout, 0);
  pools.conv_state.lay_out(spec.history_layout, 0);
  const dk_dtype wide = spec.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32;
  if (spec.own_checkpoint_pools) {
    checkpoints = {Tensor(wide, shape, NAN), Tensor(wide, pools.conv_state.shape, NAN)};
  }
  if (spec.capacity == 0) return;
  int64_t width = 0;
  require_ok(dk_mixer_journal_width(spec.key_heads, heads, spec.key_dim, spec.value_dim,
                                    spec.per_channel ? 1 : 0, &width));
  journal = Tensor(wide, {spec.slots, spec.key_heads, spec.capacity, width});
}

void MixerCall::draw_tokens(int64_t rows, int64_t tokens, Random& random) {
  Integers shape = {rows, tokens, spec.value_heads};
  qkv = normal(spec.dtype, {rows, tokens, spec.channels()}, random, 1);
  z = normal(spec.dtype, {rows, tokens, spec.value_heads, spec.value_dim}, random, 1);
  y = Tensor(spec.dtype, z.shape, NAN);
  beta = normal(spec.gate_dtype, shape, random, 1);
  if (spec.gate_form == DK_GATE_ACTIVATED)
    beta.generate([&](int64_t) { return random.uniform(0, 1); });
  if (spec.per_channel) shape.push_back(spec.key_dim);
  g = normal(spec.gate_dtype, shape, random, 1);
  if (spec.decay_form == DK_DECAY_LOG) g.generate([&](int64_t) { return random.uniform(-0.3, 0); });
  for (Tensor* tensor : {&qkv, &z, &g, &beta, &y}) tensor->lay_out(spec.token_layout);
}

MixerOutcome MixerCall::launch(const KernelRow& kernel, bool commits) const {
  MixerOutcome out = {static_cast<const MixerMemory&>(*this)};
  Placement place(kernel.device);
  const dk_slots slots = {.struct_size = sizeof(slots),
                          .read = place.input("read slots", read_slots),
                          .write = place.input("write slots", write_slots),
                          .fresh = place.input("fresh", fresh),
                          .first_valid = read_slots ? spec.first_valid_slot : 0};
  const dk_mixer_args args = {
      .struct_size = sizeof(args),
      .qkv = place.input("qkv", qkv),
      .z = place.input("z", z),
      .g = place.input("g", g),
      .beta = place.input("beta", beta),
      .conv_weight = place.input("conv_weight", conv_weight),
      .conv_bias = place.input("conv_bias", conv_bias),
      .a_log = place.input("a_log", a_log),
      .dt_bias = place.input("dt_bias", dt_bias),
      .norm_weight = place.input("norm_weight", norm_weight),
      .cu_seqlens = place.input("cu_seqlens", cu_seqlens),
      .y = place.output("y", y, &out.y),
      .state = place.output("state", pools.state, &out.pools.state),
      .conv_state = place.output("conv_state", pools.conv_state, &out.pools.conv_state),
      .slots = read_slots || fresh ? &slots : nullptr,
      .journal = place.output("journal", journal, &out.journal),
      .rejected = place.input("rejected", rejected),
      .token_slots = place.input("token_slots", token_slots),
      .key_heads = spec.key_heads,
      .scale = constant(spec, kScale),
      .qk_eps = constant(spec, kQkEps),
      .eps = constant(spec, kEps),
      .weight_shift = weight_shift(spec),
      .lower_bound = lower_bound(spec),
      .decay_form = spec.decay_form,
      .gate_form = spec.gate_form,
      .state_layout = spec.state_layout,
      .head_order = spec.head_order,
      .norm_gate = spec.norm_gate};
  dk_checkpoints copies = {.struct_size = sizeof(copies),
                           .positions = place.input("positions", checkpoint_positions),
                           .slots = place.input("checkpoint slots", checkpoint_slots),
                           .state = args.state,
                           .conv_state = args.conv_state};
  if (checkpoints.state) {
    copies.state = place.output("checkpoints", checkpoints.state, &out.checkpoints.state);
    copies.conv_state =
        place.output("their histories", checkpoints.conv_state, &out.checkpoints.conv_state);
  }
  const Entry entry = [&](const dk_call* call, dk_plan* plan) {
    dk_mixer_args mixer = args;
    if (checkpoint_slots) mixer.checkpoints = &copies;
    if (!commits)
      return plan != nullptr ? dk_mixer_plan(&mixer, call, plan) : dk_mixer(&mixer, call);
    const dk_mixer_commit_args commit = {
        sizeof(commit), args.state,    args.conv_state,          args.slots,
        args.journal,   args.rejected, spec.per_channel ? 1 : 0, spec.state_layout,
        spec.head_order};
    return plan != nullptr ? dk_mixer_commit_plan(&commit, call, plan)
                           : dk_mixer_commit(&commit, call);
  };

  const Memory flag(kernel.device, sizeof(int32_t));
  flag.copy(Memory::Direction::kUpload, &out.error_flag, 0, sizeof(int32_t));
  dk_call options = {.struct_size = sizeof(options),
                     .backend = kernel.backend.c_str(),
                     .kernel = kernel.name.empty() ? nullptr : kernel.name.c_str(),
                     .error_flag = reinterpret_cast<int32_t*>(flag.data()),
                     .flags = spec.flags};
  dk_plan plan = {.struct_size = sizeof(plan)};
  entry(&options, &plan);  // A refusal comes again below.
  const Memory workspace(kernel.device, plan.workspace_bytes);
  workspace.poison();
  options.workspace = workspace.data();
  options.workspace_bytes = workspace.size();
  out.status = in_graph && plan.kernel != nullptr
                   ? run_in_graph(entry, options, place)
                   : in_library([&] { return entry(&options, nullptr); });
  if (out.status != DK_OK) out.message = dk_last_error();
  out.stray_writes = place.finish();
  flag.copy(Memory::Direction::kDownload, &out.error_flag, 0, sizeof(int32_t));
  return out;
}

std::vector<double> MixerCall::by_parts(int64_t token, MixerStates& states) const {
  const dk_call options = {.struct_size = sizeof(options), .backend = "reference"};
  Views views;
  std::vector<double> mixed(spec.channels());
  std::vector<double> row(spec.value_heads * spec.value_dim);
  const dk_tensor* history = views.whole(states.conv_state);
  const dk_causal_conv_args conv = {.struct_size = sizeof(conv),
                                    .x = views.token(qkv, token),
                                    .weight = views.whole(conv_weight),
                                    .bias = views.whole(conv_bias),
                                    .initial_state = history,
                                    .y = views.of(mixed.data(), {1, 1, spec.channels()}),
                                    .final_state = history,
                                    .activation = DK_ACTIVATION_SILU};
  require_ok(dk_causal_conv(&conv, &options));
  if (size_of(spec.dtype) == 2) round_to(spec.dtype, mixed);

  const int64_t keys = spec.key_heads * spec.key_dim;
  const Integers key_shape = {1, 1, spec.key_heads, spec.key_dim};
  const Integers value_shape = {1, 1, spec.value_heads, spec.value_dim};
  const dk_tensor* state = views.whole(states.state);
  const dk_delta_rule_args rule = {.struct_size = sizeof(rule),
                                   .q = views.of(mixed.data(), key_shape),
                                   .k = views.of(mixed.data() + keys, key_shape),
                                   .v = views.of(mixed.data() + 2 * keys, value_shape),
                                   .g = views.token(g, token),
                                   .beta = views.token(beta, token),
                                   .a_log = views.whole(a_log),
                                   .dt_bias = views.whole(dt_bias),
                                   .initial_state = state,
                                   .o = views.of(row.data(), value_shape),
                                   .final_state = state,
                                   .scale = constant(spec, kScale),
                                   .qk_eps = constant(spec, kQkEps),
                                   .lower_bound = lower_bound(spec),
                                   .decay_form = spec.decay_form,
                                   .gate_form = spec.gate_form,
                                   .state_layout = spec.state_layout,
                                   .head_order = spec.head_order,
                                   .normalize_qk = 1};
  require_ok(dk_delta_rule(&rule, &options));

  const dk_gated_norm_args norm = {.struct_size = sizeof(norm),
                                   .x = rule.o,
                                   .z = views.token(z, token),
                                   .weight = views.whole(norm_weight),
                                   .y = rule.o,
                                   .eps = constant(spec, kEps),
                                   .weight_shift = weight_shift(spec),
                                   .gate = spec.norm_gate};
  require_ok(dk_gated_norm(&norm, &options));
  return row;
}

}  // namespace dk::test
