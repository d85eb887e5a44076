#include "support/block_index_case.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "core/error.h"
#include "core/portable.h"
#include "deltakern/block_index.h"

namespace dk::test {
namespace {

template <auto kRun, auto kPlan, class Args>
dk_status enter(const Args& args, const dk_call* call, dk_plan* plan) {
  return plan != nullptr ? kPlan(&args, call, plan) : kRun(&args, call);
}

template <auto kRun, auto kPlan, class Args, class Forward>
Entry backward_entry(const Args& args, const Forward& forward) {
  return [=](const dk_call* call, dk_plan* plan) {
    Args linked = args;
    linked.forward = &forward;
    return enter<kRun, kPlan>(linked, call, plan);
  };
}

std::string describe(const BlockIndexCase& c) {
  return concat("B, H, T, D = ", text_of({c.batch, c.heads, c.tokens, c.channels}), ", block ",
                c.block_size, ", N ", c.blocks, ", K ", c.top_k, ", offset ", c.offset, " + ",
                text_of(c.offsets), c.pad_zeros ? ", pad_zeros" : "", c.strict ? ", strict" : "",
                c.fill_future ? ", fill_future" : "", ", penalty ", c.penalty, ", gates ",
                static_cast<int>(c.gates), c.coarse ? ", coarse, " : ", ", name_of_dtype(c.dtype),
                " with ", name_of_dtype(c.other_dtype), ", ", name_of_dtype(c.index_dtype), ", ",
                name_of(c.layout), ", seed ", c.seed);
}

}  // namespace

BlockIndexCall::BlockIndexCall(std::string op, const BlockIndexCase& given)
    : spec(given), op_(std::move(op)) {
  BlockIndexCase& c = spec;
  backward = op_.ends_with("backward");
  if (backward) c.offset = 0, c.offsets = {};
  const int64_t furthest =
      c.offsets.empty() ? 0 : std::max<int64_t>(std::ranges::max(c.offsets), 0);
  if (c.blocks < 0) c.blocks = ceil_div(c.offset + furthest + c.tokens, c.block_size);
  if (c.other_dtype == 0) c.other_dtype = c.dtype;
  if (c.coarse) scale = 0.25;
  dtype = c.dtype;
  description = describe(c);

  Random random(c.seed);
  const auto blank = [&](dk_dtype type, const Integers& shape) {
    Tensor tensor(type, shape, is_floating(type) ? NAN : -7);
    if (tensor.size() > 0) tensor.lay_out(c.layout);
    return tensor;
  };
  const auto filled = [&](dk_dtype type, const Integers& shape) {
    Tensor tensor = blank(type, shape);
    tensor.generate([&](int64_t) { return c.coarse ? random.pick({-1, 0, 1}) : random.normal(); });
    return tensor;
  };
  const Integers per_token = {c.batch, c.tokens, c.channels};
  const Integers per_block = {c.batch, c.blocks, c.channels};
  in["offsets"] = Tensor::of(c.index_dtype, c.offsets);

  if (op_ == "block_topk") {
    in["q"] = filled(dtype, per_token);
    in["centroids"] = filled(c.other_dtype, per_block);
    gradients = {{"indices", blank(c.index_dtype, {c.batch, c.tokens, c.top_k})},
                 {"scores", blank(DK_FLOAT32, {c.batch, c.tokens, c.blocks})}};
  } else if (op_ == "block_centroids_backward") {
    in["keys"] = filled(dtype, per_token);
    in["grad_centroids"] = filled(c.other_dtype, per_block);
    gradients = {{"grad_keys", blank(dtype, per_token)}};
  } else if (op_ == "block_centroids") {
    in["keys"] = filled(dtype, per_token);
    gradients = {{"centroids", filled(c.other_dtype, per_block)}};  // Some are to stay.
    final_state = filled(dtype == DK_FLOAT64 ? dtype : DK_FLOAT32, {c.batch, 2, c.channels});
    if (c.offset != 0 || !c.offsets.empty()) initial_state = final_state;
  } else {
    const Integers stream = {c.batch, c.heads, c.tokens, c.channels};
    for (const char* name : {"local", "sparse", "compressed"}) in[name] = filled(dtype, stream);
    const bool shared = c.gates == Gates::kSharedLogits || c.gates == Gates::kSharedWeights;
    const Integers gate =
        shared ? Integers{c.batch, c.tokens, 3} : Integers{c.batch, c.heads, c.tokens, 3};
    if (c.gates != Gates::kNone) {
      in[c.gates <= Gates::kLogits ? "logits" : "weights"] = filled(c.other_dtype, gate);
    }
    gradients = {{"output", blank(dtype, stream)}};
    if (!backward) return;
    in["grad_output"] = filled(dtype, stream);
    gradients.clear();
    for (const char* name : {"grad_local", "grad_sparse", "grad_compressed"}) {
      gradients.push_back({name, blank(dtype, stream)});
    }
    if (c.gates != Gates::kNone) {
      gradients.push_back({gradient_name(c.gates), blank(c.other_dtype, gate)});
    }
  }
}

std::unique_ptr<Call> BlockIndexCall::clone() const {
  return std::make_unique<BlockIndexCall>(*this);
}

Tensor& BlockIndexCall::out(const std::string& name) {
  for (Gradient& each : gradients) {
    if (name == each.name) return each.tensor;
  }
  throw std::runtime_error("the call has no " + name);
}

void BlockIndexCall::drop(const std::string& output_name) {
  std::erase_if(gradients, [&](const Gradient& each) { return output_name == each.name; });
}

const dk_tensor* BlockIndexCall::place(Placer& placer, const char* name) const {
  return in.contains(name) ? placer.input(name, in.at(name)) : nullptr;
}

Entry BlockIndexCall::bind(Placer& placer) const {
  if (op_ == "block_topk") return bind_topk(placer);
  return op_.starts_with("superposition") ? bind_superposition(placer) : bind_centroids(placer);
}

Entry BlockIndexCall::bind_centroids(Placer& placer) const {
  const dk_block_centroids_args args = {.struct_size = sizeof(args),
                                        .keys = place(placer, "keys"),
                                        .offsets = place(placer, "offsets"),
                                        .initial_state = placer.initial_state(),
                                        .centroids = placer.gradient("centroids"),
                                        .final_state = placer.final_state(),
                                        .block_size = spec.block_size,
                                        .offset = spec.offset,
                                        .pad_zeros = spec.pad_zeros ? 1 : 0};
  if (!backward) {
    return [=](const dk_call* call, dk_plan* plan) {
      return enter<dk_block_centroids, dk_block_centroids_plan>(args, call, plan);
    };
  }
  const dk_block_centroids_backward_args grads = {.struct_size = sizeof(grads),
                                                  .grad_centroids = place(placer, "grad_centroids"),
                                                  .grad_keys = placer.gradient("grad_keys")};
  return backward_entry<dk_block_centroids_backward, dk_block_centroids_backward_plan>(grads, args);
}

Entry BlockIndexCall::bind_topk(Placer& placer) const {
  const dk_block_topk_args args = {.struct_size = sizeof(args),
                                   .q = place(placer, "q"),
                                   .centroids = place(placer, "centroids"),
                                   .offsets = place(placer, "offsets"),
                                   .indices = placer.gradient("indices"),
                                   .scores = placer.gradient("scores"),
                                   .scale = scale ? &*scale : nullptr,
                                   .distance_penalty = spec.penalty,
                                   .block_size = spec.block_size,
                                   .offset = spec.offset,
                                   .strict = spec.strict ? 1 : 0,
                                   .fill_future = spec.fill_future ? 1 : 0};
  return [=](const dk_call* call, dk_plan* plan) {
    return enter<dk_block_topk, dk_block_topk_plan>(args, call, plan);
  };
}

Entry BlockIndexCall::bind_superposition(Placer& placer) const {
  // In place, the output holds the first stream.
  const dk_superposition_args args = {
      .struct_size = sizeof(args),
      .local = in_place ? placer.gradient("output") : place(placer, "local"),
      .sparse = place(placer, "sparse"),
      .compressed = place(placer, "compressed"),
      .logits = place(placer, "logits"),
      .weights = place(placer, "weights"),
      .output = placer.gradient("output")};
  if (!backward) {
    return [=](const dk_call* call, dk_plan* plan) {
      return enter<dk_superposition, dk_superposition_plan>(args, call, plan);
    };
  }
  const dk_superposition_backward_args grads = {
      .struct_size = sizeof(grads),
      .grad_output = place(placer, "grad_output"),
      .grad_local = placer.gradient("grad_local"),
      .grad_sparse = placer.gradient("grad_sparse"),
      .grad_compressed = placer.gradient("grad_compressed"),
      .grad_logits = placer.gradient("grad_logits"),
      .grad_weights = placer.gradient("grad_weights")};
  return backward_entry<dk_superposition_backward, dk_superposition_backward_plan>(grads, args);
}

}  // namespace dk::test
