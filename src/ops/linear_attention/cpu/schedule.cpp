#include "ops/linear_attention/cpu/schedule.h"

#include <algorithm>

#include "ops/linear_attention/unused.h"
#include "platform/cpu/tasks.h"

namespace dk::linear_attention {
namespace {

// Each slice repeats the products of a chunk's scores with its values. This keeps those to a few
// percent of its work, and its sums over key channels short enough to be accurate.
int64_t slice_keys(const Problem& p) {
  const int64_t most = std::clamp<int64_t>(32 * round_up<int64_t>(p.value_dim, 8), 1024, 8192);
  const int64_t even = ceil_div(p.key_dim, ceil_div(p.key_dim, most));
  return std::min(round_up<int64_t>(even, 256), p.key_dim);
}

template <class Real>
void add_reals(const Tile& sum, const Tile& term) {
  for (int64_t row = 0; row < sum.rows.size; ++row) {
    Real* __restrict to = sum.pointer<Real>(row, 0);
    const Real* __restrict from = term.pointer<Real>(row, 0);
    for (int64_t j = 0; j < sum.columns.size; ++j) to[j] += from[j];
  }
}

// A task takes one slice of one head through a sequence. Its scratch starts with the state.
class Schedule {
 public:
  Schedule(const Problem& p, Form form, const Steps& steps)
      : p_(p),
        steps_(steps),
        cuts_(p, form, steps),
        tasks_(p.sequences.count * p.heads * cuts_.slices),
        state_bytes_(cuts_.bytes_of(cuts_.most_chunks > 1 ? cuts_.most.keys : 1)),
        scratch_bytes_(state_bytes_ + steps.scratch_bytes(cuts_.most)),
        terms_offset_(cpu::workspace_for(scratch_bytes_, tasks_)) {}

  [[nodiscard]] size_t workspace_bytes() const {
    return terms_offset_ + (cuts_.slices > 1 ? Terms(p_, cuts_, p_.heads).bytes() : 0);
  }

  void run(const Context& context) const {
    zero_unused_outputs(p_);
    const Terms terms(p_, cuts_, p_.heads, static_cast<char*>(context.workspace) + terms_offset_);
    cpu::run_tasks(context, tasks_, scratch_bytes_, [&](int64_t task, void* scratch) {
      const int64_t item = task / cuts_.slices;
      walk(cuts_.span(p_, context, item / p_.heads, item % p_.heads, task % cuts_.slices), terms,
           static_cast<char*>(scratch));
    });
    if (cuts_.slices > 1) terms.sum(context, steps_, p_.o, /*over_heads=*/false);
  }

 private:
  void walk(const Piece& span, const Terms& terms, char* scratch) const {
    const Tile initial = span.state(p_.initial_state);
    const Tile last = span.state(p_.final_state);
    const Tile state = cuts_.rows_in(scratch, span.keys);
    const int64_t chunks = cuts_.chunks_of(span);
    if (chunks == 0) copy_state(steps_, initial, last, scratch);
    double gamma[kMostChunkTokens];
    for (int64_t i = 0; i < chunks; ++i) {
      const Piece piece = cuts_.chunk(span, i, i + 1, gamma);
      const Tile out = cuts_.slices > 1 ? terms.of(piece, piece.head) : piece.value_rows(p_.o);
      steps_.advance(piece, i == 0 ? initial : state, i + 1 == chunks ? last : state, out,
                     scratch + state_bytes_);
    }
  }

