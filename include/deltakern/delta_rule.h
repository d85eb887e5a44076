/* The gated delta rule, its gradients and its segment summary. */
#ifndef DELTAKERN_DELTA_RULE_H_
#define DELTAKERN_DELTA_RULE_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Delta rule ----------------------------------------------------------------------------- */

typedef int32_t dk_decay_form;
enum {
  DK_DECAY_LOG = 0,      /* g is the log decay. -inf clears the state. */
  DK_DECAY_SOFTPLUS = 1, /* -exp(a_log) * softplus(g + dt_bias) */
  DK_DECAY_BOUNDED = 2   /* lower_bound * sigmoid(exp(a_log) * (g + dt_bias)) */
};

typedef int32_t dk_gate_form;
enum {
  DK_GATE_ACTIVATED = 0,
  DK_GATE_SIGMOID = 1,
  DK_GATE_TWICE_SIGMOID = 2 /* 2 * sigmoid for beta and erase; sigmoid for write. */
};

typedef int32_t dk_state_layout;
enum { DK_STATE_KV = 0 /* [slots, Hv, K, V] */, DK_STATE_VK = 1 /* [slots, Hv, V, K] */ };

typedef int32_t dk_head_order;
enum {
  DK_HEADS_GROUPED = 0, /* Value heads use key heads 0, 0, 1, 1. */
  DK_HEADS_TILED = 1    /* Value heads use key heads 0, 1, 0, 1. */
};

/* The gated delta rule, for prefill and decode alike. Per token and value head, with S of K x V:
 *
 *     S <- Diag(exp g) S Diag(exp value_decay)
 *     u  = beta * (write * v - S^T (erase * k))
 *     S <- S + k u^T
 *     o  = scale * S^T q
 *
 * GDN has a g per head and beta, KDA a g per channel and beta, GDN-2 a g per channel, erase and
 * write. An absent decay is 0 and an absent gate is 1. Gates may have any floating dtype.
 */
typedef struct dk_delta_rule_args {
  size_t struct_size;
  const dk_tensor* q;             /* [B, T, Hk, K] */
  const dk_tensor* k;             /* [B, T, Hk, K], q's dtype */
  const dk_tensor* v;             /* [B, T, Hv, V], q's dtype; Hk divides Hv */
  const dk_tensor* g;             /* [B, T, Hv] or [B, T, Hv, K] */
  const dk_tensor* beta;          /* [B, T, Hv] or [B, T, Hv, V]; not with erase or write */
  const dk_tensor* erase;         /* [B, T, Hv] or [B, T, Hv, K] */
  const dk_tensor* write;         /* [B, T, Hv] or [B, T, Hv, V] */
  const dk_tensor* value_decay;   /* [B, T, Hv, V], always a log decay */
  const dk_tensor* a_log;         /* [Hv]; raw decay forms only */
  const dk_tensor* dt_bias;       /* [Hv], or [Hv, K] if g is per channel; raw decay forms only */
  const dk_tensor* cu_seqlens;    /* [N + 1] int32 or int64, with B = 1. Without it, N = B. */
  const dk_tensor* initial_state; /* See `state_layout`; any floating dtype. NULL: zeros. */
  const dk_slots* slots;
  const dk_tensor* o;           /* Out: [B, T, Hv, V], q's dtype. Rows of no sequence are zeroed. */
  const dk_tensor* final_state; /* Out, optional. The same view as `initial_state`, or disjoint. */
  const double* scale;          /* NULL: K^-1/2 */
  const double* qk_eps;         /* NULL: 1e-6 */
  double lower_bound;           /* Negative; DK_DECAY_BOUNDED only. */
  dk_decay_form decay_form;
  dk_gate_form gate_form;
  dk_state_layout state_layout;
  dk_head_order head_order;
  int64_t normalize_qk; /* Non-zero: q and k become x / sqrt(sum x^2 + qk_eps). */
} dk_delta_rule_args;

