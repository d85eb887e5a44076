// How the CPU kernels cut a call into tasks and pieces. Cuts that change a result's bits follow
// from K and V alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "ops/linear_attention/cpu/piece.h"

namespace dk::linear_attention {

// The three kernels of an instruction set. The first two differ only in the length of a chunk.
enum class Form { kWide, kChunked, kRecurrent };

int64_t chunk_tokens(const Problem& p, Form form);

struct Cuts {
  Cuts(const Problem& p, Form form, const Steps& steps);

  // The whole sequence `n`, for one slice of one head.
  [[nodiscard]] Piece span(const Problem& p, const Context& context, int64_t n, int64_t head,
                           int64_t slice) const;
  [[nodiscard]] int64_t chunks_of(const Piece& span) const;
  // Its chunk number `index`, with its decays in `gamma`. The task goes on with number `next`.
  Piece chunk(const Piece& span, int64_t index, int64_t next, double* gamma) const;

  // Rows of V reals in `memory`, and their size, which is whole cache lines.
  [[nodiscard]] Tile rows_in(char* memory, int64_t rows) const;
  [[nodiscard]] int64_t bytes_of(int64_t rows) const { return rows * stride * size_of(real); }

  dk_dtype real;
  int64_t stride;
  Extent most;  // The largest piece.
  int64_t slices;
  int64_t most_chunks;
};

// Terms of the sum that a [B, T, heads, V] result is, in the workspace: [slice, head, B, T, V].
class Terms {
 public:
  Terms(const Problem& p, const Cuts& cuts, int64_t heads, void* memory = nullptr)
      : p_(p), cuts_(cuts), heads_(heads), memory_(static_cast<char*>(memory)) {}

  [[nodiscard]] int64_t bytes() const { return offset(cuts_.slices, 0, 0, 0); }
  [[nodiscard]] Tile of(const Piece& piece, int64_t head) const;
  // Adds over the slices, after adding over the heads if `over_heads`. It spoils the terms.
  void sum(const Context& context, const Steps& steps, const View<4>& result,
           bool over_heads) const;

 private:
  [[nodiscard]] int64_t offset(int64_t slice, int64_t head, int64_t batch, int64_t token) const;

  const Problem& p_;
  const Cuts& cuts_;
  int64_t heads_;
  char* memory_;
};

// sum += term. Both hold the same kind of reals in dense rows.
void add_to(const Tile& sum, const Tile& term);

// What an empty sequence does to a state. `row` has room for one of its rows.
void copy_state(const Steps& steps, const Tile& from, const Tile& to, void* row);

size_t scheduled_workspace_bytes(const Problem& p, Form form, const Steps& steps);
void run_scheduled(const Problem& p, const Context& context, Form form, const Steps& steps);

}  // namespace dk::linear_attention
