// The vector rows: advances a chunk, and undoes it.
#include "ops/delta_rule_backward/cpu/chunk.h"

#include "ops/delta_rule_backward/cpu/rows.h"

namespace dk::delta_rule::backward::DK_ISA {
namespace {

// out_i = S^T factors_i. The state's rows run along K, so these vectors run along the tokens.
// Lanes past the last token hold anything, and never mix with the others.
void read_state(const Chunk& chunk, const float* state, Rows factors, int64_t tokens, Rows out,
                Ahead& ahead) {
  const int64_t lanes = round_up(tokens, kLanes);
  transpose_rows(factors, lanes, chunk.depth, chunk.by_token);
  multiply({chunk.width, chunk.f.key_dim, lanes, plain(chunk.state(state)), chunk.by_token,
            chunk.sums_by_token},
           ahead);
  transpose_rows(chunk.sums_by_token, chunk.width, lanes, out);
}

// Fills errors and updates, from the state's answers to the probes in `known`.
void solve(const Source& tokens, const Chunk& chunk, Rows known) {
  load_tile(tokens.value_rows(chunk.f.v), chunk.errors.data, chunk.errors.stride);
  for (int64_t i = 0; i < tokens.count; ++i) {
    add_rows(chunk.couplings[2 * i], 1, chunk.updates, i, chunk.width, known[i]);
    for (int64_t c = 0; c < chunk.width; c += kLanes) {
      const Floats error = chunk.write.at(i, c) * load(chunk.errors[i] + c) - load(known[i] + c);
      store(chunk.errors[i] + c, error);
      store(chunk.updates[i] + c, chunk.beta.at(i, c) * error);
    }
  }
}

void list_scratch(const Step<float>& step, const Chunk& chunk, Ahead& ahead) {
  if (step.upcoming == nullptr) return;
  ahead.range = step.upcoming;
  ahead.bytes = chunk.width * chunk.state_stride * sizeof(float) + chunk.record.bytes();
}

void list_inputs(const Source& next, Upcoming& upcoming) {
  const delta_rule::Problem& f = next.p;
  const int64_t head = next.slice.head;
  upcoming.add(next.value_rows(f.v));
  upcoming.add(next.key_rows(f.q, f.key_head(head)));
  upcoming.add(next.key_rows(f.k, f.key_head(head)));
  upcoming.add(next.key_rows(f.g, head));
  upcoming.add(next.key_rows(f.erase, head));
  upcoming.add(next.value_rows(f.beta));
  upcoming.add(next.value_rows(f.write));
}

void advance(const Step<float>& step, float* next) {
  const Chunk chunk{step.p.forward, {step.record}, {step.work}};
  const Source& tokens = step.tokens;
  const int64_t count = tokens.count;
  load_keys(tokens, chunk);
  load_gates(tokens, chunk);
  couple(chunk, count);
  carry_decays(chunk, count);

  Ahead ahead;
  list_scratch(step, chunk, ahead);
  const int64_t end = tokens.first + count;
  const int64_t rest = tokens.slice.sequence.length - end;
  if (rest > 0) list_inputs({chunk.f, tokens.slice, end, lesser(rest, kChunk)}, ahead.rows);
  ahead.spread_over(block_count(chunk.width, kChunk + chunk.depth));

  const Rows probes{chunk.readers.data, 2 * chunk.readers.stride};
  read_state(chunk, step.state, probes, count, chunk.spare, ahead);
  solve(tokens, chunk, chunk.spare);
  if (next == nullptr) return;
  multiply({chunk.width, count, chunk.depth, transposed(chunk.updates), chunk.keys,
            chunk.state(next), step.state, chunk.whole_decay},
           ahead);
}

// Completes grad_updates, and fills grad_reads and updates.
void solve_backwards(const Step<float>& step, const Chunk& chunk) {
  const Rows reads = chunk.grad_reads;
  const int64_t count = step.tokens.count;
  const auto scale = static_cast<float>(chunk.f.scale);
  load_tile(step.tokens.value_rows(step.p.grad_o), reads[1], 2 * reads.stride);
  for (int64_t j = count - 1; j >= 0; --j) {
    float* grad_o = reads[2 * j + 1];
    float* grad_u = chunk.grad_updates[j];
    for (int64_t c = 0; c < chunk.width; c += kLanes) store(grad_o + c, load(grad_o + c) * scale);
    add_rows(chunk.couplings[2 * j + 1] + j, kChunk, reads.from(2 * j + 1), 2 * (count - j) - 1,
             chunk.width, grad_u);
    for (int64_t c = 0; c < chunk.width; c += kLanes) {
      const Floats beta = chunk.beta.at(j, c);
      store(reads[2 * j] + c, -beta * load(grad_u + c));
      store(chunk.updates[j] + c, beta * load(chunk.errors[j] + c));
    }
  }
}

// The gradients of v, beta and write.
void store_value_gradients(const Step<float>& step, const Chunk& chunk) {
  const Problem& p = step.p;
  const Source& tokens = step.tokens;
  const Rows out = chunk.spare;
  const auto fill_out = [&](auto entry) {
    for (int64_t i = 0; i < tokens.count; ++i) {
      for (int64_t c = 0; c < chunk.width; c += kLanes) store(out[i] + c, entry(i, c));
    }
  };
  const auto grad_error = [&](int64_t i, int64_t c) { return -load(chunk.grad_reads[2 * i] + c); };
  fill_out([&](int64_t i, int64_t c) { return grad_error(i, c) * chunk.write.at(i, c); });
  store_tile(tokens.value_rows(p.grad_v), out.data, out.stride);
  if (p.grad_beta) {
    fill_out([&](int64_t i, int64_t c) {
      return load(chunk.grad_updates[i] + c) * load(chunk.errors[i] + c);
    });
    store_gate_gradient(tokens, chunk, chunk.f.beta, p.grad_beta, chunk.beta, out,
                        chunk.f.value_dim, true);
  }
  if (p.grad_write) {
    load_tile(tokens.value_rows(chunk.f.v), out.data, out.stride);
    fill_out([&](int64_t i, int64_t c) { return grad_error(i, c) * load(out[i] + c); });
    store_gate_gradient(tokens, chunk, chunk.f.write, p.grad_write, chunk.write, out,
                        chunk.f.value_dim, false);
  }
}

// grad_whole_decay = the sum of S * dS' over the value channels
void contract_states(const Chunk& chunk, Rows state, Rows grad_state) {
  float* sums = chunk.grad_whole_decay;
  fill(sums, chunk.depth, 0);
  for (int64_t row = 0; row < chunk.width; row += 4) {
    for (int64_t d = 0; d < chunk.depth; d += kLanes) {
      Floats sum = load(sums + d);
      DK_UNROLL for (int i = 0; i < 4; ++i) {
        sum = multiply_add(load(state[row + i] + d), load(grad_state[row + i] + d), sum);
      }
      store(sums + d, sum);
    }
  }
}

// What undoing `tokens` touches beyond the scratch, but grad_o.
void list_outputs(const Problem& p, const Source& tokens, bool stores_keys, Upcoming& upcoming) {
  const delta_rule::Problem& f = p.forward;
  const int64_t head = tokens.slice.head;
  if (stores_keys) {
    upcoming.add(tokens.key_rows(p.grad_q, f.key_head(head)));
    upcoming.add(tokens.key_rows(p.grad_k, f.key_head(head)));
  }
  upcoming.add(tokens.key_rows(p.grad_g, head));
  upcoming.add(tokens.key_rows(p.grad_erase, head));
  upcoming.add(tokens.value_rows(p.grad_v));
  upcoming.add(tokens.value_rows(p.grad_beta));
  upcoming.add(tokens.value_rows(p.grad_write));
}

void undo(const Step<float>& step, const StepGradients<float>& gradients) {
  const Problem& p = step.p;
  const Chunk chunk{p.forward, {step.record}, {step.work}};
  const Source& tokens = step.tokens;
  const int64_t count = tokens.count;
  const int64_t lanes = round_up(count, kLanes);
  const int64_t values = chunk.f.value_dim;
  const Rows state = chunk.state(step.state);
  const Rows grad_state = chunk.state(gradients.state);

  Ahead ahead;
  list_scratch(step, chunk, ahead);
  if (tokens.first > 0) {
    ahead.rows.add(tokens.slice.value_rows(p.grad_o, tokens.first - kChunk, kChunk));
  }
  list_outputs(p, tokens, gradients.stores_keys, ahead.rows);
  ahead.spread_over(block_count(chunk.width + 3 * kChunk, chunk.depth));

  carry_decays(chunk, count);
  read_state(chunk, gradients.state, chunk.keys, count, chunk.grad_updates, ahead);
  solve_backwards(step, chunk);
  transpose_rows(chunk.updates, lanes, chunk.width, chunk.by_token);
  const Left reads = plain(chunk.grad_reads);
  multiply({2 * count, values, lanes, reads, chunk.by_token, chunk.grad_couplings}, ahead);
  contract_states(chunk, state, grad_state);
  multiply({2 * count, values, chunk.depth, reads, state, chunk.grad_readers}, ahead);
  multiply({count, values, chunk.depth, plain(chunk.updates), grad_state, chunk.grad_keys}, ahead);
  multiply({chunk.width, 2 * count, chunk.depth, transposed(chunk.grad_reads), chunk.readers,
            grad_state, grad_state.data, chunk.whole_decay},
           ahead);

  store_value_gradients(step, chunk);
  undo_decays(chunk, count);
  add_key_gradients(chunk, count, gradients);
  store_gate_gradient(tokens, chunk, chunk.f.erase, p.grad_erase, chunk.erase, chunk.grad_keys,
                      chunk.f.key_dim, true);
  store_decay_gradient(step, chunk, gradients.parameters);
}

Method<float> method_for(const Problem& p) {
  const Chunk sizes{p.forward};
  return {.chunk_tokens = kChunk,
          .depth = sizes.depth,
          .state_stride = sizes.state_stride,
          .state_size = sizes.width * sizes.state_stride,
          .record_size = sizes.record.used,
          .work_size = sizes.work.used,
          .advance = advance,
          .undo = undo,
          .load = load_tile,
          .store = store_tile};
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return scheduled_workspace_bytes(p, method_for(p));
}

void run(const Problem& p, const Context& context) { run_scheduled(p, context, method_for(p)); }

}  // namespace dk::delta_rule::backward::DK_ISA
