#include "ops/linear_attention/problem.h"

#include <array>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/sequence_checks.h"
#include "ops/linear_attention/inputs.h"

namespace dk::linear_attention {
namespace {

// q and v set the sizes that every other tensor is held to.
void read_tokens(const dk_linear_attention_args& args, Arguments& arguments, Problem& p) {
  require("q", args.q);
  require("v", args.v);
  arguments.input(p.q, "q", args.q,
                  {kFloating, "B, T, H, K", {kAnySize, kAnySize, kAnySize, kAnySize}});
  const int64_t batch = args.q->shape[0];
  const int64_t tokens = args.q->shape[1];
  p.heads = size_at_least("q", *args.q, 2, "H", 1);
  p.key_dim = size_at_least("q", *args.q, 3, "K", 1);
  const DTypes dtype = dtype_of("q", p.q);
  arguments.input(p.k, "k", args.k, {dtype, "B, T, H, K", {batch, tokens, p.heads, p.key_dim}});
  p.key_is_query = !p.k;
  if (p.key_is_query) p.k = p.q;
  arguments.input(p.v, "v", args.v,
                  {dtype, "B, T, H or 1, V", {batch, tokens, kAnySize, kAnySize}});
  p.value_dim = size_at_least("v", *args.v, 3, "V", 1);
  p.shared_value = args.v->shape[2] != p.heads;
  if (p.shared_value && args.v->shape[2] != 1) {
    fail(DK_ERROR_SHAPE, "v: expected H = ", p.heads, " heads or one, got shape ",
         describe_shape(*args.v));
  }
  p.sequences = read_sequences(arguments, batch, tokens, args.cu_seqlens, nullptr, false);
  // Kernels size their workspaces by parts of these products.
  check_element_count("the states of q and v",
                      std::array{p.sequences.count, p.heads, p.key_dim, p.value_dim});
  check_element_count("the states of all tokens",
                      std::array{batch, tokens, p.heads, p.key_dim, p.value_dim});
}

void read_decay(const dk_linear_attention_args& args, Arguments& arguments, Problem& p) {
  forbid("decay", args.decay != nullptr && args.g != nullptr, "beside g");
  arguments.input(p.decay, "decay", args.decay, {kFloating, "H", {p.heads}});
  p.g_per_token = args.g != nullptr && args.g->ndim > 1;
  if (p.g_per_token) {
    arguments.input(p.g, "g", args.g,
                    {kFloating, "B, T, H", {p.sequences.batch, p.sequences.tokens, p.heads}});
    return;
  }
  View<1> g;
  arguments.input(g, "g", args.g, {kFloating, "H", {p.heads}});
  p.g = {g.data, g.dtype, {0, 0, g.stride[0]}};
}

}  // namespace

void read_inputs(const dk_linear_attention_args& args, Arguments& arguments, Problem& p) {
  read_tokens(args, arguments, p);
  read_decay(args, arguments, p);
  arguments.input(p.initial_state, "initial_state", args.initial_state,
                  {kFloating, "N, H, K, V", {p.sequences.count, p.heads, p.key_dim, p.value_dim}});
  p.scale = read_scale(args.scale, p.key_dim);
  p.strict = args.strict != 0;
  p.decay_last = args.decay_last != 0;
  p.device = arguments.device();
}

Problem validate(const dk_linear_attention_args& args) {
  Problem p;
  Arguments arguments;
  read_inputs(args, arguments, p);
  const int64_t batch = p.sequences.batch;
  const int64_t tokens = p.sequences.tokens;
  require("o", args.o);
  arguments.output(p.o, "o", args.o,
                   {dtype_of("q", p.q), "B, T, H, V", {batch, tokens, p.heads, p.value_dim}});
  arguments.output(p.final_state, "final_state", args.final_state,
                   {kFloating, "N, H, K, V", {p.sequences.count, p.heads, p.key_dim, p.value_dim}},
                   "initial_state");
  arguments.output(p.history, "history", args.history,
                   {kFloating, "B, T, H, K, V", {batch, tokens, p.heads, p.key_dim, p.value_dim}});
  attach_states(p.sequences, arguments, args.initial_state, args.final_state);
  return p;
}

}  // namespace dk::linear_attention
