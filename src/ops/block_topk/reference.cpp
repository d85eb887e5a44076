// The top-k block choice in float64, by sorting. Every other kernel is tested against it.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/block_topk/kernels.h"
#include "platform/cpu/tasks.h"

namespace dk::block_topk {
namespace {

struct Rival {
  double score;
  int64_t block;
};

bool ranks_higher(const Rival& a, const Rival& b) {
  if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(a.score);
  return a.score > b.score || (!(a.score < b.score) && a.block < b.block);
}

// `rivals` has room for N.
void choose(const Problem& p, int64_t row, int64_t token, Rival* rivals) {
  const Field field = p.field(p.positions.first(row), token);
  for (int64_t n = 0; n < field.rivals; ++n) {
    double dot = 0;
    for (int64_t d = 0; d < p.channels; ++d) {
      dot += p.q.load<double>(p.q.offset(row, token, d)) *
             p.centroids.load<double>(p.centroids.offset(row, n, d));
    }
    const double distance = std::log1p(static_cast<double>(field.own - n));
    rivals[n] = {p.scale * dot - p.distance_penalty * distance, n};
  }
  for (int64_t n = 0; p.scores && n < p.blocks; ++n) {
    p.scores.store(p.scores.offset(row, token, n),
                   n < field.rivals ? rivals[n].score : Problem::fixed_score(field, n));
  }
  const int64_t ranked = std::clamp<int64_t>(p.slots - field.forced, 0, field.rivals);
  std::partial_sort(rivals, rivals + ranked, rivals + field.rivals, ranks_higher);
  for (int64_t slot = 0; slot < p.slots; ++slot) {
    const int64_t rank = slot - field.forced;
    p.store_index(row, token, slot,
                  rank >= 0 && rank < ranked ? rivals[rank].block : p.unranked(field, slot));
  }
}

void run(const Problem& p, const Context& /*context*/) {
  std::vector<Rival> rivals(p.blocks);
  for (int64_t i = 0; i < p.batch * p.tokens; ++i) {
    choose(p, i / p.tokens, i % p.tokens, rivals.data());
  }
}

constexpr int64_t kQueriesPerTask = 16;

int64_t task_count(const Problem& p) { return ceil_div(p.batch * p.tokens, kQueriesPerTask); }

size_t general_workspace(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(p.blocks * sizeof(Rival), task_count(p));
}

void run_threaded(const Problem& p, const Context& context) {
  cpu::run_tasks(context, task_count(p), p.blocks * sizeof(Rival),
                 [&](int64_t task, void* scratch) {
                   const int64_t end = lesser((task + 1) * kQueriesPerTask, p.batch * p.tokens);
                   for (int64_t i = task * kQueriesPerTask; i < end; ++i) {
                     choose(p, i / p.tokens, i % p.tokens, static_cast<Rival*>(scratch));
                   }
                 });
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

// The same, threaded over groups of queries.
constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = general_workspace,
                                               .run = run_threaded};

}  // namespace dk::block_topk
