// What the CPU kernels of the backward pass share: checkpoints, threads, and sums over heads.
//
// Chunks are undone in reverse, and each needs the state that entered it. They are grouped into
// segments. One pass keeps the state that enters each segment. Then, last segment first, the states
// of its chunks are computed again.
#pragma once

#include "ops/linear_attention/cpu/schedule.h"
#include "ops/linear_attention_backward/problem.h"

namespace dk::linear_attention::backward {

// The operands of undoing a piece of one or more tokens. An absent input is zeros, and an absent
// output is not wanted.
struct Undo {
  const Problem& p;
  const Piece& piece;
  Tile state;          // The one that enters the piece.
  Tile grad_leaving;   // That of the state which leaves it.
  Tile grad_entering;  // Out. It may be the same tile.
  Tile grad_v;         // Out, always.
  double* grad_gamma;  // Out, or nullptr: [tokens]
};

// What a backward kernel supplies.
struct Steps {
  const linear_attention::Steps& forward;
  size_t (*scratch_bytes)(const Extent& most);
  // Also stores the gradients of q and k.
  void (*undo)(const Undo& undo, void* scratch);
};

size_t scheduled_workspace_bytes(const Problem& p, Form form, const Steps& steps);
void run_scheduled(const Problem& p, const Context& context, Form form, const Steps& steps);

}  // namespace dk::linear_attention::backward
