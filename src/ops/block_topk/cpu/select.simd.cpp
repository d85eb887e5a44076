// The top-k in vectors of float32, with a query to a lane. Most scores only meet a threshold: they
// never get their exact penalty or a key.
#include "ops/block_topk/cpu/rows.h"
#include "ops/block_topk/cpu/shortlists.h"
#include "platform/cpu/tile.h"

namespace dk::block_topk::DK_ISA {
namespace {

// The queries of a task, which share each tile of centroids.
constexpr int64_t kQueries = 64;
constexpr int64_t kGroups = kQueries / kLanes;

// Eight sums at a time: kVectors of queries, with as many blocks as that leaves.
template <int kVectors>
DK_INLINE void multiply(const float* q, const float* centroids, int64_t channels, int64_t stride,
                        float* dots) {
  constexpr int kBlocks = 8 / kVectors;
  for (int64_t block = 0; block < kTileBlocks; block += kBlocks) {
    Floats sums[8] = {};
    for (int64_t d = 0; d < channels; ++d) {
      DK_UNROLL for (int i = 0; i < 8; ++i) {
        sums[i] = simd::multiply_add(
            simd::load(q + d * kQueries + i % kVectors * kLanes),
            simd::broadcast(centroids[(block + i / kVectors) * stride + d]), sums[i]);
      }
    }
    DK_UNROLL for (int i = 0; i < 8; ++i) {
      simd::store(dots + (block + i / kVectors) * kQueries + i % kVectors * kLanes, sums[i]);
    }
  }
}

class Task {
 public:
  DK_INLINE Task(const Problem& p, cpu::Arena<float>& arena)
      : p_(p),
        stride_(round_up(p.channels, kLanes)),
        wanted_(greater<int64_t>(lesser(p.slots - (p.strict ? 1 : 0), p.blocks), 1)),
        scale_(static_cast<float>(p.scale)),
        penalty_(static_cast<float>(p.distance_penalty)),
        q_(arena.take(p.channels * kQueries)),
        centroids_(arena.take(kTileBlocks * stride_)),
        dots_(arena.take(kTileBlocks * kQueries)) {
    for (int64_t group = 0; group * kLanes < lesser(p.tokens, kQueries); ++group) {
      lists_[group] = Shortlists(wanted_, arena);
    }
  }

  void run(int64_t row, int64_t first_token) {
    row_ = row;
    first_token_ = first_token;
    count_ = lesser(p_.tokens - first_token, kQueries);
    const int64_t position = p_.positions.first(row);
    for (int64_t i = 0; i < count_; ++i) fields_[i] = p_.field(position, first_token + i);
    simd::load_tile(rows_of(p_.q, first_token, count_).transposed(), q_, kQueries);
    const int64_t groups = ceil_div(count_, kLanes);
    for (int64_t group = 0; group < groups; ++group) lists_[group].clear();

    for (int64_t end = fields_[count_ - 1].rivals; end > 0; end -= kTileBlocks) {
      score_tile(end - kTileBlocks, groups);
      if (p_.scores) store_scores();
      for (int64_t group = 0; group < groups; ++group) select(group);
    }
    for (int64_t group = 0; group < groups; ++group) lists_[group].merge();
    for (int64_t i = 0; i < count_; ++i) store_choice(i);
  }

 private:
  [[nodiscard]] cpu::Tile rows_of(const View<3>& view, int64_t first, int64_t count) const {
    return cpu::tile_at(view, view.offset(row_, first), {count, view.stride[1]},
                        {p_.channels, view.stride[2]});
  }

  void score_tile(int64_t first, int64_t groups) {
    first_ = static_cast<int32_t>(first);
    const int64_t missing = greater<int64_t>(-first, 0);
    memset(centroids_, 0, missing * stride_ * sizeof(float));
    simd::load_tile(rows_of(p_.centroids, first + missing, kTileBlocks - missing),
                    centroids_ + missing * stride_, stride_);
    int64_t group = 0;
    for (; group + 2 <= groups; group += 2) {
      multiply<2>(q_ + group * kLanes, centroids_, p_.channels, stride_, dots_ + group * kLanes);
    }
    if (group < groups) {
      multiply<1>(q_ + group * kLanes, centroids_, p_.channels, stride_, dots_ + group * kLanes);
    }
    nearest_ = fields_[0].own - first - (kTileBlocks - 1);
    bound_ =
        bias_bound(bias_at(penalty_, nearest_), bias_at(penalty_, fields_[count_ - 1].own - first));
    has_biases_ = false;
  }

