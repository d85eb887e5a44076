#include "ops/superposition/problem.h"

#include <algorithm>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/error.h"

namespace dk::superposition {
namespace {

// Calls `read` with what a tensor like the streams must be.
template <class Read>
void like_streams(const Problem& p, Read read) {
  read({dtype_of("local", p.streams[0]), "B, H, T, D", {p.batch, p.heads, p.tokens, p.channels}});
}

// The same for the gates. `read` fills `view`, which then gains an axis of heads if it has none.
template <class Read>
void like_gates(const Problem& p, View<4>& view, Read read) {
  if (!p.shared_gates) return read({kFloating, "B, H, T, 3", {p.batch, p.heads, p.tokens, 3}});
  read({kFloating, "B, T, 3", {p.batch, p.tokens, 3}});
  std::rotate(view.stride + 1, view.stride + 3, view.stride + 4);
}

void read_inputs(const dk_superposition_args& args, Arguments& arguments, Problem& p) {
  require("local", args.local);
  require("sparse", args.sparse);
  require("compressed", args.compressed);
  forbid("weights", args.weights != nullptr && args.logits != nullptr, "beside logits");
  arguments.input(p.streams[0], "local", args.local,
                  {kFloating, "B, H, T, D", {kAnySize, kAnySize, kAnySize, kAnySize}});
  p.batch = args.local->shape[0];
  p.heads = args.local->shape[1];
  p.tokens = args.local->shape[2];
  p.channels = size_at_least("local", *args.local, 3, "D", 1);
  p.device = arguments.device();
  like_streams(p, [&](const Expected& expected) {
    arguments.input(p.streams[1], "sparse", args.sparse, expected);
    arguments.input(p.streams[2], "compressed", args.compressed, expected);
  });

  p.softmax = args.logits != nullptr;
  const char* name = p.softmax ? "logits" : "weights";
  const dk_tensor* gates = p.softmax ? args.logits : args.weights;
  if (gates == nullptr) return;
  if (gates->ndim != 3 && gates->ndim != 4) {
    fail(DK_ERROR_SHAPE, name, ": expected shape [B, T, 3] or [B, H, T, 3], got ",
         describe_shape(*gates));
  }
  p.shared_gates = gates->ndim == 3;
  like_gates(p, p.gates,
             [&](const Expected& expected) { arguments.input(p.gates, name, gates, expected); });
}

}  // namespace

Problem validate(const dk_superposition_args& args) {
  Problem p;
  Arguments arguments;
  read_inputs(args, arguments, p);
  require("output", args.output);
  like_streams(p, [&](const Expected& expected) {
    arguments.output(p.output, "output", args.output, expected, "local");
  });
  return p;
}

backward::Problem backward::validate(const dk_superposition_backward_args& args) {
  Problem p;
  Arguments arguments;
  read_inputs(*args.forward, arguments, p.forward);
  p.device = p.forward.device;
  require("grad_output", args.grad_output);
  const bool logits = args.forward->logits != nullptr;
  forbid("grad_logits", args.grad_logits != nullptr && !logits, "without logits");
  forbid("grad_weights", args.grad_weights != nullptr && args.forward->weights == nullptr,
         "without weights");
  like_streams(p.forward, [&](const Expected& expected) {
    arguments.input(p.grad_output, "grad_output", args.grad_output, expected);
    arguments.output(p.grad_streams[0], "grad_local", args.grad_local, expected);
    arguments.output(p.grad_streams[1], "grad_sparse", args.grad_sparse, expected);
    arguments.output(p.grad_streams[2], "grad_compressed", args.grad_compressed, expected);
  });
  like_gates(p.forward, p.grad_gates, [&](const Expected& expected) {
    arguments.output(p.grad_gates, logits ? "grad_logits" : "grad_weights",
                     logits ? args.grad_logits : args.grad_weights, expected);
  });
  return p;
}

}  // namespace dk::superposition