  const Problem& p_;
  const Steps& steps_;
  Cuts cuts_;
  int64_t tasks_;
  int64_t state_bytes_;
  size_t scratch_bytes_;
  size_t terms_offset_;
};

}  // namespace

int64_t chunk_tokens(const Problem& p, Form form) {
  if (form == Form::kWide) return kMostChunkTokens;
  // A longer chunk spends more on its pairs of tokens, and less on moving the state.
  const int64_t entries = p.key_dim * p.value_dim;
  if (form == Form::kRecurrent || entries <= 4096) return 32;
  return entries <= 32768 ? 64 : 128;
}

Cuts::Cuts(const Problem& p, Form form, const Steps& steps)
    : real(steps.real),
      stride(padded(p.value_dim)),
      most{std::clamp<int64_t>(p.sequences.tokens, 1, chunk_tokens(p, form)), slice_keys(p),
           p.value_dim},
      slices(ceil_div(p.key_dim, most.keys)),
      most_chunks(ceil_div(p.sequences.tokens, most.tokens)) {}

Piece Cuts::span(const Problem& p, const Context& context, int64_t n, int64_t head,
                 int64_t slice) const {
  const Sequence s = p.sequences[n];
  const int64_t first_key = slice * most.keys;
  const Extent extent = {s.length, std::min(most.keys, p.key_dim - first_key), p.value_dim};
  return {extent, p, context.invariant, n, s.batch, head, s.begin, first_key};
}

int64_t Cuts::chunks_of(const Piece& span) const { return ceil_div(span.tokens, most.tokens); }

Piece Cuts::chunk(const Piece& span, int64_t index, int64_t next, double* gamma) const {
  const auto length = [&](int64_t i) {
    return std::min(most.tokens, span.tokens - i * most.tokens);
  };
  Piece piece = span;
  piece.first_token += index * most.tokens;
  piece.tokens = length(index);
  const bool goes_on = next >= 0 && next < chunks_of(span);
  piece.next_token = span.first_token + (goes_on ? next : index) * most.tokens;
  piece.next_tokens = goes_on ? length(next) : 0;
  for (int64_t t = 0; t < piece.tokens; ++t) {
    const bool repeats = t > 0 && !span.p.g_per_token;
    gamma[t] =
        repeats ? gamma[0] : span.p.gamma<double>(span.batch, piece.first_token + t, span.head);
  }
  piece.gamma = gamma;
  return piece;
}

Tile Cuts::rows_in(char* memory, int64_t rows) const {
  return {memory, real, {rows, stride}, {most.values, 1}};
}

int64_t Terms::offset(int64_t slice, int64_t head, int64_t batch, int64_t token) const {
  const Sequences& s = p_.sequences;
  return cuts_.bytes_of(((slice * heads_ + head) * s.batch + batch) * s.tokens + token);
}

Tile Terms::of(const Piece& piece, int64_t head) const {
  const int64_t slice = piece.first_key / cuts_.most.keys;
  return cuts_.rows_in(memory_ + offset(slice, head, piece.batch, piece.first_token), piece.tokens);
}

void Terms::sum(const Context& context, const Steps& steps, const View<4>& result,
                bool over_heads) const {
  constexpr int64_t kTokens = 32;
  const int64_t begin = p_.sequences.leading_gap().end;
  const int64_t end = p_.sequences.trailing_gap().begin;
  const int64_t blocks = ceil_div(end - begin, kTokens);
  const int64_t results = over_heads ? 1 : heads_;
  cpu::run_tasks(context, p_.sequences.batch * results * blocks, 0, [&](int64_t task, void*) {
    const int64_t token = begin + task % blocks * kTokens;
    const int64_t head = task / blocks % results;
    const int64_t batch = task / blocks / results;
    const int64_t rows = std::min(kTokens, end - token);
    const auto term = [&](int64_t slice, int64_t of_head) {
      return cuts_.rows_in(memory_ + offset(slice, of_head, batch, token), rows);
    };
    for (int64_t slice = 0; slice < cuts_.slices; ++slice) {
      for (int64_t other = 1; over_heads && other < heads_; ++other) {
        add_to(term(slice, 0), term(slice, other));
      }
      if (slice > 0) add_to(term(0, head), term(slice, head));
    }
    steps.store(cpu::tile_at(result, result.offset(batch, token, head), {rows, result.stride[1]},
                             {p_.value_dim, result.stride[3]}),
                term(0, head).data, cuts_.stride);
  });
}

void add_to(const Tile& sum, const Tile& term) {
  sum.dtype == DK_FLOAT64 ? add_reals<double>(sum, term) : add_reals<float>(sum, term);
}

void copy_state(const Steps& steps, const Tile& from, const Tile& to, void* row) {
  if (!is_present(to)) return;
  if (!is_present(from)) return cpu::fill_with_zeros(to);
  for (int64_t i = 0; i < to.rows.size; ++i) {
    steps.load(some_rows(from, i, 1), row, 0);
    steps.store(some_rows(to, i, 1), row, 0);
  }
}

size_t scheduled_workspace_bytes(const Problem& p, Form form, const Steps& steps) {
  return Schedule(p, form, steps).workspace_bytes();
}

void run_scheduled(const Problem& p, const Context& context, Form form, const Steps& steps) {
  Schedule(p, form, steps).run(context);
}

}  // namespace dk::linear_attention