  // The query's bias for block j of the tile is at index -j.
  const float* biases_of(int64_t query) {
    if (!has_biases_) {
      for (int64_t i = 0; i < kTileBlocks + fields_[count_ - 1].own - fields_[0].own; ++i) {
        biases_[i] = bias_at(penalty_, nearest_ + i);
      }
      has_biases_ = true;
    }
    return biases_ + (fields_[query].own - fields_[0].own) + (kTileBlocks - 1);
  }

  [[nodiscard]] DK_INLINE float score(int64_t query, const float* biases, int64_t j) const {
    return dots_[j * kQueries + query] * scale_ + biases[-j];
  }

  void select(int64_t group) {
    Shortlists& lists = lists_[group];
    const Floats thresholds = simd::load(lists.thresholds);
    simd::Words hopeless = {};
    for (int64_t j = kTileBlocks - 1; j >= 0; --j) {
      const Floats most = simd::load(dots_ + j * kQueries + group * kLanes) * scale_ + bound_;
      hopeless += hopeless - bit_cast<simd::Words>(most < thresholds);
    }
    uint32_t hopeful[kLanes];
    uint32_t busy = 0;  // A bit for each lane.
    for (int64_t lane = 0; lane < lesser(kLanes, count_ - group * kLanes); ++lane) {
      hopeful[lane] = ~hopeless[lane];
      busy |= (hopeful[lane] != 0 ? 1U : 0U) << lane;
    }
    while (true) {
      for (uint32_t lanes = busy; lanes != 0; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        const int64_t query = group * kLanes + lane;
        const float* biases = biases_of(query);
        const uint32_t rivals = rival_bits(first_, static_cast<int32_t>(fields_[query].rivals));
        hopeful[lane] = lists.offer(lane, hopeful[lane] & rivals, [&](int j) {
          return make_key(score(query, biases, j), first_ + j);
        });
        busy ^= (hopeful[lane] == 0 ? 1U : 0U) << lane;
      }
      if (busy == 0) return;
      lists.merge();
    }
  }

  void store_scores() {
    for (int64_t query = 0; query < count_; ++query) {
      const float* biases = biases_of(query);
      const int64_t end = lesser<int64_t>(first_ + kTileBlocks, fields_[query].rivals);
      for (int64_t block = greater(first_, 0); block < end; ++block) {
        p_.scores.store(p_.scores.offset(row_, first_token_ + query, block),
                        score(query, biases, block - first_));
      }
    }
  }

  // With the scores of the blocks that are no rivals.
  void store_choice(int64_t query) const {
    const Field& field = fields_[query];
    const int64_t token = first_token_ + query;
    for (int64_t slot = 0; slot < p_.slots; ++slot) {
      const int64_t rank = slot - field.forced;
      p_.store_index(row_, token, slot,
                     rank >= 0 && rank < field.rivals
                         ? block_of(lists_[query / kLanes].at(rank, query % kLanes))
                         : p_.unranked(field, slot));
    }
    for (int64_t block = field.rivals; p_.scores && block < p_.blocks; ++block) {
      p_.scores.store(p_.scores.offset(row_, token, block), Problem::fixed_score(field, block));
    }
  }

  const Problem& p_;
  int64_t stride_;
  int64_t wanted_;
  float scale_, penalty_;
  float* q_;          // [channel, query]
  float* centroids_;  // [block, channel]
  float* dots_;       // [block, query]
  Shortlists lists_[kGroups];
  Field fields_[kQueries];
  int64_t row_ = 0, first_token_ = 0, count_ = 0;

  // The tile at hand.
  int32_t first_ = 0;
  int64_t nearest_ = 0;  // The least distance from a query's block.
  float bound_ = 0;      // No bias is higher.
  bool has_biases_ = false;
  float biases_[kTileBlocks + kQueries] = {};  // By distance, from `nearest_`.
};

size_t scratch_bytes(const Problem& p) {
  cpu::Arena<float> arena;
  const Task unused(p, arena);
  return arena.bytes();
}

int64_t task_count(const Problem& p) { return p.batch * ceil_div(p.tokens, kQueries); }

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p), task_count(p));
}

void run(const Problem& p, const Context& context) {
  const int64_t per_row = ceil_div(p.tokens, kQueries);
  cpu::run_tasks(context, task_count(p), scratch_bytes(p), [&](int64_t index, void* scratch) {
    // Early and late tokens in turn, so that any run of tasks has its share of the work.
    const int64_t turn = index % per_row;
    const int64_t part = turn % 2 == 0 ? per_row - 1 - turn / 2 : turn / 2;
    cpu::Arena<float> arena{static_cast<float*>(scratch)};
    Task(p, arena).run(index / per_row, part * kQueries);
  });
}

}  // namespace dk::block_topk::DK_ISA
