// The token recurrence in float64, threaded over slices.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/delta_rule/cpu/key_row.h"
#include "ops/delta_rule/cpu/rows.h"
#include "ops/delta_rule/cpu/slice.h"
#include "ops/delta_rule/gates.h"
#include "platform/cpu/sequences.h"
#include "platform/cpu/tasks.h"

namespace dk::delta_rule {
namespace {

constexpr int64_t kWidth = 64;
using Row = std::array<double, kWidth>;

struct Scratch {
  double* q;
  double* k;
  double* state;  // [K, kWidth]

  Scratch(const Problem& p, cpu::Arena<double>& arena)
      : q(arena.take(p.key_dim)), k(arena.take(p.key_dim)), state(arena.take(p.key_dim * kWidth)) {}
};

size_t scratch_bytes(const Problem& p) {
  cpu::Arena<double> arena;
  const Scratch unused(p, arena);
  return arena.bytes();
}

void advance(const Problem& p, const Slice& slice, int64_t token, const Scratch& scratch) {
  const TokenGates<double> gates{p, slice.sequence.batch, token, slice.head};
  const int64_t columns = slice.columns;
  load_key_row(p, p.q, gates, scratch.q);
  load_key_row(p, p.k, gates, scratch.k);

  Row value_decay{};
  for (int64_t j = 0; j < columns; ++j) {
    value_decay[j] = p.value_decay ? std::exp(gates.log_value_decay(slice.first_column + j)) : 1;
  }
  Row update{};
  double decay = 1;
  double erase = 1;
  for (int64_t i = 0; i < p.key_dim; ++i) {
    if (i == 0 || p.g_per_channel) decay = std::exp(gates.log_decay(i));
    if (i == 0 || p.erase_per_channel) erase = gates.erase(i);
    const double probe = erase * scratch.k[i];
    double* row = scratch.state + i * kWidth;
    for (int64_t j = 0; j < columns; ++j) {
      row[j] *= decay * value_decay[j];
      update[j] -= probe * row[j];
    }
  }
  for (int64_t j = 0; j < columns; ++j) {
    const int64_t column = slice.first_column + j;
    const auto value =
        p.v ? p.v.load<double>(p.v.offset(gates.batch, token, slice.head, column)) : 0;
    update[j] = gates.beta(column) * (gates.write(column) * value + update[j]);
  }
  Row output{};
  for (int64_t i = 0; i < p.key_dim; ++i) {
    const double key = scratch.k[i];
    const double query = scratch.q[i];
    double* row = scratch.state + i * kWidth;
    for (int64_t j = 0; j < columns; ++j) {
      row[j] += key * update[j];
      output[j] += query * row[j];
    }
  }
  if (!p.o) return;
  for (int64_t j = 0; j < columns; ++j) {
    p.o.store(p.o.offset(gates.batch, token, slice.head, slice.first_column + j),
              p.scale * output[j]);
  }
}

void run_slice(const Problem& p, const Slice& slice, bool invariant, const Scratch& scratch) {
  const Sequence& sequence = slice.sequence;
  if (sequence.padding) {
    if (p.o) cpu::fill_with_zeros(slice.value_rows(p.o, 0, sequence.length));
    return;
  }
  const auto for_each_entry = [&](const View<4>& pool, int64_t slot, auto visit) {
    for (int64_t i = 0; slot != kNoSlot && i < p.key_dim; ++i) {
      for (int64_t j = 0; j < slice.columns; ++j) {
        visit(pool.offset(slot, slice.head, i, slice.first_column + j),
              scratch.state[i * kWidth + j]);
      }
    }
  };
  std::fill_n(scratch.state, p.key_dim * kWidth, 0.0);
  for_each_entry(p.initial_state, sequence.read_slot,
                 [&](int64_t at, double& entry) { entry = p.initial_state.load<double>(at); });
  // A split call passes its state through float32, so an invariant one does after every token.
  const int64_t rounded = invariant && p.q.dtype != DK_FLOAT64 ? p.key_dim * kWidth : 0;
  for (int64_t t = 0; t < sequence.length; ++t) {
    advance(p, slice, sequence.begin + t, scratch);
    for (int64_t i = 0; i < rounded; ++i) scratch.state[i] = static_cast<float>(scratch.state[i]);
  }
  for_each_entry(p.final_state, sequence.write_slot,
                 [&](int64_t at, double entry) { p.final_state.store(at, entry); });
}

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p));
}

void run(const Problem& p, const Context& context) {
  const Slices slices{p, kWidth};
  cpu::run_tasks(context, slices.count(), scratch_bytes(p), [&](int64_t index, void* memory) {
    cpu::Arena<double> arena{static_cast<double*>(memory)};
    run_slice(p, slices[index], context.invariant, Scratch(p, arena));
  });
  cpu::zero_gaps(p.sequences, p.o, p.value_heads, p.value_dim);
}

}  // namespace

constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = workspace_bytes,
                                               .run = run};

}  // namespace dk::delta_rule
