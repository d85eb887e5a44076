/* The mixer: all that lies between a layer's projections. docs/serving.md shows it in use. */
#ifndef DELTAKERN_MIXER_H_
#define DELTAKERN_MIXER_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"
#include "deltakern/delta_rule.h"
#include "deltakern/gated_norm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Mixer ---------------------------------------------------------------------------------- */

/* Copies of both states from within a call. Sequence n stores its states after `positions[n, j]`
 * of the call's tokens in `slots[n, j]`. Its list ends at the first slot below
 * `dk_slots.first_valid`, and up to there its positions lie in [0, length] and never decrease.
 *
 * A checkpoint's slot must have no other use in the call. The pools may be the call's own, unless
 * it has a journal.
 */
typedef struct dk_checkpoints {
  size_t struct_size;
  const dk_tensor* positions;  /* [N, P] int32 or int64 */
  const dk_tensor* slots;      /* [N, P] int32 or int64 */
  const dk_tensor* state;      /* Out: a pool in the call's layout, float32 or float64 */
  const dk_tensor* conv_state; /* Out: [slots, C, S], any floating dtype */
} dk_checkpoints;

/* For prefill, decode and draft tokens alike, with C = 2 Hk K + Hv V:
 *
 *     q | k | v = silu(causal_conv(qkv)), in qkv's dtype
 *     o = delta_rule(q, k, v, g, beta), with q and k normalised
 *     y = gated_norm(o, z)
 *
 * Both states are updated in place, and one `dk_slots` serves both. A call that fails has changed
 * neither, nor the journal. Plan the call for its workspace.
 *
 * A journal holds up to L tokens of a slot that its two states do not include yet. A sequence of at
 * most L tokens is only appended to it, so the next call can take those tokens back, by `rejected`.
 * The states are written when the journal has no room, and for a longer sequence, which empties it.
 * Zeros are an empty journal. Its other contents are private to one version of the library.
 *
 * With `token_slots`, a sequence of 1 to P tokens stores both states after token t in the slot
 * `token_slots[n, t]`, and not in its write slot. A slot below `first_valid` stores nothing.
 */
typedef struct dk_mixer_args {
  size_t struct_size;
  const dk_tensor* qkv;         /* [B, T, C] */
  const dk_tensor* z;           /* [B, T, Hv, V], qkv's dtype */
  const dk_tensor* g;           /* [B, T, Hv] or [B, T, Hv, K]; any floating dtype from here on */
  const dk_tensor* beta;        /* [B, T, Hv] */
  const dk_tensor* conv_weight; /* [C, W] */
  const dk_tensor* conv_bias;   /* Optional from here on, but for y: [C] */
  const dk_tensor* a_log;       /* [Hv]; raw decay forms only */
  const dk_tensor* dt_bias;     /* [Hv], or [Hv, K] if g is per channel; raw decay forms only */
  const dk_tensor* norm_weight; /* [V] */
  const dk_tensor* cu_seqlens;  /* [N + 1] int32 or int64, with B = 1. Without it, N = B. */
  const dk_tensor* y;           /* Out: z's shape and dtype. Rows of no sequence are zeroed. */

  const dk_tensor* state;      /* See `state_layout`. NULL: start from zeros and store nothing. */
  const dk_tensor* conv_state; /* [slots, C, S], S >= W - 1, newest last; given with `state` */
  const dk_slots* slots;
  /* [slots, Hk, L, width] with a dense last axis; see dk_mixer_journal_width. float32, or float64
   * with float64 inputs. */
  const dk_tensor* journal;
  /* [N] int32 or int64: how many of the read slot's newest tokens to leave out. They must be in
   * its journal, as the tokens of its last call are if there were at most L. */
  const dk_tensor* rejected;
  const dk_tensor* token_slots; /* [N, P] int32 or int64; not with `journal` */
  const dk_checkpoints* checkpoints;

  int64_t key_heads;        /* Hk, which divides Hv */
  const double* scale;      /* NULL: K^-1/2 */
  const double* qk_eps;     /* The delta rule's. NULL: 1e-6 */
  const double* eps;        /* The gated norm's. NULL: 1e-6 */
  double weight_shift;      /* Added to `norm_weight`. */
  double lower_bound;       /* Negative; DK_DECAY_BOUNDED only. */
  dk_decay_form decay_form; /* DK_DECAY_SOFTPLUS for the raw g of Qwen3.5 and Kimi Linear */
  dk_gate_form gate_form;   /* DK_GATE_SIGMOID for their raw beta */
  dk_state_layout state_layout;
  dk_head_order head_order;
  dk_norm_gate norm_gate;
  int32_t reserved; /* Must be 0. */
} dk_mixer_args;

DK_API dk_status dk_mixer(const dk_mixer_args* args, const dk_call* call);
DK_API dk_status dk_mixer_plan(const dk_mixer_args* args, const dk_call* call, dk_plan* plan);

/* The size of a journal's last axis. `decay_per_channel` is non-zero if g is [B, T, Hv, K]. */
DK_API dk_status dk_mixer_journal_width(int64_t key_heads, int64_t value_heads, int64_t key_dim,
                                        int64_t value_dim, int64_t decay_per_channel,
                                        int64_t* width);

/* ---- Mixer: commit -------------------------------------------------------------------------- */

/* Stores each sequence's states with its journal applied, less the `rejected` tokens, and empties
 * the write slot's journal. The two states then stand alone, and can be copied or saved.
 *
 * N is the size of the tensors in `slots`, or without those, that of the pools. The other arguments
 * are those of dk_mixer_args. Plan the call for its workspace.
 */
typedef struct dk_mixer_commit_args {
  size_t struct_size;
  const dk_tensor* state;
  const dk_tensor* conv_state;
  const dk_slots* slots;
  const dk_tensor* journal;
  const dk_tensor* rejected; /* Optional */
  int64_t decay_per_channel;
  dk_state_layout state_layout;
  dk_head_order head_order;
} dk_mixer_commit_args;

DK_API dk_status dk_mixer_commit(const dk_mixer_commit_args* args, const dk_call* call);
DK_API dk_status dk_mixer_commit_plan(const dk_mixer_commit_args* args, const dk_call* call,
                                      dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_MIXER_H_ */
