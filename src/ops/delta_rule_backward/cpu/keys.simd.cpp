// The work of a chunk along the key channels: normalisation, and the decays between its tokens.
#include "ops/delta_rule/cpu/coupling.h"
#include "ops/delta_rule_backward/cpu/chunk.h"

namespace dk::delta_rule::backward::DK_ISA {
namespace {

// The products of a token's two rows with those of `others`.
DK_INLINE Sums dot_pair(Rows pair, Rows others, int64_t depth) {
  Floats first{};
  Floats second{};
  for (int64_t d = 0; d < depth; d += kLanes) {
    first = multiply_add(load(pair[0] + d), load(others[0] + d), first);
    second = multiply_add(load(pair[1] + d), load(others[1] + d), second);
  }
  return sum_lanes(first, second);
}

}  // namespace

void load_keys(const Source& tokens, const Chunk& chunk) {
  const delta_rule::Problem& f = chunk.f;
  const Rows rows = chunk.normalized;
  const int64_t depth = chunk.depth;
  const int64_t key_head = f.key_head(tokens.slice.head);
  load_tile(tokens.key_rows(f.k, key_head), rows[0], 2 * rows.stride);
  load_tile(tokens.key_rows(f.q, key_head), rows[1], 2 * rows.stride);
  if (!f.normalize_qk) return;
  for (int64_t i = 0; i < 2 * tokens.count; i += 2) {
    const Sums squares = dot_pair(rows.from(i), rows.from(i), depth);
    chunk.inverse_norms[i] = static_cast<float>(1 / __builtin_sqrt(squares.first + f.qk_eps));
    chunk.inverse_norms[i + 1] = static_cast<float>(1 / __builtin_sqrt(squares.second + f.qk_eps));
  }
  for (int64_t i = 0; i < 2 * tokens.count; ++i) {
    const float factor = chunk.inverse_norms[i];
    for (int64_t d = 0; d < depth; d += kLanes) store(rows[i] + d, load(rows[i] + d) * factor);
  }
}

void couple(const Chunk& chunk, int64_t tokens) {
  const int64_t depth = chunk.depth;
  float* probe = chunk.readers.data;
  float between[kChunk];  // With a decay per head, D_ij.
  for (int64_t i = 0; i < tokens; ++i) {
    const Rows own = chunk.normalized.from(2 * i);
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Floats k = load(own[0] + d);
      store(chunk.keys[i] + d, k);
      store(probe + d, k * chunk.erase.at(i, d));
      store(probe + depth + d, load(own[1] + d));
    }
    float* erased = chunk.couplings[2 * i];
    float* attended = chunk.couplings[2 * i + 1];
    const delta_rule::DK_ISA::Coupling coupling{depth,           probe,  chunk.decay.rows[i],
                                                chunk.keys.data, erased, attended};
    if (chunk.f.g_per_channel) {
      coupling.with_keys<true>(i);
      coupling.with_block<1, false>(i);
      continue;
    }
    coupling.with_keys<false>(i + 1);
    between[i] = 1;
    for (int64_t j = 0; j < i; ++j) {
      between[j] *= *chunk.decay.rows[i];
      erased[j] *= between[j];
      attended[j] *= between[j];
    }
  }
}

void carry_decays(const Chunk& chunk, int64_t tokens) {
  for (int64_t d = 0; d < chunk.depth; d += kLanes) {
    Floats since_start = broadcast(1);
    Floats until_end = broadcast(1);
    for (int64_t i = 0, j = tokens - 1; i < tokens; ++i, --j) {
      since_start *= chunk.decay.at(i, d);
      const Floats e = load(chunk.normalized[2 * i] + d) * chunk.erase.at(i, d);
      store(chunk.readers[2 * i] + d, e * since_start);
      store(chunk.readers[2 * i + 1] + d, load(chunk.normalized[2 * i + 1] + d) * since_start);
      store(chunk.keys[j] + d, load(chunk.normalized[2 * j] + d) * until_end);
      until_end *= chunk.decay.at(j, d);
    }
    store(chunk.whole_decay + d, since_start);
  }
}

