// The top-k for a few queries. A workgroup takes one. Its threads share out the blocks in fours,
// and then merge their lists, one slot at a time.
#include "ops/block_topk/webgpu/shortlist.wgsl"

var<workgroup> best_ranks: array<atomic<u32>, PASS_SLOTS>;
var<workgroup> best_blocks: array<atomic<i32>, PASS_SLOTS>;

fn take_four(first: i32) {
  var dots: vec4f;
  for (var d = 0; d < params.channels; d += 4) {
    let four = mat4x4f(centroid_quad(first, d), centroid_quad(first + 1, d),
                       centroid_quad(first + 2, d), centroid_quad(first + 3, d));
    dots = add_product(dots, transpose(four), query_quad(d));
  }
  let rank = rank_four(dots, first);
  for (var pending = contenders(rank); pending != 0u;) {
    let i = firstLeadingBit(pending);
    pending ^= 1u << i;
    insert(Entry(rank[i], first + i32(i)));
  }
}

// Takes the best entry of all lists.
fn merge(i: i32) -> Entry {
  let own = best_entry();
  if own.rank != NO_RANK { atomicMax(&best_ranks[i], own.rank); }
  workgroupBarrier();
  let rank = atomicLoad(&best_ranks[i]);
  let ties = own.rank == rank && rank != NO_RANK;
  if ties { atomicMin(&best_blocks[i], own.block); }
  workgroupBarrier();
  let block = atomicLoad(&best_blocks[i]);
  if ties && own.block == block { drop_best(); }
  return Entry(rank, block);
}

fn run(group: i32, thread: i32) {
  query = query_at(group / params.tokens, group % params.tokens);
  if thread == 0 { store_own(); }
  store_fixed_scores(thread, THREADS);
  ceiling = Entry(ABOVE_ALL - 1u, 0);
  for (var slot = query.forced; slot == query.forced || slot < params.slots; slot += PASS_SLOTS) {
    clear_list(PASS_SLOTS);
    for (var four = ceil_div(query.rivals, 4) - 1 - thread; four >= 0; four -= THREADS) {
      take_four(4 * four);
    }
    workgroupBarrier();
    if thread < PASS_SLOTS {
      atomicStore(&best_ranks[thread], NO_RANK);
      atomicStore(&best_blocks[thread], 0x7fffffff);
    }
    workgroupBarrier();
    for (var i = 0; i < min(params.slots - slot, PASS_SLOTS); i++) {
      ceiling = merge(i);
      if thread == 0 { store_entry(slot + i, ceiling); }
    }
  }
}
