#include "ops/delta_rule_backward/cpu/schedule.h"

#include <algorithm>
#include <cmath>

#include "ops/delta_rule_backward/unused.h"
#include "platform/cpu/tasks.h"
#include "platform/cpu/threads.h"

namespace dk::delta_rule::backward {
namespace {

// All segments but the last are advanced twice, so they are as long as the outer cache allows.
constexpr int64_t kLeastSegmentChunks = 32;
// With fewer key heads than this in all its sequences, a call has room to split their groups.
constexpr int64_t kEnoughTasks = 16;

// The shape of a call's work. Nothing in it depends on the thread count or on a tensor's contents.
template <class Real>
struct Layout {
  const Problem& p;
  const Method<Real>& method;
  const delta_rule::Problem& f = p.forward;
  int64_t group = f.value_heads / f.key_heads;
  int64_t groups = f.sequences.count * f.key_heads;
  bool may_split = group > 1 && groups < kEnoughTasks;
  int64_t key_row = 2 * method.depth;
  int64_t slot_size = method.state_size + method.record_size;
  int64_t parameters =
      p.grad_a_log || p.grad_dt_bias ? 1 + (p.dt_bias_per_channel ? f.key_dim : 1) : 0;

  // Those of the longest sequence there could be. The square root needs the least memory.
  int64_t chunks = std::max<int64_t>(ceil_div(f.sequences.tokens, method.chunk_tokens), 1);
  int64_t segment_chunks =
      std::min(chunks, std::max(kLeastSegmentChunks, static_cast<int64_t>(std::sqrt(chunks))));
  int64_t segments = ceil_div(chunks, segment_chunks);
  int64_t segment_tokens = segment_chunks * method.chunk_tokens;

  int64_t value_head(int64_t key_head, int64_t member) const {
    return f.tiled_heads ? member * f.key_heads + key_head : key_head * group + member;
  }
};

// The memory of a task that runs `heads` value heads.
template <class Real>
struct Scratch {
  Real* work;
  Real* grad_states;  // [heads]
  Real* checkpoints;  // [heads, segments]
  Real* grad_keys;    // [segment_tokens, 2, depth]
  Real* slots;        // [segment_chunks]: each a state, then a record

  Scratch(const Layout<Real>& layout, int64_t heads, cpu::Arena<Real>& arena)
      : work(arena.take(layout.method.work_size)),
        grad_states(arena.take(heads * layout.method.state_size)),
        checkpoints(arena.take(heads * layout.segments * layout.method.state_size)),
        grad_keys(arena.take(layout.segment_tokens * layout.key_row)),
        slots(arena.take(layout.segment_chunks * layout.slot_size)) {}

  static size_t bytes(const Layout<Real>& layout, int64_t heads) {
    cpu::Arena<Real> arena;
    const Scratch unused(layout, heads, arena);
    return arena.bytes();
  }
};

// The workspace: the tasks' scratch, then what outlives them.
template <class Real>
struct Workspace {
  double* parameters;  // [N, Hv, layout.parameters]
  Real* grad_keys;     // [B, Hv, T, 2, depth], for split groups
  size_t bytes;

  Workspace(const Layout<Real>& layout, void* memory) {
    const delta_rule::Problem& f = layout.f;
    const int64_t heads = f.sequences.count * f.value_heads;
    const int64_t rows = f.sequences.batch * f.value_heads * f.sequences.tokens;
    const size_t whole =
        cpu::workspace_for(Scratch<Real>::bytes(layout, layout.group), layout.groups);
    const size_t split =
        layout.may_split ? cpu::workspace_for(Scratch<Real>::bytes(layout, 1), heads) : 0;
    cpu::Arena<char> arena{static_cast<char*>(memory)};
    arena.take(std::max(whole, split));
    parameters = reinterpret_cast<double*>(arena.take(heads * layout.parameters * sizeof(double)));
    grad_keys = reinterpret_cast<Real*>(
        arena.take(layout.may_split ? rows * layout.key_row * sizeof(Real) : 0));
    bytes = arena.bytes();
  }

