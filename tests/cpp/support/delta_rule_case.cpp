#include "support/delta_rule_case.h"

#include <cmath>
#include <sstream>

#include "core/error.h"
#include "support/batches.h"

namespace dk::test {
namespace {

constexpr double kLowerBound = -5;

Tensor gate_tensor(const DeltaRuleCase& spec, Gate gate, dk_dtype dtype, int64_t channels) {
  if (gate == Gate::kAbsent) return {};
  Integers shape = {spec.batch.rows, spec.batch.tokens, spec.value_heads};
  if (gate == Gate::kPerChannel) shape.push_back(channels);
  return {dtype, shape};
}

}  // namespace

std::string DeltaRuleCase::describe() const {
  std::ostringstream text;
  const auto add = [&](const char* name, Gate gate) {
    if (gate != Gate::kAbsent) text << name << (gate == Gate::kPerHead ? "/head " : "/channel ");
  };
  add("g", rule.g);
  add("beta", rule.beta);
  add("erase", rule.erase);
  add("write", rule.write);
  if (rule.value_decay) text << "value_decay ";
  text << name_of_dtype(dtype) << " K=" << key_dim << " V=" << value_dim << " heads=" << key_heads
       << '/' << value_heads << (head_order == DK_HEADS_TILED ? " tiled " : " ") << batch.describe()
       << (state_layout == DK_STATE_VK ? " VK" : " KV") << " decay=" << decay
       << " beta<=" << largest_beta << " dtypes(g,gates,state)=" << name_of_dtype(decay_dtype)
       << ',' << name_of_dtype(gate_dtype != 0 ? gate_dtype : dtype) << ','
       << name_of_dtype(state_dtype);
  if (decay_form != DK_DECAY_LOG) {
    text << " decay_form=" << decay_form << (has_dt_bias ? "" : " no dt_bias");
  }
  if (gate_form != DK_GATE_ACTIVATED) text << " gate_form=" << gate_form;
  if (normalize_qk) text << " normalize";
  if (scale) text << " scale=" << *scale;
  if (qk_eps) text << " eps=" << *qk_eps;
  if (input_layout != Layout::kDense) text << " inputs=" << name_of(input_layout);
  if (output_layout != Layout::kDense) text << " output=" << name_of(output_layout);
  if (pool_layout != Layout::kDense) text << " pool=" << name_of(pool_layout);
  text << " seed=" << seed;
  return text.str();
}

DeltaRuleCall::DeltaRuleCall(const DeltaRuleCase& spec) : scale(spec.scale), qk_eps(spec.qk_eps) {
  description = spec.describe();
  dtype = spec.dtype;
  options = {.struct_size = sizeof(options),
             .lower_bound = spec.decay_form == DK_DECAY_BOUNDED ? kLowerBound : 0,
             .decay_form = spec.decay_form,
             .gate_form = spec.gate_form,
             .state_layout = spec.state_layout,
             .head_order = spec.head_order,
             .normalize_qk = spec.normalize_qk ? 1 : 0};
  Random random(spec.seed);
  const auto normal = [&](int64_t) { return random.normal(); };

  q = k = Tensor(dtype, {spec.batch.rows, spec.batch.tokens, spec.key_heads, spec.key_dim});
  v = output = Tensor(dtype, {q.shape[0], q.shape[1], spec.value_heads, spec.value_dim}, NAN);
  for (Tensor* tensor : {&q, &k, &v}) tensor->generate(normal);
  if (!spec.normalize_qk) {
    q.normalize_rows();
    k.normalize_rows();
  }

  const auto log_decay = [&](int64_t) {
    return -spec.decay * std::log(1 + std::exp(random.normal()));
  };
  g = gate_tensor(spec, spec.rule.g, spec.decay_dtype, spec.key_dim);
  if (spec.rule.value_decay) value_decay = Tensor(spec.decay_dtype, v.shape);
  value_decay.generate(log_decay);
  if (spec.decay_form == DK_DECAY_LOG) {
    g.generate(log_decay);
  } else {
    // Both raw forms give decays of roughly the strength asked for.
    const bool bounded = spec.decay_form == DK_DECAY_BOUNDED;
    const double log_strength = std::log(spec.decay + 1e-9);
    g.generate([&](int64_t) { return random.normal() + (bounded ? log_strength - 2 : 0); });
    a_log = Tensor(spec.decay_dtype, {spec.value_heads});
    a_log.generate([&](int64_t) { return 0.3 * random.normal() + (bounded ? 0 : log_strength); });
    if (spec.has_dt_bias) dt_bias = Tensor(spec.decay_dtype, {g.shape.begin() + 2, g.shape.end()});
    dt_bias.generate(normal);
  }

  const dk_dtype gate_dtype = spec.gate_dtype != 0 ? spec.gate_dtype : dtype;
  beta = gate_tensor(spec, spec.rule.beta, gate_dtype, spec.value_dim);
  erase = gate_tensor(spec, spec.rule.erase, gate_dtype, spec.key_dim);
  write = gate_tensor(spec, spec.rule.write, gate_dtype, spec.value_dim);
  for (Tensor* gate : {&beta, &erase, &write}) {
    const double largest = gate == &write ? 1 : spec.largest_beta;
    gate->generate([&](int64_t) {
      return spec.gate_form == DK_GATE_ACTIVATED ? random.uniform(0, largest) : random.normal();
    });
  }

  Integers state = {spec.value_heads, spec.key_dim, spec.value_dim};
  if (spec.state_layout == DK_STATE_VK) std::swap(state[1], state[2]);
  set_batch(spec.batch, spec.state_dtype, state, state, random);

  for (Tensor* tensor : DeltaRuleCall::token_inputs()) tensor->lay_out(spec.input_layout);
  output.lay_out(spec.output_layout);
  initial_state.lay_out(spec.pool_layout, 0);
  final_state.lay_out(spec.pool_layout, 0);
}

std::unique_ptr<Call> DeltaRuleCall::clone() const {
  return std::make_unique<DeltaRuleCall>(*this);
}

std::vector<Tensor*> DeltaRuleCall::token_inputs() {
  return {&q, &k, &v, &g, &beta, &erase, &write, &value_decay};
}

void DeltaRuleCall::repeat_first_key(double gate_value) {
  q = k = k.take(1, Integers(k.shape[1], 0));
  for (Tensor* gate : {&beta, &erase, &write}) gate->fill(gate_value);
  description += concat("; one key, beta ", gate_value);
}

void DeltaRuleCall::make_keys_exact_units() {
  const int64_t size = k.shape.back();
  const int64_t used = size >= 64 ? 64 : 16;
  k.generate([&](int64_t i) {
    return i % size < used ? std::copysign(1 / std::sqrt(used), k.values[i]) : 0;
  });
  q = k;
}

void DeltaRuleCall::saturate_raw_gates() {
  a_log.fill(100);
  Random random(3);
  for (Tensor* raw : {&g, &beta, &erase, &write}) {
    raw->generate([&](int64_t) { return random.pick({-200, 200}); });
  }
  description += "; a_log = 100, raw gates +-200";
}

dk_delta_rule_args DeltaRuleCall::bind_inputs(Placer& placer) const {
  dk_delta_rule_args args = options;
  args.q = placer.input("q", q);
  args.k = placer.input("k", k);
  args.v = placer.input("v", v);
  args.g = placer.input("g", g);
  args.beta = placer.input("beta", beta);
  args.erase = placer.input("erase", erase);
  args.write = placer.input("write", write);
  args.value_decay = placer.input("value_decay", value_decay);
  args.a_log = placer.input("a_log", a_log);
  args.dt_bias = placer.input("dt_bias", dt_bias);
  args.cu_seqlens = placer.input("cu_seqlens", cu_seqlens);
  args.initial_state = placer.initial_state();
  args.slots = placer.slots();
  args.scale = scale ? &*scale : nullptr;
  args.qk_eps = qk_eps ? &*qk_eps : nullptr;
  return args;
}

Entry DeltaRuleCall::bind(Placer& placer) const {
  dk_delta_rule_args args = bind_inputs(placer);
  args.o = placer.output();
  args.final_state = placer.final_state();
  return [args](const dk_call* call, dk_plan* plan) {
    return plan != nullptr ? dk_delta_rule_plan(&args, call, plan) : dk_delta_rule(&args, call);
  };
}

std::vector<DeltaRuleCase> typical_delta_rules(const Batch& batch, bool few) {
  std::vector<DeltaRuleCase> cases = {{kGdn, DK_BFLOAT16, 128, 128, batch},
                                      {kKda, DK_BFLOAT16, 128, 128, batch},
                                      {kGdn2, DK_FLOAT16, 64, 64, batch},
                                      {kGdn, DK_FLOAT32, 19, 37, batch}};
  if (few) return cases;
  cases.push_back({kGdn2, DK_BFLOAT16, 128, 128, batch});
  cases.push_back({kGdn, DK_FLOAT16, 96, 192, batch});
  cases.push_back({kGdn, DK_FLOAT32, 128, 128, batch});
  cases.push_back({kKda, DK_FLOAT32, 64, 64, batch});
  cases.push_back({kGdn2, DK_FLOAT32, 24, 40, batch});
  return cases;
}

DeltaRuleCase random_delta_rule(uint64_t seed, int64_t longest) {
  Random random(seed);
  const auto any_gate = [&] {
    return random.pick({Gate::kAbsent, Gate::kPerHead, Gate::kPerChannel});
  };
  const auto any_dtype = [&] {
    return random.pick<dk_dtype>({DK_FLOAT32, DK_BFLOAT16, DK_FLOAT16});
  };
  // Half of the cases keep to what tuned kernels take.
  const bool tuned = random.chance(0.5);
  DeltaRuleCase spec{.rule = random.pick({kGdn, kKda, kGdn2}), .seed = seed};
  if (tuned) {
    spec.dtype = random.pick<dk_dtype>({DK_BFLOAT16, DK_BFLOAT16, DK_FLOAT16});
    spec.key_dim = random.pick({64, 96, 128, 128});
    spec.value_dim = spec.key_dim == 96 ? 192 : spec.key_dim;
    spec.input_layout = random.pick({Layout::kDense, Layout::kProjection, Layout::kHeadsFirst});
  } else {
    spec.rule = {.g = any_gate(), .beta = any_gate(), .value_decay = random.chance(0.2)};
    if (spec.rule.beta == Gate::kAbsent) {
      spec.rule.erase = any_gate();
      spec.rule.write = any_gate();
    }
    spec.dtype = any_dtype();
    spec.key_dim = random.integer(4, 70);
    spec.value_dim = random.integer(8, 70);
    spec.input_layout = static_cast<Layout>(random.integer(0, 7));
    spec.output_layout = random.pick({Layout::kDense, Layout::kOddStride, Layout::kChannelFirst});
    spec.pool_layout = random.pick({Layout::kDense, Layout::kOddStride, Layout::kOffByOne});
    spec.gate_dtype = any_dtype();
  }
  spec.batch = random_batch(random, random.chance(0.3) ? 1 : longest);
  spec.key_heads = random.integer(1, 2);
  spec.value_heads = spec.key_heads * random.integer(1, 2);
  spec.head_order = random.pick<dk_head_order>({DK_HEADS_GROUPED, DK_HEADS_TILED});
  spec.decay = random.pick({kNoDecay, kMildDecay, kMildDecay, 1.0});
  if (spec.rule.g != Gate::kAbsent) {
    spec.decay_form = static_cast<dk_decay_form>(random.integer(0, 2));
  }
  if (spec.rule.beta != Gate::kAbsent || spec.rule.erase != Gate::kAbsent) {
    spec.gate_form = static_cast<dk_gate_form>(random.integer(0, 2));
  }
  spec.normalize_qk = random.chance(0.5);
  spec.decay_dtype = random.chance(0.5) ? DK_FLOAT32 : spec.dtype;
  spec.state_dtype = random.chance(0.7) ? DK_FLOAT32 : DK_BFLOAT16;
  spec.state_layout = random.pick<dk_state_layout>({DK_STATE_KV, DK_STATE_VK});
  return spec;
}

double repeated_key_factor(dk_dtype dtype, double beta) {
  if (dtype == DK_FLOAT32) return 1;
  return (beta > 1 ? 9.6e-2 : 1.6e-2) / 5e-3;
}

}  // namespace dk::test
