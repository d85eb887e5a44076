#include "ops/causal_conv/cpu/stager.h"

namespace dk::causal_conv::DK_ISA {

// The spare vectors of a row take the padding of loads, and keep rows out of each other's cache
// sets.
Stager::Stager(const Problem& p, Tiling tiling, int64_t margin, cpu::Arena<float>& arena)
    : p_(p),
      tiling_(tiling),
      stride_(round_up(tiling.along_tokens ? margin + tiling.strip : tiling.channels, kLanes) + 16),
      weights_(arena.take((1 + p.width) * tiling.channels)),
      inputs_(
          arena.take(stride_ * (tiling.along_tokens ? tiling.channels : margin + tiling.strip))) {}

void Stager::select_channels(int64_t first) {
  first_channel_ = first;
  channels_ = lesser(tiling_.channels, p_.channels - first);
  if (p_.bias) {
    const cpu::Axis channels{channels_, p_.bias.stride[0]};
    load_tile(cpu::tile_at(p_.bias, p_.bias.offset(first), {}, channels), weights_, 0);
  } else {
    memset(weights_, 0, tiling_.channels * sizeof(float));
  }
  if (p_.weight) {
    load_tile(cpu::tile_at(p_.weight, p_.weight.offset(first), {p_.width, p_.weight.stride[1]},
                           {channels_, p_.weight.stride[0]}),
              weights_ + tiling_.channels, tiling_.channels);
  }
}

// Oldest first, as a load pads on its right.
void Stager::stage_inputs(int64_t first, int64_t count) {
  const int64_t end = first + count;
  const int64_t columns = sequence_.read_slot == kNoSlot ? 0 : p_.initial_columns;
  int64_t time = first;
  if (time < -columns) {
    const int64_t zeros = lesser(end, -columns) - time;
    for (int64_t row = 0; row < (tiling_.along_tokens ? channels_ : zeros); ++row) {
      const int64_t size = round_up(tiling_.along_tokens ? zeros : channels_, kLanes);
      memset(inputs_ + row * stride_, 0, size * sizeof(float));
    }
    time += zeros;
  }
  while (time < lesser(end, int64_t{0})) {  // Twice where a ring wraps.
    const int64_t column = p_.ring_positions ? ring_column(time, columns) : columns + time;
    const int64_t run = lesser(lesser(end, int64_t{0}) - time, columns - column);
    load_tile(state_tile(p_.initial_state, sequence_.read_slot, column, run),
              staged_input(time - first), stride_);
    time += run;
  }
  if (time < end)
    load_tile(token_tile(p_.x, time, end - time), staged_input(time - first), stride_);
}

}  // namespace dk::causal_conv::DK_ISA
