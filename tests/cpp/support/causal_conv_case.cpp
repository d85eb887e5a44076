#include "support/causal_conv_case.h"

#include <cmath>
#include <sstream>

namespace dk::test {

std::string CausalConvCase::describe() const {
  std::ostringstream text;
  text << name_of_dtype(dtype) << " D=" << channels << " W=" << width << " x=" << name_of(layout)
       << " y=" << name_of(output_layout) << ' ' << batch.describe() << " S=W-1+"
       << extra_initial_columns << ',' << extra_final_columns << " activation=" << activation
       << (has_bias ? " bias" : "") << (has_residual ? " residual" : "")
       << (state_only ? " state only" : "");
  if (!seq_idx.empty()) text << " seq_idx=" << text_of(seq_idx);
  if (!ring_positions.empty()) text << " ring=" << text_of(ring_positions);
  if (weight_dtype != 0) text << " weight=" << name_of_dtype(weight_dtype);
  if (state_dtype != 0) text << " state=" << name_of_dtype(state_dtype);
  if (weight_layout != Layout::kDense) text << " weight=" << name_of(weight_layout);
  if (pool_layout != Layout::kDense) text << " pool=" << name_of(pool_layout);
  text << " seed=" << seed;
  return text.str();
}

CausalConvCall::CausalConvCall(const CausalConvCase& spec)
    : activation(spec.state_only ? DK_ACTIVATION_IDENTITY : spec.activation) {
  description = spec.describe();
  dtype = spec.dtype;
  Random random(spec.seed);

  x = Tensor(dtype, {spec.batch.rows, spec.batch.tokens, spec.channels});
  if (!spec.state_only) {
    const dk_dtype weight_dtype = spec.weight_dtype != 0 ? spec.weight_dtype : dtype;
    output = Tensor(dtype, x.shape, NAN);
    weight = Tensor(weight_dtype, {spec.channels, spec.width});
    if (spec.has_bias) bias = Tensor(weight_dtype, {spec.channels});
    if (spec.has_residual) residual = x;
  }
  for (Tensor* tensor : {&x, &weight, &bias, &residual}) {
    tensor->generate([&](int64_t) { return random.normal(); });
  }
  if (!spec.seq_idx.empty()) {
    seq_idx = Tensor(spec.batch.index_dtype, {spec.batch.rows, spec.batch.tokens});
    seq_idx.generate([&](int64_t i) { return static_cast<double>(spec.seq_idx.at(i)); });
  }
  ring_positions = Tensor::of(spec.batch.index_dtype, spec.ring_positions);
  set_batch(spec.batch, spec.state_dtype != 0 ? spec.state_dtype : dtype,
            {spec.channels, spec.width - 1 + spec.extra_initial_columns},
            {spec.channels, spec.width - 1 + spec.extra_final_columns}, random);

  x.lay_out(spec.layout);
  residual.lay_out(spec.layout);
  output.lay_out(spec.output_layout);
  weight.lay_out(spec.weight_layout, 0);
  bias.lay_out(spec.weight_layout, 0);
  initial_state.lay_out(spec.pool_layout, 0);
  final_state.lay_out(spec.pool_layout, 0);
}

std::unique_ptr<Call> CausalConvCall::clone() const {
  return std::make_unique<CausalConvCall>(*this);
}

std::vector<Tensor*> CausalConvCall::token_inputs() { return {&x, &residual, &seq_idx}; }

dk_causal_conv_args CausalConvCall::bind_inputs(Placer& placer) const {
  return {.struct_size = sizeof(dk_causal_conv_args),
          .x = placer.input("x", x),
          .weight = placer.input("weight", weight),
          .bias = placer.input("bias", bias),
          .residual = placer.input("residual", residual),
          .cu_seqlens = placer.input("cu_seqlens", cu_seqlens),
          .seq_idx = placer.input("seq_idx", seq_idx),
          .ring_positions = placer.input("ring_positions", ring_positions),
          .initial_state = placer.initial_state(),
          .slots = placer.slots(),
          .activation = activation};
}

Entry CausalConvCall::bind(Placer& placer) const {
  dk_causal_conv_args args = bind_inputs(placer);
  args.y = placer.output();
  args.final_state = placer.final_state();
  return [args](const dk_call* call, dk_plan* plan) {
    return plan != nullptr ? dk_causal_conv_plan(&args, call, plan) : dk_causal_conv(&args, call);
  };
}

CausalConvBackwardCall::CausalConvBackwardCall(const CausalConvCase& spec) : CausalConvCall(spec) {
  Random random(~spec.seed);
  reverse(spec.batch, random);
  output = Tensor(dtype, x.shape, NAN);
  add_gradient("grad_weight", weight, /*per_token=*/false);
  add_gradient("grad_bias", bias, /*per_token=*/false);
  add_gradient("grad_residual", residual);
  residual = {};
  for (Gradient& gradient : gradients) gradient.tensor.lay_out(spec.weight_layout, 0);
  grad_output.lay_out(spec.output_layout);
  for (Tensor* tensor : token_outputs()) tensor->lay_out(spec.output_layout);
  for (Tensor* state : {&grad_final_state, &final_state}) state->lay_out(spec.pool_layout, 0);
}

std::unique_ptr<Call> CausalConvBackwardCall::clone() const {
  return std::make_unique<CausalConvBackwardCall>(*this);
}

std::vector<Tensor*> CausalConvBackwardCall::token_inputs() { return {&x, &seq_idx, &grad_output}; }

Entry CausalConvBackwardCall::bind(Placer& placer) const {
  const dk_causal_conv_args forward = bind_inputs(placer);
  dk_causal_conv_backward_args args = {
      .struct_size = sizeof(args),
      .grad_y = placer.input("grad_y", grad_output),
      .grad_final_state = placer.input("grad_final_state", grad_final_state),
      .grad_x = placer.output(),
      .grad_weight = placer.gradient("grad_weight"),
      .grad_bias = placer.gradient("grad_bias"),
      .grad_residual = placer.gradient("grad_residual"),
      .grad_initial_state = placer.final_state()};
  return [forward, args](const dk_call* call, dk_plan* plan) {
    dk_causal_conv_backward_args linked = args;
    linked.forward = &forward;
    return plan != nullptr ? dk_causal_conv_backward_plan(&linked, call, plan)
                           : dk_causal_conv_backward(&linked, call);
  };
}

std::unique_ptr<CausalConvCall> make_causal_conv(const std::string& op,
                                                 const CausalConvCase& spec) {
  if (op == "causal_conv") return std::make_unique<CausalConvCall>(spec);
  return std::make_unique<CausalConvBackwardCall>(spec);
}

std::vector<CausalConvCase> typical_causal_convs(const Batch& batch, bool few) {
  constexpr Layout kLast = Layout::kDense;
  constexpr Layout kFirst = Layout::kChannelFirst;
  std::vector<CausalConvCase> cases = {{DK_BFLOAT16, 64, 4, kLast, kLast, batch},
                                       {DK_BFLOAT16, 24, 4, kFirst, kFirst, batch},
                                       {DK_FLOAT32, 19, 3, kLast, kLast, batch}};
  if (few) return cases;
  cases.push_back({DK_FLOAT32, 136, 4, kLast, kLast, batch});
  cases.push_back({DK_FLOAT32, 21, 4, kFirst, kFirst, batch});
  cases.push_back({DK_FLOAT16, 264, 2, kLast, kLast, batch});
  cases.push_back({DK_FLOAT16, 40, 3, kFirst, kFirst, batch});
  cases.push_back({DK_BFLOAT16, 16, 6, kLast, kLast, batch});
  return cases;
}

}  // namespace dk::test
