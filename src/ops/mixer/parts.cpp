// The mixer as the convolution, the delta rule and the gated norm, each through its own table.
//
// A GPU launch can fail, so there the rule leaves its states in the workspace, and one last launch
// of the mixer's own stores them. That launch also runs the sequences too short to be handed over:
// decode rows, and those that go to a journal or to token slots. The host's kernels cannot fail, so
// it needs that launch only for a journal or token slots.
//
// Checkpoints come from further runs of the rule that write no outputs.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/dispatch.h"
#include "core/fallback.h"
#include "ops/causal_conv/kernels.h"
#include "ops/delta_rule/kernels.h"
#include "ops/gated_norm/kernels.h"
#include "ops/mixer/carver.h"
#include "ops/mixer/kernels.h"
#include "ops/mixer/relay.h"
#include "ops/mixer/staging.h"
#include "platform/cpu/threads.h"

#ifdef DK_WITH_SM90
#include "platform/cuda/hopper.h"
#endif

namespace dk::mixer {
namespace {

// Whether a tensor's rows can be seen as one, and that view.
bool rows_join(const View<4>& view, const Sequences& sequences) {
  return sequences.batch == 1 || sequences.tokens == 1 ||
         view.stride[0] == sequences.tokens * view.stride[1];
}
void join_rows(View<4>& view, const Sequences& sequences) {
  if (sequences.tokens == 1) view.stride[1] = view.stride[0];
  view.stride[0] = 0;
}

// The longest sequence that the last launch runs itself, or Handover::kNone without that launch.
int64_t handover_limit(const Problem& p, const Context& context) {
  if (p.journal || p.token_slots) return std::max(p.capacity, p.slots_per_sequence);
  const bool packed = static_cast<bool>(p.rule.sequences.cu_seqlens);
  if (context.device.type == DK_DEVICE_CPU || (!p.conv_state && !packed)) return Handover::kNone;
#ifdef DK_WITH_CUDA
  constexpr int64_t kLongestDecode = 4;
  Problem last = p;
  last.checkpoints = {};
  last.handover.limit = kLongestDecode;
  if (packed && kCudaStep.supports(last, context).kind == Verdict::kAccepts) return kLongestDecode;
#endif
  return 0;
}

class Parts {
 public:
  // `together` is optional, and runs the three ops in place of their tables.
  Parts(const Problem& problem, const Context& context, uintptr_t workspace,
        const Kernel<Trio>* together)
      : p_(problem), context_(context), together_(together), carver_(workspace) {
    const delta_rule::Problem& rule = p_.rule;
    const int64_t count = rule.sequences.count;
    p_.handover.limit = handover_limit(p_, context);
    mixed_ =
        carver_.dense(p_.qkv.dtype, {rule.sequences.batch, rule.sequences.tokens, p_.channels()});
    if (p_.handover && p_.conv_state) {
      const bool keys_dense = rule.final_state.stride[2] == 1;
      View<4>& staged = p_.handover.staged;
      // The pool's dtype would round a state with its journal applied. CUDA's steps take no other.
      const bool widens = p_.journal && context.device.type == DK_DEVICE_CPU;
      staged = carver_.dense(widens ? p_.journal.dtype : rule.final_state.dtype,
                             {count, rule.value_heads, keys_dense ? rule.value_dim : rule.key_dim,
                              keys_dense ? rule.key_dim : rule.value_dim});
      if (keys_dense) std::swap(staged.stride[2], staged.stride[3]);
    }
    if (p_.journal) {
      staging_.histories = carver_.dense(p_.journal.dtype, {count, p_.channels(), p_.columns});
    }
    if (stages()) {
      staging_.indices = carver_.dense(DK_INT64, {Staging::index_count(p_)}).pointer<int64_t>();
    }
  }

  [[nodiscard]] size_t workspace_bytes() const { return carver_.used() + shared_bytes(); }

  [[nodiscard]] Trio trio() const { return {convolution(), main_pass(), norm()}; }

  void run() const {
    const size_t bytes = shared_bytes();
    // Strict mode, or a malformed thread count, must refuse before anything is written.
    if (context_.device.type == DK_DEVICE_CPU) cpu::thread_count(context_);
    for_each(bytes,
             [](const Op& op, const Call& call) { report_falls(op, choose(Rows(op), call)); });
    if (stages()) stage();
    if (together_ != nullptr) together_->run(trio(), shared_context());
    for_each(bytes,
             [](const Op& op, const Call& call) { dispatch(op, call, CallProfile::nested()); });
    // The norm's gate may have turned unused rows into NaN.
    if (!p_.handover && context_.device.type == DK_DEVICE_CPU) zero_unused_outputs(p_);
  }

