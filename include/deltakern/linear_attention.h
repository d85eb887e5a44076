/* Decayed linear attention and its gradients. */
#ifndef DELTAKERN_LINEAR_ATTENTION_H_
#define DELTAKERN_LINEAR_ATTENTION_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Linear attention ----------------------------------------------------------------------- */

/* The delta rule without erasing. Per token and head, with S of K x V, in this order by default:
 *
 *     decay   S <- gamma S           gamma is exp(g), or `decay`, or 1 without either
 *     write   S <- S + k v^T
 *     read    o  = scale * S^T q
 *
 * `strict` puts the read before the write, and `decay_last` puts the decay after both. The Dragon
 * Hatchling model sets the two, leaves out k, and has a scale of 1.
 *
 * g, decay, the states and the history may have any floating dtype. Most calls need a workspace.
 */
typedef struct dk_linear_attention_args {
  size_t struct_size;
  const dk_tensor* q;     /* [B, T, H, K] */
  const dk_tensor* k;     /* [B, T, H, K], q's dtype. NULL: q is the key too. */
  const dk_tensor* v;     /* [B, T, H, V], or [B, T, 1, V] for all heads; q's dtype */
  const dk_tensor* g;     /* [H] or [B, T, H]: the log decay. -inf clears the state. */
  const dk_tensor* decay; /* [H]: the multiplier itself, which may be 0 or negative; not with g */
  const dk_tensor* cu_seqlens;    /* [N + 1] int32 or int64, with B = 1. Without it, N = B. */
  const dk_tensor* initial_state; /* [N, H, K, V]. NULL: zeros. */
  const dk_tensor* o;           /* Out: [B, T, H, V], q's dtype. Rows of no sequence are zeroed. */
  const dk_tensor* final_state; /* Out, optional. The same view as `initial_state`, or disjoint. */
  /* Out, optional: [B, T, H, K, V], the state that each token finds, before any of its steps. A
   * sequence's first is its initial state. Rows of no sequence are zeroed. */
  const dk_tensor* history;
  const double* scale; /* NULL: K^-1/2 */
  int64_t strict;      /* Non-zero: a token does not see its own write. */
  int64_t decay_last;  /* Non-zero: a token decays the state after its write and its read. */
} dk_linear_attention_args;

DK_API dk_status dk_linear_attention(const dk_linear_attention_args* args, const dk_call* call);
DK_API dk_status dk_linear_attention_plan(const dk_linear_attention_args* args, const dk_call* call,
                                          dk_plan* plan);

/* ---- Linear attention: backward ------------------------------------------------------------- */

/* The gradients of a dk_linear_attention call. States are recomputed, so the forward call keeps
 * nothing, and nothing is divided by the decay, so `grad_decay` is exact at 0. It needs a
 * workspace. Equal calls give equal bits; DK_CALL_INVARIANT does not cover splits.
 *
 * A gradient has the shape of its tensor, and is overwritten, not added to. Those of q, k, v and o
 * have q's dtype; the others may have any floating dtype. Tokens of no sequence get zeros.
 */
typedef struct dk_linear_attention_backward_args {
  size_t struct_size;
  /* The forward call, its inputs unchanged. `o`, `final_state` and `history` are not used. */
  const dk_linear_attention_args* forward;
  const dk_tensor* grad_o;
  const dk_tensor* grad_final_state; /* NULL: zeros. */
  const dk_tensor* grad_history;     /* NULL: zeros. Only the recurrent kernels take one. */
  const dk_tensor* grad_q;           /* Out, as are all that follow. Without k, the key's too. */
  const dk_tensor* grad_k;           /* Given exactly when k is. */
  const dk_tensor* grad_v;           /* That of a shared v is the sum over the heads. */
  const dk_tensor* grad_g; /* Optional from here on. That of an absent input is refused. */
  const dk_tensor* grad_decay;
  const dk_tensor* grad_initial_state; /* Needs no `initial_state`. */
} dk_linear_attention_backward_args;

DK_API dk_status dk_linear_attention_backward(const dk_linear_attention_backward_args* args,
                                              const dk_call* call);
DK_API dk_status dk_linear_attention_backward_plan(const dk_linear_attention_backward_args* args,
                                                   const dk_call* call, dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_LINEAR_ATTENTION_H_ */