  Real* split_keys(const Layout<Real>& layout, const Sequence& sequence, int64_t head) const {
    const int64_t row = sequence.batch * layout.f.value_heads + head;
    return grad_keys + (row * layout.f.sequences.tokens + sequence.begin) * layout.key_row;
  }
};

template <class Real>
void store_keys(const Layout<Real>& layout, const Source& tokens, const Real* rows) {
  const int64_t key_head = layout.f.key_head(tokens.slice.head);
  const Method<Real>& method = layout.method;
  method.store(tokens.key_rows(layout.p.grad_k, key_head), rows, layout.key_row);
  method.store(tokens.key_rows(layout.p.grad_q, key_head), rows + method.depth, layout.key_row);
}

// One sequence, and `heads` value heads of one key head. They take turns segment by segment, so
// that the sums for q and k need only a segment's rows.
template <class Real>
struct Task {
  const Layout<Real>& layout;
  const Workspace<Real>& workspace;
  Scratch<Real> scratch;
  int64_t n;
  int64_t key_head;
  int64_t first_member;
  int64_t heads;
  const Problem& p = layout.p;
  const Method<Real>& method = layout.method;
  Sequence sequence = layout.f.sequences[n];
  int64_t chunks = ceil_div(sequence.length, method.chunk_tokens);
  int64_t segments = ceil_div(chunks, layout.segment_chunks);

  void run() const {
    if (sequence.padding) return;
    for (int64_t i = 0; i < heads; ++i) find_checkpoints(i);
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      for (int64_t i = 0; i < heads; ++i) run_segment(i, segment);
    }
    for (int64_t i = 0; p.grad_initial_state && i < heads; ++i) {
      method.store(slice(i).state(layout.f, p.grad_initial_state, n).transposed(), grad_state(i),
                   method.state_stride);
    }
  }

  Slice slice(int64_t i) const {
    return {sequence, layout.value_head(key_head, first_member + i), 0, layout.f.value_dim};
  }

  Real* grad_state(int64_t i) const { return scratch.grad_states + i * method.state_size; }

  Real* checkpoint(int64_t i, int64_t segment) const {
    return scratch.checkpoints + (i * layout.segments + segment) * method.state_size;
  }

  Real* slot(int64_t c) const { return scratch.slots + c * layout.slot_size; }
  Real* record(int64_t c) const { return slot(c) + method.state_size; }

  Step<Real> step(const Slice& head, int64_t chunk, const Real* state, int64_t c,
                  const Real* upcoming) const {
    const int64_t first = chunk * method.chunk_tokens;
    return {p,
            {layout.f, head, first, std::min(method.chunk_tokens, sequence.length - first)},
            state,
            record(c),
            scratch.work,
            upcoming};
  }

  void load_state(const Slice& head, const View<4>& pool, int64_t slot, Real* state) const {
    std::fill_n(state, method.state_size, Real{0});
    if (!pool || slot == kNoSlot) return;
    method.load(head.state(layout.f, pool, slot).transposed(), state, method.state_stride);
  }

  void find_checkpoints(int64_t i) const {
    const Slice head = slice(i);
    load_state(head, p.grad_final_state, n, grad_state(i));
    Real* state = checkpoint(i, 0);
    load_state(head, layout.f.initial_state, sequence.read_slot, state);
    for (int64_t chunk = 0; chunk < (segments - 1) * layout.segment_chunks; ++chunk) {
      Real* next = checkpoint(i, chunk / layout.segment_chunks + 1);
      method.advance(step(head, chunk, state, 0, nullptr), next);
      state = next;
    }
  }

