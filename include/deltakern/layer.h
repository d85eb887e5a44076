/* A whole Gated DeltaNet layer, with its weights. docs/layer.md shows it in use. */
#ifndef DELTAKERN_LAYER_H_
#define DELTAKERN_LAYER_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"
#include "deltakern/state.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Qwen3.5's linear-attention layer:
 *
 *     y = out_proj(mixer(in_proj_qkv(x), in_proj_z(x), in_proj_a(x), in_proj_b(x)))
 *
 * It owns a copy of its weights and never changes, so threads may share it. */
typedef struct dk_layer dk_layer;

typedef struct dk_layer_config {
  size_t struct_size;
  int64_t hidden_size; /* H */
  int64_t key_heads;   /* These five are as in dk_state_config. */
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t conv_width;
  const double* qk_eps; /* These two are as in dk_mixer_args. */
  const double* eps;
  dk_device device;
} dk_layer_config;

/* A dense or quantised matrix, as in dk_affine_matmul_args. */
typedef struct dk_projection {
  size_t struct_size;
  const dk_tensor* weight;
  const dk_tensor* scales;
  const dk_tensor* biases;
  int32_t bits;
  int32_t group_size;
} dk_projection;

/* All are required. Host tensors may have any strides. A GPU's must be dense, and no unfinished
 * work may write them. */
typedef struct dk_layer_weights {
  size_t struct_size;
  const dk_projection* in_proj_qkv; /* [C, H] */
  const dk_projection* in_proj_z;   /* [Hv V, H] */
  const dk_projection* in_proj_a;   /* [Hv, H] */
  const dk_projection* in_proj_b;   /* [Hv, H] */
  const dk_projection* out_proj;    /* [H, Hv V] */
  const dk_tensor* conv_weight;     /* [C, W], transformers' [C, 1, W] or MLX's [C, W, 1] */
  const dk_tensor* a_log;           /* [Hv] */
  const dk_tensor* dt_bias;         /* [Hv] */
  const dk_tensor* norm_weight;     /* [V] */
} dk_layer_weights;

/* Creating and destroying a layer may wait for its device. */
DK_API dk_status dk_layer_create(const dk_layer_config* config, const dk_layer_weights* weights,
                                 dk_layer** layer);
DK_API void dk_layer_destroy(dk_layer* layer); /* Takes NULL. */

/* One layer of a model that transformers or MLX saved. */
typedef struct dk_layer_source {
  size_t struct_size;
  /* Holds config.json, and model.safetensors or model.safetensors.index.json and its shards. */
  const char* directory;
  int64_t index;        /* i in the tensors' names, `layers.i.linear_attn`. */
  const double* qk_eps; /* NULL: 1e-6, as in transformers. */
  dk_device device;
} dk_layer_source;

/* An error about a missing, truncated or mismatched tensor names it. */
DK_API dk_status dk_layer_load(const dk_layer_source* source, dk_layer** layer);

/* The two epsilons point into the layer. */
DK_API dk_status dk_layer_get_config(const dk_layer* layer, dk_layer_config* config);

/* Views of the layer's own memory, to be read only. They are dense, `conv_weight` is [C, W], and
 * every pointer lasts as long as the layer. */
DK_API dk_status dk_layer_get_weights(const dk_layer* layer, dk_layer_weights* weights);

/* A state that fits: one sequence, in the dtype of `in_proj_qkv` or its scales. The batch, dtype
 * and layout may be changed. */
DK_API dk_status dk_layer_get_state_config(const dk_layer* layer, dk_state_config* config);

typedef struct dk_layer_args {
  size_t struct_size;
  /* [B, T, H], any floating dtype. If B and T exceed 1, stride 0 is T times stride 1. */
  const dk_tensor* x;
  const dk_tensor* y; /* Out: like `x`. The same view, or disjoint. */
} dk_layer_args;

/* Runs T more tokens of the state's sequences. `call.kernel` and the plan's are the mixer's.
 * Without a workspace, the state allocates one. A call that fails has not advanced the state,
 * unless the status is DK_ERROR_INTERNAL. */
DK_API dk_status dk_layer_forward(const dk_layer* layer, dk_state* state, const dk_layer_args* args,
                                  const dk_call* call);
DK_API dk_status dk_layer_forward_plan(const dk_layer* layer, const dk_state* state,
                                       const dk_layer_args* args, const dk_call* call,
                                       dk_plan* plan);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_LAYER_H_ */
