// Linear attention without states, as products of T x T matrices. With wide keys and few tokens
// that is much less work than a K x V state. W[t, s] is scale * gamma^(t - s) if token t sees
// token s, and 0 otherwise; * multiplies elements.
//
//   P = W * (q k^T)         o = P v          grad_v = P^T grad_o
//   G = W * (grad_o v^T)    grad_q = G k     grad_k = G^T q
#pragma once

#include <cstdint>

#include "ops/linear_attention/webgpu/recurrent.h"

namespace dk::linear_attention::wgsl {

// Which tiles of a product count. One whose left matrix is a triangle has a single part.
enum class Triangle { kNone, kLowerOut, kLowerLeft, kUpperLeft };

// `most_work` is how many multiply-adds for each entry of a state the recurrent kernel is worth.
Verdict supports_wide(const Problem& p, const Context& context, int64_t most_work);

// [part, batch, token, head, token], at the start of the workspace: q k^T, in parts along the keys.
Terms score_terms(const Problem& p, const Context& context);

// out[part, b, i, h, j] = the sum of left[b, i, h, d] * right[b, j, h, d] over a part of d.
void multiply(const Problem& p, const Context& context, const View<4>& left, const View<4>& right,
              int64_t depth, const Terms& shape, const View<5>& out, Triangle triangle);

// out = square * tokens, for a T x T matrix and a token tensor of `width` channels.
void apply(const Problem& p, const Context& context, const View<4>& square, const View<4>& tokens,
           int64_t width, const View<4>& out, Triangle triangle);

// Makes P, which it returns. If there is a `grad_scores`, it turns grad_o v^T into G, or into
// G + G^T if the key is the query. `slopes` gets each token's term of the decay's gradient.
View<4> make_scores(const Problem& p, const Context& context, const View<5>& grad_scores = {},
                    const View<5>& slopes = {});

View<4> first_part(const View<5>& parts);
// Swaps the tokens and the channels.
View<4> flipped(View<4> view);

}  // namespace dk::linear_attention::wgsl