 private:
  [[nodiscard]] bool stages() const { return p_.handover || p_.checkpoints.per_sequence > 0; }

  void stage() const {
#ifdef DK_WITH_CUDA
    if (context_.device.type == DK_DEVICE_CUDA) return launch_staging(p_, staging_, context_);
#endif
    cpu::parallel_for(context_, p_.rule.sequences.count, [&](int64_t n) {
      static_cast<void>(
          Stager<double>(p_, staging_, n, 0, 1).run());  // Validation found no faults.
    });
  }

  // The parts use the rest of the workspace in turn.
  [[nodiscard]] size_t shared_bytes() const {
    size_t bytes = together_ != nullptr ? together_->workspace_bytes(trio(), context_) : 0;
    for_each(0, [&](const Op& op, const Call& call) {
      bytes = std::max(bytes, choose(Rows(op), call).row->workspace_bytes(call));
    });
    return bytes;
  }

  [[nodiscard]] Context shared_context() const {
    Context context = context_;
    context.workspace = carver_.next();
    return context;
  }

  // Calls `visit(op, call)` for each part, in the order in which they run. Outside kernels are left
  // out: they need arguments that the ABI would take, which these problems are not.
  template <class Visit>
  void for_each(size_t bytes, const Visit& visit) const {
    const bool on_host = context_.device.type == DK_DEVICE_CPU;
    const dk_call options = {
        .workspace = carver_.next(), .workspace_bytes = bytes, .backend = on_host ? "cpu" : "cuda"};
    const Context context = shared_context();
    const auto part = [&](const Op& op, const auto& problem) {
      visit(Op{op.name, op.built_in}, Call{&problem, nullptr, &options, context});
    };
    if (together_ == nullptr) {
      part(causal_conv::op, convolution());
      for (int64_t j = 0; j < p_.checkpoints.per_sequence; ++j) {
        part(delta_rule::op, checkpoint_pass(j));
      }
      part(delta_rule::op, main_pass());
      part(gated_norm::op, norm());
    }
    if (p_.handover) {
      Problem last = p_;
      last.checkpoints = {};
      part(op, last);
    }
  }

  [[nodiscard]] causal_conv::Problem convolution() const {
    causal_conv::Problem conv = {.device = p_.device,
                                 .sequences = p_.rule.sequences,
                                 .channels = p_.channels(),
                                 .width = p_.width,
                                 .initial_columns = p_.conv_state ? p_.columns : 0,
                                 .x = p_.qkv,
                                 .y = mixed_,
                                 .weight = p_.conv_weight,
                                 .bias = p_.conv_bias,
                                 .initial_state = p_.journal ? staging_.histories : p_.conv_state,
                                 .activation = DK_ACTIVATION_SILU};
    Sequences& sequences = conv.sequences;
    if (p_.handover) {
      sequences.final_slots = kNoSlot;
    } else {
      conv.final_state = conv.initial_state;
      conv.final_columns = conv.initial_columns;
    }
    if (p_.journal) {
      sequences.read_slots = sequences.write_slots = sequences.fresh = {};
      sequences.first_valid_slot = 0;
      sequences.initial_slots = sequences.count;
    }
    return conv;
  }

  // The rule on the convolution's output, from the states that the call starts with.
  [[nodiscard]] delta_rule::Problem from_start() const {
    delta_rule::Problem rule = rule_on(p_, mixed_);
    if (p_.journal) {
      rule.initial_state = p_.handover.staged;
      rule.sequences.initial_slots = rule.sequences.count;
    }
    return rule;
  }

  static void use_slots(const PassIndices& pass, Sequences& sequences) {
    sequences.read_slots = {pass.read, DK_INT64, {1}};
    sequences.write_slots = {pass.write, DK_INT64, {1}};
    sequences.fresh = {pass.fresh, DK_INT64, {1}};
    sequences.first_valid_slot = 0;
  }

  [[nodiscard]] delta_rule::Problem main_pass() const {
    delta_rule::Problem rule = from_start();
    if (!p_.handover) return rule;
    use_slots(staging_.main_pass(p_), rule.sequences);
    rule.final_state = p_.handover.staged;
    if (rule.final_state) rule.sequences.final_slots = rule.sequences.count;
    return rule;
  }

