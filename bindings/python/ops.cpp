// Fills each op's argument struct. The order of the reads is that of the op's schema in
// python/deltakern/torch.
#include "bindings.h"
#include "call.h"
#include "deltakern/causal_conv.h"
#include "deltakern/delta_rule.h"

namespace dk::python {
namespace {

template <class Args, auto kPlan, auto kRun>
EntryPoints entry_points(const Args& bound) {
  return {.args = &bound,
          .plan = [](const void* args, const dk_call* call,
                     dk_plan* plan) { return kPlan(static_cast<const Args*>(args), call, plan); },
          .run = [](const void* args,
                    const dk_call* call) { return kRun(static_cast<const Args*>(args), call); }};
}

dk_slots read_slot_tensors(Call& call) {
  return {.struct_size = sizeof(dk_slots),
          .read = call.tensor("read_slots"),
          .write = call.tensor("write_slots"),
          .fresh = call.tensor("fresh")};
}

const dk_slots* if_used(const dk_slots& slots) {
  const bool used = slots.read != nullptr || slots.write != nullptr || slots.fresh != nullptr ||
                    slots.first_valid != 0;
  return used ? &slots : nullptr;
}

// The gates, which the delta rule and its summary share.
template <class Args>
void read_gates(Call& call, Args& args) {
  args.g = call.tensor("g");
  args.beta = call.tensor("beta");
  args.erase = call.tensor("erase");
  args.write = call.tensor("write");
  args.value_decay = call.tensor("value_decay");
  args.a_log = call.tensor("A_log");
  args.dt_bias = call.tensor("dt_bias");
}

// Likewise the options.
template <class Args>
void read_rule_options(Call& call, Args& args) {
  args.normalize_qk = call.flag("normalize_qk") ? 1 : 0;
  args.norm_eps = call.number("norm_eps");
  args.decay_form = call.choice("decay_form", {"log", "softplus", "bounded"});
  if (const double* bound = call.number("lower_bound")) args.lower_bound = *bound;
  args.gate_form = call.choice("gate_form", {"activated", "sigmoid", "twice_sigmoid"});
  args.state_layout = call.choice("state_layout", {"kv", "vk"});
  args.head_order = call.choice("head_order", {"grouped", "tiled"});
}

void delta_rule(Framework& framework, const nb::tuple& arguments) {
  Call call("delta_rule", framework, arguments);
  dk_delta_rule_args args = {.struct_size = sizeof(dk_delta_rule_args)};
  args.q = call.tensor("q");
  args.k = call.tensor("k");
  args.v = call.tensor("v");
  read_gates(call, args);
  args.cu_seqlens = call.tensor("cu_seqlens");
  dk_slots slots = read_slot_tensors(call);
  args.initial_state = call.tensor("initial_state");
  args.scale = call.number("scale");
  read_rule_options(call, args);
  slots.first_valid = call.integer("first_valid_slot");
  args.slots = if_used(slots);
  args.o = call.tensor("out");
  args.final_state = call.tensor("final_state");
  call.finish(entry_points<dk_delta_rule_args, dk_delta_rule_plan, dk_delta_rule>(args));
}

void delta_rule_summary(Framework& framework, const nb::tuple& arguments) {
  using Args = dk_delta_rule_summary_args;
  Call call("delta_rule_summary", framework, arguments);
  Args args = {.struct_size = sizeof(Args)};
  args.k = call.tensor("k");
  args.v = call.tensor("v");
  read_gates(call, args);
  args.cu_seqlens = call.tensor("cu_seqlens");
  read_rule_options(call, args);
  args.transition = call.tensor("transition");
  args.offset = call.tensor("offset");
  call.finish(entry_points<Args, dk_delta_rule_summary_plan, dk_delta_rule_summary>(args));
}

void causal_conv(Framework& framework, const nb::tuple& arguments) {
  Call call("causal_conv", framework, arguments);
  dk_causal_conv_args args = {.struct_size = sizeof(dk_causal_conv_args)};
  args.x = call.tensor("x");
  args.weight = call.tensor("weight");
  args.bias = call.tensor("bias");
  args.residual = call.tensor("residual");
  args.seq_idx = call.tensor("seq_idx");
  args.ring_positions = call.tensor("ring_positions");
  args.cu_seqlens = call.tensor("cu_seqlens");
  dk_slots slots = read_slot_tensors(call);
  args.initial_state = call.tensor("initial_state");
  args.activation = call.choice("activation", {"identity", "silu", "relu"});
  slots.first_valid = call.integer("first_valid_slot");
  args.slots = if_used(slots);
  args.y = call.tensor("out");
  args.final_state = call.tensor("final_state");
  call.finish(entry_points<dk_causal_conv_args, dk_causal_conv_plan, dk_causal_conv>(args));
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::handle, nb::object, nb::object, nb::object, const char*>(),
           nb::arg("exchange_api").none(), nb::arg("to_capsule"), nb::arg("current_stream"),
           nb::arg("allocate"), nb::arg("thread_library"));
  module.def("delta_rule", delta_rule);
  module.def("delta_rule_summary", delta_rule_summary);
  module.def("causal_conv", causal_conv);
}

}  // namespace dk::python
