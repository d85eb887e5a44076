// What the CPU kernels share: checkpoints, threads, and the sums over heads and sequences.
//
// A sequence is cut into chunks, and these are grouped into segments. One pass keeps the state that
// enters each segment. Then, last segment first, its chunks are advanced again, each leaving its
// state and a record, and are undone in reverse. A kernel supplies the two steps on a chunk.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "ops/delta_rule/cpu/slice.h"
#include "ops/delta_rule_backward/problem.h"

namespace dk::delta_rule::backward {

// One chunk of one whole value head.
template <class Real>
struct Step {
  const Problem& p;
  Source tokens;
  const Real* state;  // The one that enters the chunk.
  Real* record;       // Kept from advancing the chunk until it is undone.
  Real* work;         // Not kept.
  // The state and the record that the next step uses, side by side, to prefetch. Or nullptr.
  const Real* upcoming;
};

template <class Real>
struct StepGradients {
  Real* state;  // That of the state which leaves the chunk; becomes that of the one which enters.
  // [tokens, 2, depth]: of k, then of q. The step adds to them, unless it is the `first` head.
  Real* keys;
  bool first;
  bool stores_keys;  // Whether grad_k and grad_q are stored right after the step.
  // Added to, if wanted: that of a_log, then those of dt_bias, which may be one.
  double* parameters;
};

// A state is transposed: one row for each value channel, padded with zeros. Sizes count Reals.
template <class Real>
struct Method {
  int64_t chunk_tokens;
  int64_t depth;  // K, padded
  int64_t state_stride;
  int64_t state_size;
  int64_t record_size;
  int64_t work_size;

  // Fills the record, and the state `next` unless that is nullptr. It may be the step's own.
  void (*advance)(const Step<Real>& step, Real* next);
  // Also stores the gradients of v and of the gates.
  void (*undo)(const Step<Real>& step, const StepGradients<Real>& gradients);
  // As in tile.h.
  void (*load)(const cpu::Tile& from, Real* to, int64_t stride);
  void (*store)(const cpu::Tile& to, const Real* from, int64_t stride);
};

// For float and double.
template <class Real>
size_t scheduled_workspace_bytes(const Problem& p, const Method<Real>& method);
template <class Real>
void run_scheduled(const Problem& p, const Context& context, const Method<Real>& method);

}  // namespace dk::delta_rule::backward
