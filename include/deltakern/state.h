/* An object that owns what one layer remembers. docs/layer.md shows it in use. */
#ifndef DELTAKERN_STATE_H_
#define DELTAKERN_STATE_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"
#include "deltakern/causal_conv.h"
#include "deltakern/delta_rule.h"
#include "deltakern/mixer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The recurrent state and the convolution history of B sequences that advance together, and their
 * offset: the number of tokens that each has seen. A refused call changes none of the three.
 *
 * While one thread changes a state, no other may use it. `stream` is a cudaStream_t, or NULL. The
 * work of one state must be ordered, as it is on one stream. */
typedef struct dk_state dk_state;

typedef struct dk_state_config {
  size_t struct_size;
  int64_t batch;       /* B; all sizes are 1 or more */
  int64_t key_heads;   /* Hk, which divides Hv */
  int64_t value_heads; /* Hv */
  int64_t key_dim;     /* K */
  int64_t value_dim;   /* V */
  int64_t conv_width;  /* W. The history is [B, C, W - 1], newest last, with C = 2 Hk K + Hv V. */
  dk_device device;
  /* The history's, best that of the inputs. 0: float32. The recurrent state is float32, or float64
   * if this is. */
  dk_dtype dtype;
  dk_state_layout state_layout;
} dk_state_config;

/* A new state is all zeros. Creating and destroying one may wait for its device. */
DK_API dk_status dk_state_create(const dk_state_config* config, dk_state** state);
DK_API void dk_state_destroy(dk_state* state); /* Takes NULL. */

DK_API dk_status dk_state_get_config(const dk_state* state, dk_state_config* config);
DK_API dk_status dk_state_get_offset(const dk_state* state, int64_t* offset);
/* The offset is kept on the host, so replays of a CUDA graph do not advance it. This can. */
DK_API dk_status dk_state_set_offset(dk_state* state, int64_t offset);
DK_API dk_status dk_state_reset(dk_state* state, void* stream);

/* ---- Advancing ------------------------------------------------------------------------------ */

/* Each runs an op on the state's own tensors. Leave out the op's states, `cu_seqlens`, `slots`,
 * `ring_positions`, `journal` and `token_slots`. `state_layout` and `key_heads` may be left at 0.
 *
 * If `call` has no workspace, the state allocates what the op needs. It keeps small blocks for
 * later calls; a large one is freed at once, which waits for a CUDA device. */

/* dk_causal_conv: advances the history alone. */
DK_API dk_status dk_state_convolve(dk_state* state, const dk_causal_conv_args* args,
                                   const dk_call* call);
DK_API dk_status dk_state_convolve_plan(const dk_state* state, const dk_causal_conv_args* args,
                                        const dk_call* call, dk_plan* plan);

/* dk_delta_rule: advances the recurrent state and the offset. */
DK_API dk_status dk_state_execute(dk_state* state, const dk_delta_rule_args* args,
                                  const dk_call* call);
DK_API dk_status dk_state_execute_plan(const dk_state* state, const dk_delta_rule_args* args,
                                       const dk_call* call, dk_plan* plan);

/* dk_mixer: advances all three. */
DK_API dk_status dk_state_mix(dk_state* state, const dk_mixer_args* args, const dk_call* call);
DK_API dk_status dk_state_mix_plan(const dk_state* state, const dk_mixer_args* args,
                                   const dk_call* call, dk_plan* plan);

/* ---- Copying -------------------------------------------------------------------------------- */

/* A copy between the host and a GPU is complete on return. One between GPUs is left on `stream`. */

/* Takes a snapshot, or restores one. The two configurations may differ in their device alone. */
DK_API dk_status dk_state_copy(dk_state* to, const dk_state* from, void* stream);

/* Dense views of the state's own memory, which never moves. */
DK_API dk_status dk_state_get_tensors(const dk_state* state, dk_tensor* recurrent,
                                      dk_tensor* history);

/* Copy to and from two tensors with the shapes of those views, on one device. Host tensors may have
 * any strides and floating dtype. A GPU's must be dense and have the views' dtypes. */
DK_API dk_status dk_state_export(const dk_state* state, const dk_tensor* recurrent,
                                 const dk_tensor* history, void* stream);
DK_API dk_status dk_state_import(dk_state* state, const dk_tensor* recurrent,
                                 const dk_tensor* history, int64_t offset, void* stream);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_STATE_H_ */
