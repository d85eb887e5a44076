// The steps of the wide kernels' backward pass. In the terms of wide/passes.h, with
// P = mask * Q K^T, G = mask * dO V^T, and dS' the gradient of the state that a chunk leaves:
//
//   dQ = G K + (read * dO) S^T         dV = P^T dO + write * K dS'
//   dK = G^T Q + (write * V) dS'^T     dS = D(0, C) dS' + Q^T (read * dO)
#include "ops/linear_attention/cuda/wide/pipeline.h"
#include "ops/linear_attention_backward/cuda/wide_decay.h"
#include "ops/linear_attention_backward/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::linear_attention {
namespace wide {
namespace {

class Backward {
 public:
  Backward(const backward::Problem& p, Pipeline& steps)
      : p_(p),
        f_(p.forward),
        steps_(steps),
        wants_decay_(p.grad_g || p.grad_per_head),
        stateless_{.first = !f_.initial_state},
        gradless_{.last = !p.grad_final_state} {}

  void run() {
    if (f_.sequences.cu_seqlens) zero_gaps();
    q_ = steps_.operand(f_.q, f_.heads, f_.key_dim);
    k_ = f_.key_is_query ? q_ : steps_.operand(f_.k, f_.heads, f_.key_dim);
    v_ = steps_.operand(f_.v, steps_.value_heads(), f_.value_dim);
    grad_o_ = steps_.operand(p_.grad_o, f_.heads, f_.value_dim);
    mask_scores();
    carry_states();
    write_grad_v();
    write_grad_keys();
    if (wants_decay_) write_grad_decay();
  }

 private:
  void zero_gaps() {
    const auto heads = static_cast<int>(f_.heads);
    const int64_t* g_stride = p_.grad_g.stride;
    const View<4> grad_g = {p_.grad_g.data, p_.grad_g.dtype, {0, g_stride[1], g_stride[2], 0}};
    steps_.launch(close_gaps, Gaps{{{p_.grad_q, f_.key_dim},
                                    {p_.grad_k, f_.key_dim},
                                    {p_.grad_v, f_.value_dim},
                                    {grad_g, 1}},
                                   {heads, heads, static_cast<int>(steps_.value_heads()), heads}});
  }

  void mask_scores() {
    const int size = steps_.frame().chunks.size;
    masking_.scores = steps_.scores(q_, k_);
    masking_.grad_scores = steps_.scores(grad_o_, v_);
    masking_.masked = steps_.take_operand(Rows::kPositions, size);
    masking_.grad_masked = steps_.take_operand(Rows::kPositions, size);
    masking_.symmetric = f_.key_is_query;
    if (wants_decay_) masking_.shares = steps_.take_floats(Rows::kPositions, size / kSide + 1);
    shares_.within = masking_.shares;
    steps_.launch(mask, masking_);
  }

  void carry_states() {
    if (p_.grad_final_state || steps_.chains())
      written_ = steps_.weighted(f_.v, v_, Weight::kWrite);
    states_ = steps_.carry({}, f_.initial_state, {}, k_, written_);
    if (states_ || p_.grad_initial_state)
      read_ = steps_.weighted(p_.grad_o, grad_o_, Weight::kRead);

    Scan back;
    back.reverse = true;
    if (wants_decay_ && states_ && (p_.grad_final_state || steps_.chains())) {
      shares_.dots_each = scan_blocks(f_.key_dim, f_.value_dim);
      back.dots = steps_.take<float>(steps_.frame().chunks.slots * f_.heads * shares_.dots_each);
      back.others = states_;
      back.without_others = stateless_;
      shares_.dots = back.dots;
    }
    grad_states_ = steps_.carry(back, p_.grad_final_state, p_.grad_initial_state, q_, read_);
  }

  void write_grad_v() {
    const Term within = {masking_.masked, grad_o_, Form::kAtB, Depth::kLaterTokens};
    if (!grad_states_ && !f_.shared_value) {
      steps_.write_product({within}, p_.grad_v, f_.value_dim);
      return;
    }
    Joining joining = {
        {}, {}, gradless_, Weight::kWrite, {p_.grad_v, f_.value_dim}, f_.shared_value};
    if (grad_states_) {
      joining.across = across({k_, grad_states_, Form::kAB, Depth::kChannels, gradless_});
      if (wants_decay_) joining.shares = steps_.take_floats(Rows::kPositions, 1);
      joining.partner = {f_.v, f_.value_dim};
      shares_.writes = joining.shares;
    }
    joining.within = steps_.product(within, Rows::kPositions, f_.value_dim);
    steps_.launch(join, joining);
  }

