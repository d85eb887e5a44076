#include "ops/linear_attention_backward/cpu/schedule.h"

#include <algorithm>
#include <cmath>

#include "ops/linear_attention_backward/unused.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/threads.h"

namespace dk::linear_attention::backward {
namespace {

// A segment's states take about this much, unless the checkpoints would then take more.
constexpr int64_t kSegmentBytes = int64_t{4} << 20U;

// With this many slices of sequences, no thread count makes it pay to split a shared v's heads.
constexpr int64_t kEnoughTasks = 64;

// A task takes one slice through a sequence, for one head, or for all that share a v. Both ways add
// the heads' gradients of v in the same order.
class Schedule {
 public:
  Schedule(const Problem& p, Form form, const Steps& steps)
      : p_(p),
        f_(p.forward),
        steps_(steps),
        cuts_(f_, form, steps.forward),
        spans_(f_.sequences.count * cuts_.slices),
        state_bytes_(cuts_.bytes_of(cuts_.most.keys)) {
    const int64_t chunks = std::max<int64_t>(cuts_.most_chunks, 1);
    const auto root = static_cast<int64_t>(std::sqrt(static_cast<double>(chunks)));
    const int64_t fitting = std::clamp<int64_t>(kSegmentBytes / state_bytes_, 8, 64);
    segment_ = std::min(chunks, std::max(root, fitting));
    // The state of each chunk of a segment, the checkpoints between segments, and the gradient.
    const int64_t states = chunks == 1 ? 0 : segment_ + ceil_div(chunks, segment_) - 1;
    rows_offset_ = states * state_bytes_;
    work_offset_ = rows_offset_ + cuts_.bytes_of(cuts_.most.tokens);
    scratch_bytes_ = work_offset_ + std::max(steps.scratch_bytes(cuts_.most),
                                             steps.forward.scratch_bytes(cuts_.most));
    terms_offset_ = cpu::workspace_for(scratch_bytes_, spans_ * f_.heads);
    const bool always_joins = f_.shared_value && spans_ >= kEnoughTasks;
    decays_offset_ = terms_offset_ + (has_terms(always_joins) ? terms(always_joins).bytes() : 0);
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return decays_offset_ + decay_index(cuts_.slices, 0, 0, 0) * sizeof(double);
  }

  void run(const Context& context) const {
    zero_unused_gradients(p_);
    char* workspace = static_cast<char*>(context.workspace);
    const bool joins = joins_heads(context);
    const Terms values = terms(joins, workspace + terms_offset_);
    const Sums sums = {has_terms(joins) ? &values : nullptr, joins,
                       reinterpret_cast<double*>(workspace + decays_offset_)};
    const int64_t groups = joins ? 1 : f_.heads;
    cpu::run_tasks(context, spans_ * groups, scratch_bytes_, [&](int64_t task, void* scratch) {
      const int64_t item = task / cuts_.slices;
      for (int64_t head = item % groups; head < f_.heads; head += groups) {
        walk(cuts_.span(f_, context, item / groups, head, task % cuts_.slices), sums,
             static_cast<char*>(scratch));
      }
    });
    if (has_terms(joins)) values.sum(context, steps_.forward, p_.grad_v, f_.shared_value);
    if (wants_decay()) sum_decays(sums.decays);
  }

 private:
  // Where tasks leave what several of them add to.
  struct Sums {
    const Terms* values;  // nullptr: grad_v itself.
    bool joins;
    double* decays;
  };

  [[nodiscard]] bool wants_decay() const { return p_.grad_g || p_.grad_per_head; }

  // Whether that leaves the threads idle for less than a tenth of the time.
  [[nodiscard]] bool joins_heads(const Context& context) const {
    if (!f_.shared_value || spans_ >= kEnoughTasks) return f_.shared_value;
    const int64_t threads = cpu::thread_count(context);
    const bool even = !f_.sequences.cu_seqlens && 10 * spans_ >= 9 * round_up(spans_, threads);
    return threads == 1 || even;
  }

  [[nodiscard]] bool has_terms(bool joins) const {
    const bool can_add = p_.grad_v.dtype == cuts_.real && p_.grad_v.stride[3] == 1;
    return cuts_.slices > 1 || (f_.shared_value && !(joins && can_add));
  }

  [[nodiscard]] Terms terms(bool joins, void* memory = nullptr) const {
    return {f_, cuts_, joins ? 1 : f_.heads, memory};
  }

