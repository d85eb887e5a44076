#include "support/linear_attention_case.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "deltakern/linear_attention.h"

namespace dk::test {
namespace {

std::string describe(const LinearAttentionCase& spec) {
  constexpr const char* kDecays[] = {"no decay", "g per head", "g per token", "multiplier"};
  return concat(name_of_dtype(spec.dtype), " H=", spec.heads, " K=", spec.key_dim,
                " V=", spec.value_dim, " ", spec.batch.describe(), ", ",
                kDecays[static_cast<int>(spec.decay)], spec.strict ? ", strict" : "",
                spec.decay_last ? ", decay last" : "", spec.key_is_query ? ", no k" : "",
                spec.shared_value ? ", shared v" : "", spec.history ? ", history" : "",
                spec.scale ? concat(", scale ", *spec.scale) : "", ", ", name_of(spec.layout), ", ",
                name_of_dtype(spec.state_dtype), " states, ", name_of_dtype(spec.decay_dtype),
                " decay, seed ", spec.seed);
}

Tensor normal_tensor(dk_dtype dtype, const Integers& shape, double size, Random& random) {
  Tensor tensor(dtype, shape);
  tensor.generate([&](int64_t) { return size * random.normal(); });
  return tensor;
}

}  // namespace

LinearAttentionCase as_dragon(LinearAttentionCase spec) {
  spec.decay = LinearDecay::kMultiplier;
  spec.strict = spec.decay_last = spec.key_is_query = spec.shared_value = true;
  spec.scale = 1;
  spec.layout = Layout::kHeadsFirst;
  return spec;
}

LinearAttentionCall::LinearAttentionCall(const LinearAttentionCase& spec, bool reversed)
    : spec_(spec) {
  const dk_dtype wide = spec.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32;
  if (spec.state_dtype == 0) spec_.state_dtype = wide;
  if (spec.decay_dtype == 0) spec_.decay_dtype = wide;
  description = describe(spec_);
  dtype = spec.dtype;

  Random random(spec.seed);
  const int64_t rows = spec.batch.rows;
  const int64_t tokens = spec.batch.tokens;
  const Integers keys = {rows, tokens, spec.heads, spec.key_dim};
  // At this size the tokens and the initial state have similar shares in the results.
  q = normal_tensor(dtype, keys, 0.25, random);
  if (!spec.key_is_query) k = normal_tensor(dtype, keys, 0.25, random);
  v = normal_tensor(dtype, {rows, tokens, spec.shared_value ? 1 : spec.heads, spec.value_dim}, 1,
                    random);
  // Mild enough that a token still counts some tiles later.
  const auto log_decay = [&](int64_t) { return random.uniform(-0.02, -0.002); };
  if (spec.decay == LinearDecay::kMultiplier) {
    decay = Tensor(spec_.decay_dtype, {spec.heads});
    decay.generate([&](int64_t i) { return std::exp(log_decay(i)); });
  } else if (spec.decay != LinearDecay::kNone) {
    const bool per_token = spec.decay == LinearDecay::kLogPerToken;
    g = Tensor(spec_.decay_dtype,
               per_token ? Integers{rows, tokens, spec.heads} : Integers{spec.heads});
    g.generate(log_decay);
  }
  const Integers state = {spec.heads, spec.key_dim, spec.value_dim};
  set_batch(spec.batch, spec_.state_dtype, state, state, random);
  output = Tensor(dtype, {rows, tokens, spec.heads, spec.value_dim}, NAN);

  const Integers all_states = {rows, tokens, spec.heads, spec.key_dim, spec.value_dim};
  if (reversed) {
    reverse(spec.batch, random);
    output = Tensor(dtype, v.shape, NAN);
    if (spec.history) grad_history = normal_tensor(spec_.state_dtype, all_states, 0.02, random);
    add_gradient("grad_q", q);
    add_gradient("grad_k", k);
    add_gradient("grad_g", g, g.rank() > 1);
    add_gradient("grad_decay", decay, /*per_token=*/false);
  } else if (spec.history) {
    gradients.push_back({"history", Tensor(spec_.state_dtype, all_states, NAN)});
  }
  for (Tensor* input : LinearAttentionCall::token_inputs()) input->lay_out(spec.layout);
  for (Tensor* result : token_outputs()) result->lay_out(spec.layout);
}

std::unique_ptr<Call> LinearAttentionCall::clone() const {
  return std::make_unique<LinearAttentionCall>(*this);
}

std::vector<Tensor*> LinearAttentionCall::token_inputs() {
  std::vector<Tensor*> inputs = {&q, &k, &v, &grad_output, &grad_history};
  if (g.rank() > 1) inputs.push_back(&g);
  return inputs;
}

Entry LinearAttentionCall::bind(Placer& placer) const {
  dk_linear_attention_args forward = {.struct_size = sizeof(forward),
                                      .q = placer.input("q", q),
                                      .k = placer.input("k", k),
                                      .v = placer.input("v", v),
                                      .g = placer.input("g", g),
                                      .decay = placer.input("decay", decay),
                                      .cu_seqlens = placer.input("cu_seqlens", cu_seqlens),
                                      .initial_state = placer.initial_state(),
                                      .scale = spec_.scale ? &*spec_.scale : nullptr,
                                      .strict = spec_.strict,
                                      .decay_last = spec_.decay_last};
  if (!backward) {
    forward.o = placer.output();
    forward.final_state = placer.final_state();
    forward.history = placer.gradient("history");
    return [forward](const dk_call* call, dk_plan* plan) {
      return plan != nullptr ? dk_linear_attention_plan(&forward, call, plan)
                             : dk_linear_attention(&forward, call);
    };
  }
  const dk_linear_attention_backward_args unlinked = {
      .struct_size = sizeof(unlinked),
      .grad_o = placer.input("grad_o", grad_output),
      .grad_final_state = placer.input("grad_final_state", grad_final_state),
      .grad_history = placer.input("grad_history", grad_history),
      .grad_q = placer.gradient("grad_q"),
      .grad_k = placer.gradient("grad_k"),
      .grad_v = placer.output(),
      .grad_g = placer.gradient("grad_g"),
      .grad_decay = placer.gradient("grad_decay"),
      .grad_initial_state = placer.final_state()};
  return [forward, unlinked](const dk_call* call, dk_plan* plan) {
    dk_linear_attention_backward_args args = unlinked;
    args.forward = &forward;
    return plan != nullptr ? dk_linear_attention_backward_plan(&args, call, plan)
                           : dk_linear_attention_backward(&args, call);
  };
}

std::vector<LinearAttentionCase> typical_linear_attentions(const Batch& batch, dk_device device,
                                                           bool few) {
  if (!batch.read_slots.empty() || !batch.write_slots.empty() || !batch.fresh.empty()) return {};
  // The host has no tuned sizes.
  if (device.type == DK_DEVICE_CPU) {
    return {as_dragon({DK_BFLOAT16, 16, 32, batch}), {DK_FLOAT32, 11, 19, batch, 1}};
  }
  std::vector<LinearAttentionCase> cases = {{DK_BFLOAT16, 128, 128, batch, 1},
                                            as_dragon({DK_BFLOAT16, 256, 64, batch}),
                                            {DK_FLOAT32, 19, 37, batch, 1}};
  if (few) return cases;
  cases.push_back(as_dragon({DK_FLOAT16, 24, 96, batch}));
  cases.push_back(as_dragon({DK_FLOAT32, 256, 64, batch}));
  return cases;
}

}  // namespace dk::test