  [[nodiscard]] delta_rule::Problem checkpoint_pass(int64_t j) const {
    delta_rule::Problem rule = from_start();
    Sequences& sequences = rule.sequences;
    for (View<4>* view : {&rule.q, &rule.k, &rule.v, &rule.g, &rule.beta}) {
      join_rows(*view, sequences);
    }
    const PassIndices pass = staging_.checkpoint_pass(p_, j);
    use_slots(pass, sequences);
    sequences.cu_seqlens = {pass.boundaries, DK_INT64, {1}};
    sequences.count *= 2;
    sequences.tokens *= std::exchange(sequences.batch, 1);
    rule.o = {};
    rule.final_state = p_.checkpoints.state;
    sequences.final_slots = p_.checkpoints.pool_slots;
    if (j > 0) {
      rule.initial_state = rule.final_state;
      sequences.initial_slots = sequences.final_slots;
    }
    return rule;
  }

  // In place, on the rule's output in y.
  [[nodiscard]] gated_norm::Problem norm() const {
    const delta_rule::Problem& rule = p_.rule;
    return {.device = p_.device,
            .rows = rule.sequences.batch * rule.sequences.tokens * rule.value_heads,
            .tokens = rule.sequences.tokens,
            .heads = rule.value_heads,
            .channels = rule.value_dim,
            .x = rule.o,
            .z = p_.z,
            .y = rule.o,
            .weight = p_.norm_weight,
            .eps = p_.eps,
            .weight_shift = p_.weight_shift,
            .gate = p_.norm_gate};
  }

  Problem p_;
  const Context& context_;
  const Kernel<Trio>* together_;
  Carver carver_;
  View<3> mixed_;  // The convolution's output
  Staging staging_;
};

Verdict supports(const Problem& p, const Context& context) {
  const Sequences& sequences = p.rule.sequences;
  const int64_t kept = std::max(p.capacity, p.slots_per_sequence);
  if (p.handover) return declines("it is the caller");
  if (sequences.count == 0 || sequences.tokens == 0) return declines("there are no tokens");
  if (sequences.tokens <= kept)
    return declines("every token goes to the journal or to token_slots");
  if (context.invariant && kept > 0) {
    return misses("with a journal or token_slots, its bits depend on a sequence's length");
  }
  if (p.checkpoints.per_sequence > 0 &&
      !(rows_join(p.rule.g, sequences) && rows_join(p.rule.beta, sequences))) {
    return misses("checkpoints need g and beta with evenly spaced tokens across rows");
  }
  return accepts();
}

// Kernels choose by alignment, so planning uses an address that is aligned as a workspace is.
constexpr uintptr_t kPlannedWorkspace = DK_WORKSPACE_ALIGNMENT;

template <const Kernel<Trio>* kTogether>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return Parts(p, context, kPlannedWorkspace, kTogether).workspace_bytes();
}

template <const Kernel<Trio>* kTogether>
void run(const Problem& p, const Context& context) {
  Parts(p, context, reinterpret_cast<uintptr_t>(context.workspace), kTogether).run();
}

constexpr Kernel<Problem> parts_row(const char* name, Backend backend) {
  return {.name = name,
          .backend = backend,
          .supports = supports,
          .workspace_bytes = workspace_bytes<nullptr>,
          .run = run<nullptr>};
}

#ifdef DK_WITH_SM90
Verdict relay_supports(const Problem& p, const Context& context) {
  if (const Verdict verdict = supports(p, context); verdict.kind != Verdict::kAccepts) {
    return verdict;
  }
  if (p.checkpoints.per_sequence > 0) return declines("it takes no checkpoints");
  return kHopperRelay.supports(Parts(p, context, kPlannedWorkspace, &kHopperRelay).trio(), context);
}
#endif

}  // namespace

constinit const Kernel<Problem> kCudaParts = parts_row("cuda_parts", Backend::kCuda);
constinit const Kernel<Problem> kCpuParts = parts_row("cpu_parts", Backend::kCpu);

#ifdef DK_WITH_SM90
constinit const Kernel<Problem> kCudaHopperRelay = {
    .name = "cuda_hopper_relay",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = relay_supports,
    .workspace_bytes = workspace_bytes<&kHopperRelay>,
    .run = run<&kHopperRelay>};
#endif

}  // namespace dk::mixer
