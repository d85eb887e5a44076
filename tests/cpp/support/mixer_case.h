// A mixer's weights and calls as host tensors, and what the three ops that it fuses make of them.
#pragma once

#include <string>

#include "deltakern/mixer.h"
#include "support/launch.h"

namespace dk::test {

struct MixerCase {
  int64_t key_heads = 1;
  int64_t value_heads = 2;
  int64_t key_dim = 16;
  int64_t value_dim = 24;
  int64_t width = 4;
  int64_t columns = 3;
  int64_t capacity = 0;  // Of the journal; 0 without one.
  int64_t slots = 6;     // 0: no states.
  int64_t first_valid_slot = 0;
  dk_dtype dtype = DK_FLOAT32;
  dk_dtype gate_dtype = 0;  // And the weights'. 0: `dtype`
  dk_dtype state_dtype = DK_FLOAT32;
  dk_dtype index_dtype = DK_INT32;
  bool per_channel = false;
  bool conv_bias = false;
  bool norm_weight = true;
  bool other_constants = false;  // A scale, epsilons and a weight shift that are not the defaults
  bool own_checkpoint_pools = false;
  dk_decay_form decay_form = DK_DECAY_SOFTPLUS;
  dk_gate_form gate_form = DK_GATE_SIGMOID;
  dk_state_layout state_layout = DK_STATE_KV;
  dk_head_order head_order = DK_HEADS_GROUPED;
  dk_norm_gate norm_gate = DK_NORM_GATE_SILU;
  Layout token_layout = Layout::kDense;
  Layout pool_layout = Layout::kDense;
  Layout history_layout = Layout::kDense;
  uint64_t flags = 0;
  uint64_t seed = 1;

  [[nodiscard]] int64_t channels() const {
    return 2 * key_heads * key_dim + value_heads * value_dim;
  }
  [[nodiscard]] std::string describe() const;
};

// Pools, or with one slot, the states of one sequence.
struct MixerStates {
  Tensor state, conv_state;

  [[nodiscard]] MixerStates slot(int64_t index) const {
    return {state.slice(0, index, index + 1), conv_state.slice(0, index, index + 1)};
  }
};

// The tensors that a call writes.
struct MixerMemory {
  Tensor y, journal;
  MixerStates pools, checkpoints;
};

struct MixerOutcome : MixerMemory {
  dk_status status = DK_OK;
  std::string message;
  int32_t error_flag = 0;
  std::string stray_writes;
};

struct MixerCall : MixerMemory {
  // Draws the weights and the pools. The journal starts empty.
  MixerCall(const MixerCase& given, Random& random);

  // Draws the inputs of `rows` x `tokens` tokens, and fills y with NaN.
  void draw_tokens(int64_t rows, int64_t tokens, Random& random);

  // A kernel without a name is the back end's choice. These change nothing here.
  [[nodiscard]] MixerOutcome run(const KernelRow& kernel) const { return launch(kernel, false); }
  [[nodiscard]] MixerOutcome commit(const KernelRow& kernel) const { return launch(kernel, true); }

  // Runs one token through the float64 references of the convolution, the rule and the norm.
  // `states` are dense float64 ones of one slot. Returns the token's row of y.
  [[nodiscard]] std::vector<double> by_parts(int64_t token, MixerStates& states) const;

  MixerCase spec;
  Tensor qkv, z, g, beta, conv_weight, conv_bias, a_log, dt_bias, norm_weight;
  Tensor cu_seqlens, read_slots, write_slots, fresh, rejected, token_slots;
  Tensor checkpoint_positions, checkpoint_slots;
  bool in_graph = false;  // Captures a CUDA graph on other indices, and replays it on these.

 private:
  [[nodiscard]] MixerOutcome launch(const KernelRow& kernel, bool commits) const;
};

}  // namespace dk::test
