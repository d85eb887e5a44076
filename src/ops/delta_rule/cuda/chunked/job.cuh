// The work of one block of a chunked kernel.
#pragma once

#include <cstdint>

#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/sequences.cuh"

namespace dk::delta_rule::chunked {

// What a scan computes besides its state. A backward pass runs the last two.
enum class Task {
  kOutputs,
  kStateOnly,
  kResiduals,  // The u of every token before beta multiplies it, in place of o.
  kGradients,  // It runs backward over the state's gradient. Its v is the gradient of o, and its o
               // that of the residuals.
  kMixes,      // No scan: the chunk is prepared only for its `mix` and the factors of its tokens.
};

DK_INLINE constexpr bool reads_queries(Task task) {
  return task == Task::kOutputs || task == Task::kGradients || task == Task::kMixes;
}

// One launch of a chunked kernel.
struct Pass {
  Schedule schedule;
  bool summarises = false;  // Launch 1 of a split.
  int anchor_slices = 0;    // Blocks for each anchor and head; the summaries' M needs its own.
  int slices = 0;           // Blocks for each sequence and head.
  int stages = 0;
  int stage_bytes = 0;
  bool invariant = false;
  int32_t* error_flag = nullptr;
};

// A job's part of a token tensor, resolved once so that a chunk costs little 64-bit arithmetic.
struct alignas(16) Rows {
  char* first;
  int token_bytes;
  dk_dtype dtype;  // 0 if the tensor is absent