  [[nodiscard]] int64_t decay_index(int64_t slice, int64_t head, int64_t batch,
                                    int64_t token) const {
    if (!wants_decay()) return 0;
    return ((slice * f_.heads + head) * f_.sequences.batch + batch) * f_.sequences.tokens + token;
  }

  void walk(const Piece& span, const Sums& sums, char* scratch) const {
    const int64_t chunks = cuts_.chunks_of(span);
    const Tile grad_last = span.state(p_.grad_final_state);
    const Tile grad_first = span.state(p_.grad_initial_state);
    if (chunks == 0)
      return copy_state(steps_.forward, grad_last, grad_first, scratch + rows_offset_);

    const auto place = [&](int64_t i) {
      return cuts_.rows_in(scratch + i * state_bytes_, span.keys);
    };
    // Place 0 is the gradient's, as a segment starts from a checkpoint or the initial state.
    const auto entering = [&](int64_t chunk) {
      if (chunk == 0) return span.state(f_.initial_state);
      return place(chunk % segment_ != 0 ? chunk % segment_ : segment_ - 1 + chunk / segment_);
    };
    double gamma[kMostChunkTokens];
    const auto advance = [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) {
        steps_.forward.advance(cuts_.chunk(span, i, i + 1, gamma), entering(i), entering(i + 1), {},
                               scratch + work_offset_);
      }
    };
    advance(0, chunks - 1);
    for (int64_t i = chunks - 1; i >= 0; --i) {
      const bool is_last = i + 1 == chunks;
      if (!is_last && (i + 1) % segment_ == 0) advance(i + 1 - segment_, i);
      const Piece piece = cuts_.chunk(span, i, i - 1, gamma);
      undo({p_, piece, entering(i), is_last ? grad_last : place(0), i == 0 ? grad_first : place(0)},
           sums, scratch);
    }
  }

  void undo(Undo operands, const Sums& sums, char* scratch) const {
    const Piece& piece = operands.piece;
    const Tile grad_v = sums.values != nullptr ? sums.values->of(piece, sums.joins ? 0 : piece.head)
                                               : piece.value_rows(p_.grad_v);
    const bool adds = sums.joins && piece.head > 0;
    operands.grad_v = adds ? cuts_.rows_in(scratch + rows_offset_, piece.tokens) : grad_v;
    if (wants_decay()) {
      operands.grad_gamma = sums.decays + decay_index(piece.first_key / cuts_.most.keys, piece.head,
                                                      piece.batch, piece.first_token);
    }
    steps_.undo(operands, scratch + work_offset_);
    if (adds) add_to(grad_v, operands.grad_v);
    if (!f_.g || operands.grad_gamma == nullptr) return;
    for (int64_t t = 0; t < piece.tokens; ++t) operands.grad_gamma[t] *= piece.gamma[t];
  }

  void sum_decays(const double* decays) const {
    const int64_t begin = f_.sequences.leading_gap().end;
    const int64_t end = f_.sequences.trailing_gap().begin;
    for (int64_t head = 0; head < f_.heads; ++head) {
      double all = 0;
      for (int64_t batch = 0; batch < f_.sequences.batch; ++batch) {
        for (int64_t token = begin; token < end; ++token) {
          double sum = 0;
          for (int64_t slice = 0; slice < cuts_.slices; ++slice) {
            sum += decays[decay_index(slice, head, batch, token)];
          }
          if (p_.grad_g) p_.grad_g.store(p_.grad_g.offset(batch, token, head), sum);
          all += sum;
        }
      }
      if (p_.grad_per_head) p_.grad_per_head.store(p_.grad_per_head.offset(head), all);
    }
  }

  const Problem& p_;
  const linear_attention::Problem& f_;
  const Steps& steps_;
  Cuts cuts_;
  int64_t spans_;
  int64_t state_bytes_;
  int64_t segment_ = 0;  // In chunks.
  // A task's scratch: states, a chunk's gradient of v, and the steps' own.
  int64_t rows_offset_ = 0;
  int64_t work_offset_ = 0;
  size_t scratch_bytes_ = 0;
  // The workspace: the tasks' scratch, the terms of grad_v, and those of the decay's gradient.
  size_t terms_offset_ = 0;
  size_t decays_offset_ = 0;
};

}  // namespace

size_t scheduled_workspace_bytes(const Problem& p, Form form, const Steps& steps) {
  return Schedule(p, form, steps).workspace_bytes();
}

void run_scheduled(const Problem& p, const Context& context, Form form, const Steps& steps) {
  Schedule(p, form, steps).run(context);
}

}  // namespace dk::linear_attention::backward
