#include "ops/causal_conv/cpu/block.h"

#include "ops/causal_conv/cpu/filter.h"

namespace dk::causal_conv::DK_ISA {
namespace {

// Rows between the one being filtered and the one being prefetched, for tensors used in place.
constexpr int64_t kRowsAhead = 2;

// Outputs of a call from which they would leave the caches before anything read them.
constexpr int64_t kLeastStreamedOutputs = int64_t{1} << 22U;

bool has_float_rows(const cpu::Tile& tile) {
  return tile.dtype == DK_FLOAT32 && tile.columns.stride == 1;
}

bool usable_in_place(const cpu::Tile& tile) {
  return has_float_rows(tile) && tile.columns.size % kLanes == 0;
}

// The instruction sets with narrower vectors have no streaming stores.
bool is_worth_streaming(const Problem& p) {
  return kLanes >= 8 &&
         p.sequences.batch * p.sequences.tokens * p.channels >= kLeastStreamedOutputs;
}

bool starts_line(const float* row) { return reinterpret_cast<uintptr_t>(row) % kCacheLine == 0; }

int64_t most_history(const Problem& p) { return greater(p.width - 1, Block::kSmallState); }

}  // namespace

Block::Block(const Problem& p, Tiling tiling, cpu::Arena<float>& arena)
    : Stager(p, tiling, most_history(p), arena),
      outputs_(arena.take(stride_ * (tiling.along_tokens ? tiling.channels : tiling.strip))),
      masked_(arena.take(p.seq_idx ? p.width * tiling.channels : 0)) {}

// A copy of the token's taps with those of other ids zeroed, or nullptr if there are none such.
const float* Block::masked_taps(const float* oldest, int64_t stride, int64_t token) {
  const auto counts = [&](int64_t tap) { return id(token - p_.width + 1 + tap) == id(token); };
  bool all = true;
  for (int64_t tap = 0; tap < p_.width; ++tap) all = all && counts(tap);
  if (all) return nullptr;
  for (int64_t tap = 0; tap < p_.width; ++tap) {
    const bool keep = counts(tap);
    for (int64_t i = 0; i < channels_; i += kLanes) {
      store(masked_ + tap * tiling_.channels + i,
            keep ? load(oldest + tap * stride + i) : Floats{});
    }
  }
  return masked_;
}

int64_t Block::strip_length(int64_t first, int64_t end) const {
  const int64_t left = end - first;
  // The first strip is always staged, so it is short. Along tokens it is a cache line.
  if (first == 0) return lesser(left, int64_t{16});
  const auto has_floats = [&](const View<3>& view) {
    return !view || has_float_rows(token_tile(view, first, left));
  };
  // What needs no staging has no limit, and memory is the faster for long rows.
  const bool stages = first < p_.width - 1 || left < kLanes || !has_floats(p_.x) ||
                      !has_floats(p_.y) || !has_floats(p_.residual);
  return tiling_.along_tokens && !stages ? left / kLanes * kLanes : lesser(left, tiling_.strip);
}

// If it stages its inputs, they start `history` >= W - 1 tokens before `first`.
void Block::run_strip(int64_t first, int64_t count, int64_t history) {
  const cpu::Tile x = token_tile(p_.x, first, count);
  const cpu::Tile y = token_tile(p_.y, first, count);
  const int64_t size = x.columns.size;
  const int64_t taps_before = p_.width - 1;

  const bool x_in_place = first > 0 && first >= taps_before && usable_in_place(x);
  Rows in{staged_input(history - taps_before), stride_};
  if (x_in_place) {
    in = {x.pointer<float>(0, 0) - taps_before * p_.x.stride[1], x.rows.stride};
  } else {
    stage_inputs(first - history, history + count);
  }
  const bool y_in_place = usable_in_place(y);
  const Rows out =
      y_in_place ? Rows{y.pointer<float>(0, 0), y.rows.stride} : Rows{outputs_, stride_};
  Rows residual{outputs_, stride_};
  if (p_.residual) {
    const cpu::Tile tile = token_tile(p_.residual, first, count);
    if (usable_in_place(tile)) {
      residual = {tile.pointer<float>(0, 0), tile.rows.stride};
    } else {
      load_tile(tile, outputs_, stride_);
    }
  }

  // A staged x is next read for the following strip, and a staged y is written after this one.
  const int64_t element = size_of(x.dtype);
  const int64_t x_ahead = x_in_place ? kRowsAhead * x.rows.stride : count * p_.x.stride[1];
  const int64_t y_ahead = y_in_place ? kRowsAhead * y.rows.stride : 0;
  const bool streams = y_in_place && is_worth_streaming(p_);
  for (int64_t i = 0; i < x.rows.size; ++i) {
    FilterRow row{.size = size,
                  .width = p_.width,
                  .activation = p_.activation,
                  .oldest = in.data + i * in.stride,
                  .tap_stride = tiling_.along_tokens ? 1 : in.stride,
                  .bias = weights_ + (tiling_.along_tokens ? i : 0),
                  .weight_stride = tiling_.channels,
                  .residual = p_.residual ? residual.data + i * residual.stride : nullptr,
                  .out = out.data + i * out.stride,
                  .streams = streams && starts_line(out.data + i * out.stride),
                  .later_input = address_at(x.data, (i * x.rows.stride + x_ahead) * element),
                  .later_output = address_at(y.data, (i * y.rows.stride + y_ahead) * element),
                  .element_bytes = element};
    if (tiling_.along_tokens) {
      filter<true>(row);
    } else if (p_.seq_idx && id(first + i) < 0) {
      memset(row.out, 0, round_up(size, kLanes) * sizeof(float));
    } else {
      if (const float* taps =
              p_.seq_idx ? masked_taps(row.oldest, in.stride, first + i) : nullptr) {
        row.oldest = taps;
        row.tap_stride = tiling_.channels;
      }
      filter<false>(row);
    }
  }
  if (streams) finish_streaming();
  if (!y_in_place) store_tile(y, outputs_, stride_);
}

// Oldest first: in place, no column is then overwritten before it has been read.
void Block::write_state() {
  const int64_t columns = p_.final_columns;
  const int64_t length = sequence_.length;
  int64_t time = length - columns;
  const bool in_place =
      p_.final_state.data == p_.initial_state.data && sequence_.read_slot == sequence_.write_slot;
  if (p_.ring_positions && in_place && !p_.seq_idx) time = greater(time, int64_t{0});
  while (time < length) {
    const int64_t column = p_.ring_positions ? ring_column(time, columns) : time - length + columns;
    const int64_t count = lesser(lesser(tiling_.strip, length - time), columns - column);
    stage_inputs(time, count);
    for (int64_t i = 0; p_.seq_idx && i < count; ++i) {
      if (id(time + i) != id(length - 1)) memset(staged_input(i), 0, channels_ * sizeof(float));
    }
    store_tile(state_tile(p_.final_state, sequence_.write_slot, column, count), inputs_, stride_);
    time += count;
  }
}

void Block::run(int64_t n, const Sequence& sequence, int64_t begin, int64_t end) {
  sequence_ = sequence;
  if (sequence.padding) {
    if (p_.y) cpu::fill_with_zeros(token_tile(p_.y, begin, end - begin));
    return;
  }
  if (p_.ring_positions)
    ring_position_ = p_.ring_positions.load_integer(p_.ring_positions.offset(n));

  const bool small_state = p_.initial_columns <= kSmallState;
  const int64_t history = greater(p_.width - 1, small_state ? p_.initial_columns : 0);
  for (int64_t first = begin; p_.y && first < end;) {
    const int64_t count = strip_length(first, end);
    run_strip(first, count, first == 0 ? history : p_.width - 1);
    first += count;
  }

  if (begin > 0 || sequence.write_slot == kNoSlot) return;
  const int64_t skipped = history + sequence.length - p_.final_columns;
  const bool still_staged =
      p_.y && end > 0 && strip_length(0, end) == sequence.length && skipped >= 0;
  if (still_staged && !p_.ring_positions && !p_.seq_idx) {
    store_tile(state_tile(p_.final_state, sequence.write_slot, 0, p_.final_columns),
               staged_input(skipped), stride_);
  } else {
    write_state();
  }
}

}  // namespace dk::causal_conv::DK_ISA
