// The warps that run ahead of the workers: the loader and the planners.
#pragma once

#include <cstdint>

#include "ops/linear_attention/cuda/chunked/shared.cuh"
#include "ops/linear_attention/cuda/gate.cuh"
#include "platform/cuda/ptx_copy.cuh"

namespace dk::linear_attention::chunked {

// Where a panel comes from. Programs number theirs, so that the code that loads one exists once.
struct Request {
  static __device__ __forceinline__ Request tokens(const Job& job, const Step& step, Source source,
                                                   int channel) {
    const int head = source == kV && job.p.shared_value ? 0 : step.head;
    return {source, {step.batch, step.token, head, channel}, step.rows, false, false};
  }

  // A Panel, or a Band. A checkpoint that does not exist is read past its end, as zeros.
  static __device__ __forceinline__ Request checkpoint(const Job& job, const Step& step,
                                                       bool reverse, int key, int value,
                                                       bool is_band) {
    key = step.has_checkpoint(reverse) ? key : job.keys;
    return {reverse ? kGradients : kStates,
            {step.chunk, key, step.head, value},
            job.keys - key,
            is_band,
            false};
  }

  // The first or the second of the queries and the keys. Equal ones are loaded once.
  static __device__ __forceinline__ Request one_of_pair(const Job& job, const Step& step,
                                                        bool is_second, int key) {
    Request request = tokens(job, step, is_second != step.reverse ? kK : kQ, key);
    request.is_repeat = is_second && job.p.key_is_query;
    return request;
  }

  Source source;
  cuda::BoxOrigin at;
  int rows;  // That exist
  bool is_band;
  bool is_repeat;
};

// By cp.async. What the tensor does not have becomes zeros.
__device__ __forceinline__ void copy_box(Panel<kPanelColumns>& box, const cuda::BoxedTensor& tensor,
                                         cuda::BoxOrigin at, int rows) {
  const int lane = cuda::fresh_lane();
  const int row = lane / 8;
  const int column = lane % 8 * 8;
  const View<4>& view = tensor.view;
  if (at.channel + column >= tensor.size[3]) rows = 0;
  int64_t from = view.offset(at.batch, at.token + row, at.head) + at.channel + column;
#pragma unroll 2
  for (int r = row; r < kPanelColumns; r += 4, from += 4 * view.stride[1]) {
    cuda::copy_async(box.at(r, column), view.pointer<BFloat16>() + (r < rows ? from : 0), r < rows);
  }
}

template <class Platform, class Program>
__device__ __forceinline__ void load_steps(const Job& job, const Program& program,
                                           const typename Platform::Maps& maps) {
  auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
  Cursor<Platform::kRingPanels> cursor;
  program.for_steps(job, [&](const Step& step) {
    const int panels = program.panels(job, step);
#pragma unroll 1
    for (int i = 0; i < panels; ++i) {
      auto [source, at, rows, is_band, is_repeat] = program.request(job, step, i);
      if (is_repeat) continue;
      const cuda::BoxedTensor& tensor = job.sources[source];
      auto* boxes = reinterpret_cast<Panel<kPanelColumns>*>(&shared.ring[cursor.index]);
      cuda::Barrier& loaded = shared.loaded[cursor.index];
      shared.released[cursor.index].wait(cursor.parity ^ 1U);
      cursor.advance();
      // TMA would bring the next sequence's rows, which may hold anything.
      const bool is_plain = rows >= Platform::kTokens || at.token + rows >= tensor.size[1];
      if (is_plain && Platform::load_boxes(boxes, maps, source, at, is_band, loaded)) continue;
#pragma unroll 1
      for (int box = 0; box < Platform::kTokens / kPanelColumns; ++box) {
        copy_box(boxes[box], tensor, at, rows);
        at.channel += is_band ? kPanelColumns : 0;
        at.token += is_band ? 0 : kPanelColumns;
        rows -= is_band ? 0 : kPanelColumns;
      }
      cuda::arrive_after_copies(loaded);
    }
  });
  cuda::wait_for_copies();
}

// Reads a lane's edges, and returns the chunk's last one.
template <int kTokens, int kEach>
__device__ __forceinline__ float read_edges(const Problem& p, const Step& step,
                                            float (&edges)[kEach]) {
  const View<3> gates = gates_of(p);
  const int lane = cuda::fresh_lane();
  const auto row = [&](int i) {
    return (i == kEach ? kTokens : kEach * lane + i) - (p.decay_last ? 1 : 0);
  };
  uint32_t bits[kEach + 1] = {};
  const auto fetch_all = [&]<class Bits>(const Bits* first) {
#pragma unroll
    for (int i = 0; i <= kEach; ++i) {
      bits[i] = first[greater(0, lesser(row(i), step.rows - 1)) * gates.stride[1]];
    }
  };
  if (step.rows > 0 && gates.dtype == DK_FLOAT32) {
    fetch_all(gates.pointer<uint32_t>(step.batch, step.token, step.head));
  } else if (step.rows > 0 && gates) {
    fetch_all(gates.pointer<uint16_t>(step.batch, step.token, step.head));
  }
  const auto edge = [&](int i) {
    const float gamma = gamma_of(p, bits[i]);
    return row(i) >= 0 && row(i) < step.rows ? gamma : 1;
  };
#pragma unroll
  for (int i = 0; i < kEach; ++i) edges[i] = edge(i);
  return edge(kEach);
}

template <class Platform, class Program>
__device__ __forceinline__ void plan_steps(const Job& job, const Program& program, int planner) {
  constexpr int kTokens = Platform::kTokens;
  auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
  Stage<kTokens>& stage = shared.stages[planner];
  const int lane = cuda::lane_index();
  Cursor<kPlanners> cursor;
  program.for_steps(job, [&](const Step& step) {
    if (cursor.index == planner) {
      float edges[Decays<kTokens>::kEach];
      const float last = read_edges<kTokens>(job.p, step, edges);
      shared.done[planner].wait(cursor.parity ^ 1U);
      if (lane == 0) stage.step = step;
      stage.decays.template set<Program::kMasks>(edges, last, step.reverse);
      shared.planned[planner].arrive();
    }
    cursor.advance();
  });
  if (cursor.index != planner) return;
  shared.done[planner].wait(cursor.parity ^ 1U);
  if (lane == 0) stage.step.kind = Step::kEnd;
  shared.planned[planner].arrive();
}

}  // namespace dk::linear_attention::chunked