  void write_grad_keys() {
    const Matrix& g = masking_.grad_masked;
    const Term reads = {states_ ? read_ : Matrix{}, states_, Form::kABt, Depth::kChannels,
                        stateless_};
    const Term writes = {grad_states_ ? written_ : Matrix{}, grad_states_, Form::kABt,
                         Depth::kChannels, gradless_};
    if (f_.key_is_query) {
      steps_.write_product({{g, q_, Form::kAB, Depth::kTokens}, reads, writes}, p_.grad_q,
                           f_.key_dim);
      return;
    }
    steps_.write_product({{g, k_, Form::kAB, Depth::kEarlierTokens}, reads}, p_.grad_q, f_.key_dim);
    steps_.write_product({{g, q_, Form::kAtB, Depth::kLaterTokens}, writes}, p_.grad_k, f_.key_dim);
  }

  void write_grad_decay() {
    if (states_) {
      const Matrix read = across({q_, states_, Form::kAB, Depth::kChannels, stateless_});
      shares_.reads = steps_.take_floats(Rows::kPositions, 1);
      steps_.launch(join, Joining{{},
                                  read,
                                  stateless_,
                                  Weight::kRead,
                                  {},
                                  false,
                                  shares_.reads,
                                  {p_.grad_o, f_.value_dim}});
    }
    const View<1>& per_head = p_.grad_per_head;
    const int slots = steps_.frame().chunks.slots;
    const bool adds_chunks = per_head && slots != 1;
    shares_.per_token = p_.grad_g;
    shares_.per_chunk = {per_head.data, per_head.dtype, {0, per_head.stride[0]}};
    if (adds_chunks) {
      shares_.per_chunk = {steps_.take<float>(slots * f_.heads), DK_FLOAT32, {f_.heads, 1}};
    }
    steps_.launch(gather_shares, shares_);
    if (adds_chunks) steps_.launch(add_chunks, shares_.per_chunk, per_head);
  }

  Matrix across(const Term& term) { return steps_.product(term, Rows::kPositions, f_.value_dim); }

  const backward::Problem& p_;
  const Problem& f_;
  Pipeline& steps_;
  bool wants_decay_;
  Ends stateless_, gradless_;  // Where S or dS' is zero
  Matrix q_, k_, v_, grad_o_;
  Matrix read_, written_;        // read * dO, write * V
  Matrix states_, grad_states_;  // S, dS'
  Masking masking_;
  DecayShares shares_;
};

size_t walk(const backward::Problem& p, const Context& context, const Multiplier& multiplier,
            bool launches) {
  Pipeline steps(p.forward, context, multiplier, launches);
  Backward(p, steps).run();
  return steps.workspace_bytes();
}

Verdict supports_backward(const backward::Problem& p, const Context& context) {
  if (p.grad_history) return declines("it takes no gradient of the history");
  return supports(p.forward, context, {p.grad_o, p.grad_q, p.grad_k, p.grad_v});
}

template <const Multiplier& kMultiplier>
using Row = Walks<backward::Problem, walk, kMultiplier>;

}  // namespace
}  // namespace wide

#ifdef DK_WITH_SM90
constinit const Kernel<backward::Problem> backward::kCudaHopperWide = {
    .name = "cuda_hopper_wide",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = wide::supports_backward,
    .workspace_bytes = wide::Row<wide::kHopper>::workspace_bytes,
    .run = wide::Row<wide::kHopper>::run};
#endif

constinit const Kernel<backward::Problem> backward::kCudaWide = {
    .name = "cuda_wide",
    .backend = Backend::kCuda,
    .supports = wide::supports_backward,
    .workspace_bytes = wide::Row<wide::kPortable>::workspace_bytes,
    .run = wide::Row<wide::kPortable>::run};

}  // namespace dk::linear_attention