DK_API dk_status dk_delta_rule(const dk_delta_rule_args* args, const dk_call* call);
DK_API dk_status dk_delta_rule_plan(const dk_delta_rule_args* args, const dk_call* call,
                                    dk_plan* plan);

/* ---- Delta rule: backward ------------------------------------------------------------------- */

/* The gradients of a dk_delta_rule call. States are recomputed, so the forward call keeps nothing.
 * It needs a workspace. Equal calls give equal bits; DK_CALL_INVARIANT does not cover splits.
 *
 * A gradient has the shape of its tensor, and is overwritten, not added to. Those of q, k, v and o
 * have q's dtype; the others may have any floating dtype. A raw gate's gradient is that of the raw
 * value. Tokens of no sequence, and of padding sequences, get zeros.
 *
 * State gradients are laid out by `state_layout`, and have one row per sequence, not per slot.
 * `grad_initial_state` is that of the state which the sequence started from, be it zeros.
 */
typedef struct dk_delta_rule_backward_args {
  size_t struct_size;
  /* The forward call, its inputs unchanged. `o`, `final_state` and write slots are not used. */
  const dk_delta_rule_args* forward;
  const dk_tensor* grad_o;
  const dk_tensor* grad_final_state; /* NULL: zeros. */
  const dk_tensor* grad_q;           /* Out, as are all that follow. */
  const dk_tensor* grad_k;
  const dk_tensor* grad_v;
  const dk_tensor* grad_g; /* Optional from here on. That of an absent input is refused. */
  const dk_tensor* grad_beta;
  const dk_tensor* grad_erase;
  const dk_tensor* grad_write;
  const dk_tensor* grad_value_decay;
  const dk_tensor* grad_a_log;
  const dk_tensor* grad_dt_bias;
  const dk_tensor* grad_initial_state; /* Needs no `initial_state`. */
} dk_delta_rule_backward_args;

DK_API dk_status dk_delta_rule_backward(const dk_delta_rule_backward_args* args,
                                        const dk_call* call);
DK_API dk_status dk_delta_rule_backward_plan(const dk_delta_rule_backward_args* args,
                                             const dk_call* call, dk_plan* plan);

/* ---- Delta rule: segment summary ------------------------------------------------------------ */

/* What each sequence does to the delta rule's state, whichever state it starts from:
 *
 *     S_out = transition S_in + offset
 *
 * Inputs and options are those of dk_delta_rule_args. An empty sequence gives the identity and
 * zeros. DK_STATE_VK transposes both results. The call needs a workspace on every device.
 */
typedef struct dk_delta_rule_summary_args {
  size_t struct_size;
  const dk_tensor* k;
  const dk_tensor* v;
  const dk_tensor* g;
  const dk_tensor* beta; /* [B, T, Hv] only: else each value channel has its own transition. */
  const dk_tensor* erase;
  const dk_tensor* write;
  const dk_tensor* value_decay; /* Refused, for the same reason. */
  const dk_tensor* a_log;
  const dk_tensor* dt_bias;
  const dk_tensor* cu_seqlens;
  const dk_tensor* transition; /* Out: [N, Hv, K, K], float32 or float64 */
  const dk_tensor* offset;     /* Out: [N, Hv, K, V] or [N, Hv, V, K], float32 or float64 */
  const double* qk_eps;
  double lower_bound;
  dk_decay_form decay_form;
  dk_gate_form gate_form;
  dk_state_layout state_layout;
  dk_head_order head_order;
  int64_t normalize_qk;
} dk_delta_rule_summary_args;

DK_API dk_status dk_delta_rule_summary(const dk_delta_rule_summary_args* args, const dk_call* call);
DK_API dk_status dk_delta_rule_summary_plan(const dk_delta_rule_summary_args* args,
                                            const dk_call* call, dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_DELTA_RULE_H_ */
