/* A layer's projections, with dense or quantised weights. */
#ifndef DELTAKERN_AFFINE_MATMUL_H_
#define DELTAKERN_AFFINE_MATMUL_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* y = x W^T, for a matrix W of N rows and K columns.
 *
 * Without `bits`, W is `weight`. With it, W is affine-quantised in MLX's format:
 *
 *     W[n, k] = scales[n, k / group_size] * code(n, k) + biases[n, k / group_size]
 *
 * Codes are unsigned. Code k starts at bit k * bits of row n of `weight`, counted from the least
 * significant bit of its first word, and may run on into the next word.
 *
 * With DK_CALL_INVARIANT, the bits of a row of y do not depend on the other rows of x or on M.
 */
typedef struct dk_affine_matmul_args {
  size_t struct_size;
  const dk_tensor* x;      /* [M, K], any floating dtype */
  const dk_tensor* weight; /* [N, K], any floating dtype; or [N, K * bits / 32], uint32 or int32 */
  const dk_tensor* scales; /* [N, K / group_size], any floating dtype */
  const dk_tensor* biases; /* Like `scales` */
  const dk_tensor* y;      /* Out: [M, N], any floating dtype */
  int32_t bits;            /* 2, 3, 4, 5, 6 or 8. 0: dense. */
  int32_t group_size;      /* 32, 64 or 128, dividing K. 0 without `bits`. */
  /* Non-zero: a promise that no unfinished work on the stream writes `weight`, `scales` or
   * `biases`. A GPU may then read them while the previous kernel still runs. */
  int64_t constant_weights;
} dk_affine_matmul_args;

DK_API dk_status dk_affine_matmul(const dk_affine_matmul_args* args, const dk_call* call);
DK_API dk_status dk_affine_matmul_plan(const dk_affine_matmul_args* args, const dk_call* call,
                                       dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_AFFINE_MATMUL_H_ */
