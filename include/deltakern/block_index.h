/* The index of block-sparse attention: block centroids, the choice of blocks for each query, and
 * the superposition of three attention streams.
 *
 * Token t of row b has the position `offset` + `offsets`[b] + t, and lies in block
 * position / `block_size`. A row whose entry in `offsets` is negative is padding.
 */
#ifndef DELTAKERN_BLOCK_INDEX_H_
#define DELTAKERN_BLOCK_INDEX_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Block centroids ------------------------------------------------------------------------ */

/* For each block that holds one of the call's tokens, and each channel:
 *
 *     centroid = (mean + max) / 2      over the block's keys so far; a NaN among them gives NaN
 *
 * The other centroids are left as they are, as is everything of a padding row. To continue inside
 * a block, hand on the state: the sum and the maximum of the last block's keys so far, or zeros if
 * that block is complete. On the cpu and cuda back ends, the bits do not depend on how the keys
 * were split into calls.
 *
 * A row that runs past the N centroids is an error. If only `offsets` on a GPU shows that, the row
 * is skipped and DK_FLAG_BAD_LENGTHS is set.
 */
typedef struct dk_block_centroids_args {
  size_t struct_size;
  const dk_tensor* keys;    /* [B, T, D] */
  const dk_tensor* offsets; /* Optional: [B] int32 or int64. Needs `initial_state`. */
  /* [B, 2, D] float32, or float64 with float64 keys. Not read where a row starts a block, and
   * optional if `offset` alone shows that. */
  const dk_tensor* initial_state;
  const dk_tensor* centroids;   /* Out: [B, N, D] from position 0, any floating dtype */
  const dk_tensor* final_state; /* Out, optional. The same view as `initial_state`, or disjoint. */
  int64_t block_size;           /* 1 or more */
  int64_t offset;               /* 0 or more */
  /* Non-zero: a partial block is filled up with zeros, which count in its mean and its maximum. */
  int64_t pad_zeros;
} dk_block_centroids_args;

DK_API dk_status dk_block_centroids(const dk_block_centroids_args* args, const dk_call* call);
DK_API dk_status dk_block_centroids_plan(const dk_block_centroids_args* args, const dk_call* call,
                                         dk_plan* plan);

/* The gradient of a dk_block_centroids call that has no offset and no initial state. Keys that tie
 * for a maximum share its gradient evenly, as in torch.amax, and padding zeros take their share.
 */
typedef struct dk_block_centroids_backward_args {
  size_t struct_size;
  /* The forward call, its keys unchanged. `centroids` and `final_state` are not used. */
  const dk_block_centroids_args* forward;
  const dk_tensor* grad_centroids; /* [B, N, D], any floating dtype */
  const dk_tensor* grad_keys;      /* Out: the shape and dtype of `keys` */
} dk_block_centroids_backward_args;

DK_API dk_status dk_block_centroids_backward(const dk_block_centroids_backward_args* args,
                                             const dk_call* call);
DK_API dk_status dk_block_centroids_backward_plan(const dk_block_centroids_backward_args* args,
                                                  const dk_call* call, dk_plan* plan);

/* ---- Top-k block choice --------------------------------------------------------------------- */

/* For a query in block m, the blocks n <= m among the N centroids are eligible:
 *
 *     score(n) = scale * dot(q, centroid[n]) - distance_penalty * ln(1 + m - n)
 *
 * `indices` gets the K best, best first, and then -1. Scores are compared in float32 or wider. Ties
 * go to the lower index. NaN ranks above every number, as in torch.topk. Centroids of blocks that
 * are not eligible may hold anything. No block is eligible in a padding row.
 */
typedef struct dk_block_topk_args {
  size_t struct_size;
  const dk_tensor* q;         /* [B, T, D] */
  const dk_tensor* centroids; /* [B, N, D] from position 0, any floating dtype; q's is fastest */
  const dk_tensor* offsets;   /* Optional: [B] int32 or int64 */
  const dk_tensor* indices;   /* Out: [B, T, K] int32 or int64 */
  const dk_tensor* scores;    /* Out, optional: [B, T, N], any floating dtype; -inf if ineligible */
  const double* scale;        /* NULL: D^-1/2 */
  double distance_penalty;
  int64_t block_size; /* 1 or more */
  int64_t offset;     /* 0 or more */
  /* Non-zero: the query's own block comes first, with the score +inf, and only earlier blocks
   * compete. Its centroid plays no part and need not exist, so no later token sways the choice. */
  int64_t strict;
  /* Non-zero: slots with no eligible block hold the first future blocks, not -1. Needs K <= N. */
  int64_t fill_future;
} dk_block_topk_args;

DK_API dk_status dk_block_topk(const dk_block_topk_args* args, const dk_call* call);
DK_API dk_status dk_block_topk_plan(const dk_block_topk_args* args, const dk_call* call,
                                    dk_plan* plan);

/* ---- Stream superposition ------------------------------------------------------------------- */

/* In float32 or wider:
 *
 *     output = w[0] * local + w[1] * sparse + w[2] * compressed
 *
 * w is softmax(logits), or `weights` as they are, or a third each without either.
 */
typedef struct dk_superposition_args {
  size_t struct_size;
  const dk_tensor* local;      /* [B, H, T, D] */
  const dk_tensor* sparse;     /* The shape and dtype of `local` */
  const dk_tensor* compressed; /* Likewise */
  const dk_tensor* logits;     /* Optional: [B, T, 3] or [B, H, T, 3], any floating dtype */
  const dk_tensor* weights;    /* Optional, in place of `logits`: likewise */
  const dk_tensor* output;     /* Out: like `local`. The same view as `local`, or disjoint. */
} dk_superposition_args;

DK_API dk_status dk_superposition(const dk_superposition_args* args, const dk_call* call);
DK_API dk_status dk_superposition_plan(const dk_superposition_args* args, const dk_call* call,
                                       dk_plan* plan);

/* The gradients of a dk_superposition call. Each has the shape of its tensor, and is overwritten.
 * Those of the streams have their dtype. The same call gives the same bits.
 */
typedef struct dk_superposition_backward_args {
  size_t struct_size;
  const dk_superposition_args* forward; /* Its inputs unchanged. `output` is not used. */
  const dk_tensor* grad_output;
  const dk_tensor* grad_local; /* Out and optional, as are all that follow. */
  const dk_tensor* grad_sparse;
  const dk_tensor* grad_compressed;
  const dk_tensor* grad_logits;  /* Any floating dtype. That of an absent input is refused. */
  const dk_tensor* grad_weights; /* Likewise */
} dk_superposition_backward_args;

DK_API dk_status dk_superposition_backward(const dk_superposition_backward_args* args,
                                           const dk_call* call);
DK_API dk_status dk_superposition_backward_plan(const dk_superposition_backward_args* args,
                                                const dk_call* call, dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_BLOCK_INDEX_H_ */