  void run_segment(int64_t i, int64_t segment) const {
    const Slice head = slice(i);
    const int64_t first = segment * layout.segment_chunks;
    const int64_t count = std::min(layout.segment_chunks, chunks - first);
    const auto state = [&](int64_t c) { return c == 0 ? checkpoint(i, segment) : slot(c); };
    for (int64_t c = 0; c < count; ++c) {
      method.advance(step(head, first + c, state(c), c, c + 2 < count ? record(c + 1) : nullptr),
                     c + 1 < count ? state(c + 1) : nullptr);
    }

    const bool split = heads < layout.group;
    const bool stores_keys = !split && i + 1 == heads;
    Real* keys = split ? workspace.split_keys(layout, sequence, head.head) +
                             segment * layout.segment_tokens * layout.key_row
                       : scratch.grad_keys;
    const int64_t share = (n * layout.f.value_heads + head.head) * layout.parameters;
    double* parameters = layout.parameters > 0 ? workspace.parameters + share : nullptr;
    for (int64_t c = count - 1; c >= 0; --c) {
      const Step<Real> chunk = step(head, first + c, state(c), c, c > 0 ? slot(c - 1) : nullptr);
      // A lone head's rows are stored at once, so they can stay in the cache.
      Real* rows = layout.group == 1 ? keys : keys + c * method.chunk_tokens * layout.key_row;
      method.undo(chunk, {grad_state(i), rows, i == 0, stores_keys, parameters});
      if (stores_keys) store_keys(layout, chunk.tokens, rows);
    }
  }
};

// Adds up the heads of split groups in the order that one task would, which gives the same bits.
template <class Real>
void join_groups(const Layout<Real>& layout, const Workspace<Real>& workspace,
                 const Context& context) {
  const delta_rule::Problem& f = layout.f;
  cpu::run_tasks(context, layout.groups * layout.segments, 0, [&](int64_t index, void* /*none*/) {
    const int64_t group = index / layout.segments;
    const int64_t key_head = group % f.key_heads;
    const Slice head{f.sequences[group / f.key_heads], layout.value_head(key_head, 0)};
    const int64_t first = index % layout.segments * layout.segment_tokens;
    const int64_t count = std::min(layout.segment_tokens, head.sequence.length - first);
    if (head.sequence.padding || count <= 0) return;
    const auto rows = [&](int64_t member) {
      return workspace.split_keys(layout, head.sequence, layout.value_head(key_head, member)) +
             first * layout.key_row;
    };
    Real* sums = rows(0);
    for (int64_t member = 1; member < layout.group; ++member) {
      const Real* terms = rows(member);
      for (int64_t at = 0; at < count * layout.key_row; ++at) sums[at] += terms[at];
    }
    store_keys(layout, {f, head, first, count}, sums);
  });
}

// `shares` is [N, Hv, size].
void store_parameters(const Problem& p, const double* shares, int64_t size) {
  const delta_rule::Problem& f = p.forward;
  for (int64_t head = 0; head < f.value_heads; ++head) {
    for (int64_t i = 0; i < size; ++i) {
      double sum = 0;
      for (int64_t n = 0; n < f.sequences.count; ++n) {
        sum += shares[(n * f.value_heads + head) * size + i];
      }
      if (i == 0 && p.grad_a_log) p.grad_a_log.store(p.grad_a_log.offset(head), sum);
      if (i > 0 && p.grad_dt_bias) p.grad_dt_bias.store(p.grad_dt_bias.offset(head, i - 1), sum);
    }
  }
}

}  // namespace

template <class Real>
size_t scheduled_workspace_bytes(const Problem& p, const Method<Real>& method) {
  return Workspace<Real>({p, method}, nullptr).bytes;
}

template <class Real>
void run_scheduled(const Problem& p, const Context& context, const Method<Real>& method) {
  const delta_rule::Problem& f = p.forward;
  const Layout<Real> layout{p, method};
  const Workspace<Real> workspace(layout, context.workspace);
  const int64_t threads = cpu::thread_count(context);
  const int64_t all_heads = layout.groups * layout.group;
  const bool split = layout.may_split &&
                     ceil_div(all_heads, threads) < layout.group * ceil_div(layout.groups, threads);
  const int64_t heads = split ? 1 : layout.group;

  zero_unused_gradients(p);
  std::fill_n(workspace.parameters, all_heads * layout.parameters, 0.0);
  const auto task = [&](int64_t index, void* memory) {
    cpu::Arena<Real> arena{static_cast<Real*>(memory)};
    const int64_t group = index * heads / layout.group;
    Task<Real>{.layout = layout,
               .workspace = workspace,
               .scratch = {layout, heads, arena},
               .n = group / f.key_heads,
               .key_head = group % f.key_heads,
               .first_member = index * heads % layout.group,
               .heads = heads}
        .run();
  };
  cpu::run_tasks(context, all_heads / heads, Scratch<Real>::bytes(layout, heads), task);
  if (split) join_groups(layout, workspace, context);
  store_parameters(p, workspace.parameters, layout.parameters);
}

template size_t scheduled_workspace_bytes(const Problem&, const Method<float>&);
template size_t scheduled_workspace_bytes(const Problem&, const Method<double>&);
template void run_scheduled(const Problem&, const Context&, const Method<float>&);
template void run_scheduled(const Problem&, const Context&, const Method<double>&);

}  // namespace dk::delta_rule::backward