// The state at token t is a sum of decayed terms: S, and k_j u_j^T for j <= t. Going backwards,
// `pull` holds each term's product with the gradient of that state. The gradient of t's log decay
// sums the terms that t decays, so each summand holds that decay. The usual running sum of
// q dq - k dk is cheaper, but under strong decay it cancels down to rounding noise.
void undo_decays(const Chunk& chunk, int64_t tokens) {
  for (int64_t d = 0; d < chunk.depth; d += kLanes) {
    Floats k[kChunk];
    Floats decay[kChunk];
    Floats since_start[kChunk];
    Floats pull[kChunk];
    Floats so_far = broadcast(1);
    for (int64_t t = 0; t < tokens; ++t) {
      k[t] = load(chunk.normalized[2 * t] + d);
      decay[t] = chunk.decay.at(t, d);
      since_start[t] = so_far *= decay[t];
      pull[t] = load(chunk.grad_keys[t] + d);
    }
    Floats state_pull = load(chunk.grad_whole_decay + d);
    for (int64_t t = tokens - 1; t >= 0; --t) {
      const float* grad_erased = chunk.grad_couplings[2 * t];
      const float* grad_attended = chunk.grad_couplings[2 * t + 1];
      const Floats erase = chunk.erase.at(t, d);
      const Floats e = k[t] * erase;
      const Floats q = load(chunk.normalized[2 * t + 1] + d);
      const Floats own_decay = decay[t];
      Floats grad_e = load(chunk.grad_readers[2 * t] + d);
      Floats grad_q = load(chunk.grad_readers[2 * t + 1] + d);
      state_pull = multiply_add(e, grad_e, multiply_add(q, grad_q, state_pull));
      Floats grad_log = since_start[t] * state_pull;
      state_pull *= own_decay;
      grad_e *= since_start[t];
      grad_q = multiply_add(broadcast(grad_attended[t]), k[t], grad_q * since_start[t]);
      Floats between = own_decay;
      for (int64_t j = t - 1; j >= 0; --j) {
        const Floats key = k[j] * between;
        const Floats erased = broadcast(grad_erased[j]);
        const Floats attended = broadcast(grad_attended[j]);
        const Floats pulled = multiply_add(erased, e, multiply_add(attended, q, pull[j]));
        between *= decay[j];
        grad_e = multiply_add(erased, key, grad_e);
        grad_q = multiply_add(attended, key, grad_q);
        grad_log = multiply_add(pulled, key, grad_log);
        pull[j] = pulled * own_decay;
      }
      const Floats grad_k = multiply_add(broadcast(grad_attended[t]), q, pull[t]);
      store(chunk.grad_readers[2 * t] + d, multiply_add(grad_e, erase, grad_k));
      store(chunk.grad_readers[2 * t + 1] + d, grad_q);
      store(chunk.grad_keys[t] + d, grad_e * k[t]);
      store(chunk.grad_decays[t] + d, grad_log);
    }
  }
}

void add_key_gradients(const Chunk& chunk, int64_t tokens, const StepGradients<float>& gradients) {
  const int64_t depth = chunk.depth;
  const bool normalizes = chunk.f.normalize_qk;
  const bool first = gradients.first;
  // With one channel, the gradient and its part along y differ by eps / (x^2 + eps) alone.
  const bool lone = normalizes && chunk.f.key_dim == 1;
  float along[2 * kChunk] = {};
  for (int64_t i = 0; normalizes && !lone && i < 2 * tokens; i += 2) {
    const Sums sums = dot_pair(chunk.normalized.from(i), chunk.grad_readers.from(i), depth);
    along[i] = sums.first;
    along[i + 1] = sums.second;
  }
  for (int64_t i = 0; i < 2 * tokens; ++i) {
    const Floats against = broadcast(-along[i]);
    float factor = normalizes ? chunk.inverse_norms[i] : 1;
    if (lone) factor *= static_cast<float>(chunk.f.qk_eps * factor * factor);
    const float* y = chunk.normalized[i];
    const float* gradient = chunk.grad_readers[i];
    float* sums = gradients.keys + i * depth;
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Floats term = factor * multiply_add(against, load(y + d), load(gradient + d));
      store(sums + d, first ? term : load(sums + d) + term);
    }
  }
}

}  // namespace dk::delta_rule::backward::DK_ISA