  __device__ __forceinline__ explicit operator bool() const { return dtype != 0; }
  // A number, as it may lie outside the tensor.
  [[nodiscard]] __device__ __forceinline__ uintptr_t address(int token) const {
    return reinterpret_cast<uintptr_t>(first) + int64_t{token} * token_bytes;
  }
  [[nodiscard]] __device__ __forceinline__ char* at(int token) const {
    return reinterpret_cast<char*>(address(token));
  }
};

struct Job {
  enum Kind { kNothing, kZeroOutput, kScan };
  Kind kind;
  int sequence, batch, begin, length;
  int head, key_head;
  int column, columns;
  bool emits;       // It writes outputs.
  bool transition;  // It computes columns of M: it starts from the identity, and v is zero.
  // Indexed [key channel, column of the slice]. Any may be absent.
  View<2> from, to;
  View<2> mirror;  // Also gets the last state: the other scan's M.
  // The job's part of the Trail, if it leaves one.
  char* states;
  float* norms;
  const char* mixes;  // Its first chunk's, if the schedule has any.
  Rows q, k, v, o, g, beta, erase, write;
};

__device__ __forceinline__ View<2> slice_of_pool(const View<4>& pool, int64_t slot,
                                                 const Job& job) {
  if (slot == kNoSlot) return {};
  const int64_t bytes = pool.offset(slot, job.head, 0, job.column) * size_of(pool.dtype);
  return {static_cast<char*>(pool.data) + bytes, pool.dtype, {pool.stride[2], pool.stride[3]}};
}

__device__ __forceinline__ View<2> slice_of_summary(const Problem& p, const Schedule& schedule,
                                                    int scan, int64_t anchor, const Job& job) {
  float* offset = schedule.summary(p, scan, anchor, job.head);
  if (job.transition) offset += p.value_dim * p.key_dim;
  if (job.transition && scan == 0) return {offset + job.column, DK_FLOAT32, {p.key_dim, 1}};
  return {offset + job.column * p.key_dim, DK_FLOAT32, {1, p.key_dim}};
}

__device__ __forceinline__ Rows rows_of(const View<4>& tensor, int batch, int token, int head,
                                        int column) {
  if (!tensor) return {};
  const int size = tensor.dtype == DK_FLOAT32 ? 4 : 2;
  return {static_cast<char*>(tensor.data) + tensor.offset(batch, token, head, column) * size,
          static_cast<int>(tensor.stride[1]) * size, tensor.dtype};
}

// A block among those of its scan.
struct ScanBlock {
  int scan;
  unsigned index;
};

struct GridPlace {
  unsigned slot;
  int head;
  int slice;
};

// Blocks that read the same q and k are neighbours in the grid, so that they meet in L2.
__device__ __forceinline__ GridPlace find_place(const Problem& p, const Pass& pass, ScanBlock own) {
  const auto heads = static_cast<unsigned>(p.value_heads);
  const auto anchors = static_cast<unsigned>(pass.schedule.anchors);
  const unsigned anchor_blocks = anchors * heads * pass.anchor_slices;
  const bool anchored = own.index < anchor_blocks;
  const unsigned block = own.index - (anchored ? 0 : anchor_blocks);
  const unsigned slices = anchored ? pass.anchor_slices : pass.slices;
  const unsigned index = block / slices / heads;
  // Of a split sequence, the piece that has nothing to do in this launch comes last.
  const unsigned anchor = pass.summarises ? index : anchors - 1 - index;
  return {anchored ? anchor : anchors + index, static_cast<int>(block / slices % heads),
          static_cast<int>(block % slices)};
}

// It fills `job` where it lies: held in registers, it would make the whole kernel spill.
template <int kScans>
__device__ __forceinline__ void find_job(const Problem& p, const Pass& pass, ScanBlock own,
                                         int block_columns, Job& job) {
  const auto [slot, head, slice] = find_place(p, pass, own);
  const int scan = kScans == 1 ? 0 : own.scan;
  Piece piece = pass.schedule.piece(p.sequences, slot);
  Sequence& sequence = piece.sequence;
  if (scan == 1) {  // The gradients of states have a row for each sequence.
    sequence.read_slot = p.initial_state ? piece.number : kNoSlot;
    sequence.write_slot = p.final_state ? piece.number : kNoSlot;
  }
  cuda::report_faults(sequence, pass.error_flag);
  const bool first = piece.index == 0;
  const bool last = piece.index == piece.count - 1;

  // The scans that all others would wait for get the narrowest slices, which run fastest.
  const bool hurries = slot < pass.schedule.anchors &&
                       (pass.summarises ? first : sequence.length >= pass.schedule.hurry_from);
  const int width = hurries ? kNarrowestSlice : block_columns;
  const int value_slices = ceil_div(static_cast<int>(p.value_dim), width);
  job = {};
  job.transition = slice >= value_slices;
  job.column = (job.transition ? slice - value_slices : slice) * width;
  job.columns =
      lesser(width, static_cast<int>(job.transition ? p.key_dim : p.value_dim) - job.column);
  const bool in_this_pass = pass.summarises ? !last && !((first || scan == 1) && job.transition)
                                            : (last || !first) && !job.transition;
  if (piece.count == 0 || job.columns <= 0 || !in_this_pass) return;

  job.kind = sequence.padding ? Job::kZeroOutput : Job::kScan;
  const auto length = static_cast<unsigned>(sequence.length);
  const int64_t step = round_up<int64_t>(ceil_div<unsigned>(length, piece.count),
                                         kScans == 1 ? kPieceAlignment : kTileTokens);
  const int64_t from_end = piece.count - 1 - piece.index;
  const int64_t skipped = lesser((scan == 0 ? piece.index : from_end) * step, sequence.length);
  job.sequence = static_cast<int>(piece.number);
  job.batch = static_cast<int>(sequence.batch);
  job.begin = static_cast<int>(sequence.begin + skipped);
  job.length = static_cast<int>(lesser(step, sequence.length - skipped));
  job.head = head;
  job.key_head = p.key_head(head);
  job.emits = p.o && (first || !pass.summarises);

  const auto rows = [&](const View<4>& tensor, int own_head, int column) {
    return rows_of(tensor, job.batch, job.begin, own_head, column);
  };
  job.q = rows(p.q, job.key_head, 0);
  job.k = rows(p.k, job.key_head, 0);
  job.g = rows(p.g, job.head, 0);
  job.beta = rows(p.beta, job.head, 0);
  job.erase = rows(p.erase, job.head, 0);
  if (!job.transition) {
    job.v = rows(p.v, job.head, job.column);
    job.o = rows(p.o, job.head, job.column);
    job.write = rows(p.write, job.head, job.column);
  }
  if (first) {
    job.from = slice_of_pool(p.initial_state, sequence.read_slot, job);
  } else if (!pass.summarises) {
    job.from = slice_of_summary(p, pass.schedule, scan, slot - 1, job);
  }
  if (last) {
    job.to = slice_of_pool(p.final_state, sequence.write_slot, job);
  } else if (pass.summarises) {
    job.to = slice_of_summary(p, pass.schedule, scan, slot, job);
  }
  if (const Mixes& mixes = pass.schedule.mixes; kScans == 1 && mixes.data != nullptr) {
    job.mixes = mixes.at(
        head, p.sequences.first_tile(piece.number, Mixes::kTokens) + skipped / Mixes::kTokens);
  }
  if (kScans == 2 && job.transition) {
    job.mirror = slice_of_summary(p, pass.schedule, 1, slot - piece.index + from_end, job);
  }
  if (kScans == 2 && job.emits) {
    const Trail& trail = pass.schedule.trail;
    const int64_t tile = p.sequences.first_tile(piece.number, kTileTokens) + skipped / kTileTokens;
    job.states = trail.state(p, scan, head, tile) +
                 int64_t{job.column} / 16 * Trail::key_blocks(p) * Trail::kBlockBytes;
    if (p.normalize_qk && job.column == 0) job.norms = trail.norms_of(head, tile);
  }
}

// Consecutive tokens of a job. `rows` is below a whole chunk only at the job's end.
struct Chunk {
  int token;  // Counted from the job's first.
  int rows;
};

}  // namespace dk::delta_rule::chunked
