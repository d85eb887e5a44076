/* The causal convolution and its gradients. */
#ifndef DELTAKERN_CAUSAL_CONV_H_
#define DELTAKERN_CAUSAL_CONV_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t dk_activation;
enum { DK_ACTIVATION_IDENTITY = 0, DK_ACTIVATION_SILU = 1, DK_ACTIVATION_RELU = 2 };

/* Depthwise causal convolution, for prefill and decode alike:
 *
 *     y[t] = activation(bias + sum_j weight[j] * x[t - W + 1 + j]) + residual[t]
 *
 * A state holds a sequence's last S >= W - 1 inputs, newest last. The final state is the last S
 * columns of (zeros, the initial state, x). The two states may differ in S.
 *
 * With `ring_positions` p, states are rings of one size: the history is at (p - W + 1 ... p - 1)
 * mod S, token i goes to (p + i) mod S, and the other columns keep the initial state's values.
 *
 * With `seq_idx`, a tap counts only where its id is that of the output position, and a negative id
 * gives a zero output. The initial state has the id of the sequence's first token. Columns of the
 * final state whose id is not the last token's are zero.
 *
 * Without `weight` and `y`, the call only computes the final state.
 */
typedef struct dk_causal_conv_args {
  size_t struct_size;
  const dk_tensor* x;              /* [B, T, D]; channel-first memory is a matter of strides */
  const dk_tensor* weight;         /* [D, W], any floating dtype */
  const dk_tensor* bias;           /* [D], any floating dtype */
  const dk_tensor* residual;       /* [B, T, D], x's dtype */
  const dk_tensor* cu_seqlens;     /* [N + 1] int32 or int64, with B = 1. Without it, N = B. */
  const dk_tensor* seq_idx;        /* [B, T] int32 or int64 */
  const dk_tensor* ring_positions; /* [N] int32 or int64 */
  const dk_tensor* initial_state;  /* [slots, D, S], any floating dtype. NULL: zeros. */
  const dk_slots* slots;
  const dk_tensor* y;           /* Out: [B, T, D], x's dtype. Rows of no sequence are zeroed. */
  const dk_tensor* final_state; /* Out, optional. The same view as `initial_state`, or disjoint. */
  dk_activation activation;
  int32_t reserved; /* Must be 0. */
} dk_causal_conv_args;

DK_API dk_status dk_causal_conv(const dk_causal_conv_args* args, const dk_call* call);
DK_API dk_status dk_causal_conv_plan(const dk_causal_conv_args* args, const dk_call* call,
                                     dk_plan* plan);

/* The gradients of a dk_causal_conv call. The sums are recomputed, so the forward call keeps
 * nothing. The same call gives the same bits. It may need a workspace on any device.
 *
 * A gradient has the shape of its tensor, and is overwritten, not added to. Those of y, x and
 * residual have x's dtype; the others may have any floating dtype. Tokens of no sequence, and
 * padding sequences, get zeros. `grad_y` is not used there, nor where the id is negative.
 *
 * State gradients have one row per sequence, not per slot. `grad_initial_state` is that of the
 * state which the sequence started from, be it zeros.
 */
typedef struct dk_causal_conv_backward_args {
  size_t struct_size;
  /* The forward call, its inputs unchanged. `residual`, `y`, `final_state` and write slots are not
   * used, and `ring_positions` is refused. */
  const dk_causal_conv_args* forward;
  const dk_tensor* grad_y;           /* Required with `weight`, and refused without. */
  const dk_tensor* grad_final_state; /* [N, D, S]. NULL: zeros. Required without `weight`. */
  const dk_tensor* grad_x;           /* Out and optional, as are all that follow. */
  const dk_tensor* grad_weight;
  const dk_tensor* grad_bias;          /* Refused without `bias`. */
  const dk_tensor* grad_residual;      /* grad_y where it is used, else zeros. */
  const dk_tensor* grad_initial_state; /* [N, D, S]. Without `initial_state`, any S >= W - 1. */
} dk_causal_conv_backward_args;

DK_API dk_status dk_causal_conv_backward(const dk_causal_conv_backward_args* args,
                                         const dk_call* call);
DK_API dk_status dk_causal_conv_backward_plan(const dk_causal_conv_backward_args* args,
                                              const dk_call* call, dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_CAUSAL_CONV_H_ */
