/* The gated RMS norm and its gradients. */
#ifndef DELTAKERN_GATED_NORM_H_
#define DELTAKERN_GATED_NORM_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Gated norm ----------------------------------------------------------------------------- */

typedef int32_t dk_norm_gate;
enum { DK_NORM_GATE_SILU = 0, DK_NORM_GATE_SIGMOID = 1 };

/* For each row of D channels, in float32 or wider:
 *
 *     sum = x + residual
 *     y   = (sum / sqrt(mean(sum^2) + eps) * (weight + weight_shift) + bias) * gate(z)
 *
 * An absent weight is 1. The norm takes the sum as it is before rounding to the dtype of `sum`.
 */
typedef struct dk_gated_norm_args {
  size_t struct_size;
  const dk_tensor* x;        /* [..., D], with up to 4 axes, such as [B, T, H, D] */
  const dk_tensor* z;        /* x's shape, any floating dtype */
  const dk_tensor* weight;   /* Optional: [D], any floating dtype */
  const dk_tensor* bias;     /* Optional: [D], any floating dtype */
  const dk_tensor* residual; /* Optional: x's shape, any floating dtype */
  const dk_tensor* y;        /* Out: x's shape and dtype. The same view as `x`, or disjoint. */
  /* Out, optional: x's shape, any floating dtype. The same view as `residual`, or disjoint. */
  const dk_tensor* sum;
  const double* eps;   /* NULL: 1e-6 */
  double weight_shift; /* 1 for a weight that is stored around zero. Needs `weight`. */
  dk_norm_gate gate;
  int32_t reserved; /* Must be 0. */
} dk_gated_norm_args;

DK_API dk_status dk_gated_norm(const dk_gated_norm_args* args, const dk_call* call);
DK_API dk_status dk_gated_norm_plan(const dk_gated_norm_args* args, const dk_call* call,
                                    dk_plan* plan);

/* ---- Gated norm: backward ------------------------------------------------------------------- */

/* The gradients of a dk_gated_norm call. The norm is recomputed, so the forward call keeps nothing.
 * The same call gives the same bits. `grad_weight` and `grad_bias` need a workspace.
 *
 * A gradient has the shape of its tensor, and is overwritten, not added to. Those of x and y have
 * x's dtype; the others may have any floating dtype.
 */
typedef struct dk_gated_norm_backward_args {
  size_t struct_size;
  /* The forward call, its inputs unchanged. `y` and `sum` are not used. */
  const dk_gated_norm_args* forward;
  const dk_tensor* grad_y;
  const dk_tensor* grad_sum; /* NULL: zeros. */
  const dk_tensor* grad_x;   /* Out, as are all that follow. May be the same view as `grad_y`. */
  const dk_tensor* grad_z;
  const dk_tensor* grad_weight; /* Optional from here on. That of an absent input is refused. */
  const dk_tensor* grad_bias;
  const dk_tensor* grad_residual; /* Equals `grad_x`, so it is only of use in another dtype. */
} dk_gated_norm_backward_args;

DK_API dk_status dk_gated_norm_backward(const dk_gated_norm_backward_args* args,
                                        const dk_call* call);
DK_API dk_status dk_gated_norm_backward_plan(const dk_gated_norm_backward_args* args,
                                             const dk_call* call, dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_GATED_NORM_H_ */
