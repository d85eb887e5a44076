#include "common/attention_ops.h"

#include "deltakern/block_index.h"
#include "deltakern/linear_attention.h"

namespace dk::bindings {
namespace {

void read_inputs(Call& call, dk_linear_attention_args& args) {
  args.q = call.tensor("q");
  args.k = call.tensor("k");
  args.v = call.tensor("v");
  args.g = call.tensor("g");
  args.decay = call.tensor("decay");
  args.cu_seqlens = call.tensor("cu_seqlens");
  args.initial_state = call.tensor("initial_state");
}

void read_options(Call& call, dk_linear_attention_args& args) {
  args.scale = call.number("scale");
  args.strict = call.flag("strict") ? 1 : 0;
  args.decay_last = call.flag("decay_last") ? 1 : 0;
}

void read_inputs(Call& call, dk_block_centroids_args& args) {
  args.keys = call.tensor("keys");
  args.offsets = call.tensor("offsets");
  args.initial_state = call.tensor("initial_state");
}

void read_options(Call& call, dk_block_centroids_args& args) {
  args.block_size = call.integer("block_size");
  args.offset = call.integer("offset");
  args.pad_zeros = call.flag("pad_zeros") ? 1 : 0;
}

void read_inputs(Call& call, dk_superposition_args& args) {
  args.local = call.tensor("local");
  args.sparse = call.tensor("sparse");
  args.compressed = call.tensor("compressed");
  args.logits = call.tensor("logits");
  args.weights = call.tensor("weights");
}

}  // namespace

void linear_attention(Call& call) {
  auto args = make<dk_linear_attention_args>();
  read_inputs(call, args);
  read_options(call, args);
  args.o = call.tensor("out");
  args.final_state = call.tensor("final_state");
  args.history = call.tensor("history");
  call.finish<dk_linear_attention_plan, dk_linear_attention>(args);
}

void linear_attention_backward(Call& call) {
  auto forward = make<dk_linear_attention_args>();
  auto args = make<dk_linear_attention_backward_args>();
  args.forward = &forward;
  read_inputs(call, forward);
  args.grad_o = call.tensor("grad_out");
  args.grad_final_state = call.tensor("grad_final_state");
  args.grad_history = call.tensor("grad_history");
  read_options(call, forward);
  args.grad_q = call.tensor("grad_q");
  args.grad_k = call.tensor("grad_k");
  args.grad_v = call.tensor("grad_v");
  args.grad_g = call.tensor("grad_g");
  args.grad_decay = call.tensor("grad_decay");
  args.grad_initial_state = call.tensor("grad_initial_state");
  call.finish<dk_linear_attention_backward_plan, dk_linear_attention_backward>(args);
}

void block_centroids(Call& call) {
  auto args = make<dk_block_centroids_args>();
  read_inputs(call, args);
  read_options(call, args);
  args.centroids = call.tensor("out");
  args.final_state = call.tensor("final_state");
  call.finish<dk_block_centroids_plan, dk_block_centroids>(args);
}

void block_centroids_backward(Call& call) {
  auto forward = make<dk_block_centroids_args>();
  auto args = make<dk_block_centroids_backward_args>();
  args.forward = &forward;
  read_inputs(call, forward);
  args.grad_centroids = call.tensor("grad_out");
  call.skip("grad_final_state");  // The front ends hand the state out as a constant.
  read_options(call, forward);
  args.grad_keys = call.tensor("grad_keys");
  call.finish<dk_block_centroids_backward_plan, dk_block_centroids_backward>(args);
}

void block_topk(Call& call) {
  auto args = make<dk_block_topk_args>();
  args.q = call.tensor("q");
  args.centroids = call.tensor("centroids");
  args.offsets = call.tensor("offsets");
  call.skip("top_k");
  args.block_size = call.integer("block_size");
  args.offset = call.integer("offset");
  if (const double* penalty = call.number("distance_penalty")) args.distance_penalty = *penalty;
  args.scale = call.number("scale");
  args.strict = call.flag("strict") ? 1 : 0;
  args.fill_future = call.flag("fill_future") ? 1 : 0;
  args.indices = call.tensor("out");
  args.scores = call.tensor("scores");
  call.finish<dk_block_topk_plan, dk_block_topk>(args);
}

void superposition(Call& call) {
  auto args = make<dk_superposition_args>();
  read_inputs(call, args);
  args.output = call.tensor("out");
  call.finish<dk_superposition_plan, dk_superposition>(args);
}

void superposition_backward(Call& call) {
  auto forward = make<dk_superposition_args>();
  auto args = make<dk_superposition_backward_args>();
  args.forward = &forward;
  read_inputs(call, forward);
  args.grad_output = call.tensor("grad_out");
  args.grad_local = call.tensor("grad_local");
  args.grad_sparse = call.tensor("grad_sparse");
  args.grad_compressed = call.tensor("grad_compressed");
  args.grad_logits = call.tensor("grad_logits");
  args.grad_weights = call.tensor("grad_weights");
  call.finish<dk_superposition_backward_plan, dk_superposition_backward>(args);
}

}  // namespace dk::bindings
