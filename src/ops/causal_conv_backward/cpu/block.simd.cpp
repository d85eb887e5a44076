#include "ops/causal_conv_backward/cpu/block.h"

namespace dk::causal_conv::backward::DK_ISA {

// A strip's inputs reach W - 1 outputs past it, and its outputs W - 1 inputs before it.
Block::Block(const Problem& p, Tiling tiling, float* totals, cpu::Arena<float>& arena)
    : Stager(p.forward, tiling, 2 * (p.forward.width - 1), arena),
      gradients_(p),
      halo_(p.forward.width - 1),
      totals_(totals),
      sums_(arena.take((1 + p.forward.width) * tiling.channels)),
      grads_(arena.take((tiling.strip + halo_) * stride_)),
      ids_(reinterpret_cast<int64_t*>(arena.take(2 * (tiling.strip + 2 * halo_)))) {}

float* Block::grad_row(int64_t t) const { return grads_ + (t - strip_.begin) * stride_; }

Token Block::token(int64_t t) const {
  const int64_t index = t - strip_.begin + halo_;
  return {.size = channels_,
          .width = p_.width,
          .stride = stride_,
          .weights = weights_,
          .weight_stride = tiling_.channels,
          .id = p_.seq_idx ? ids_ + index : nullptr,
          .input = staged_input(index),
          .grad = grad_row(t)};
}

// Also whether input t reaches any output, as those share its id.
bool Block::has_output(int64_t t) const { return !p_.seq_idx || *token(t).id >= 0; }

void Block::zero_row(int64_t t) const {
  memset(grad_row(t), 0, round_up(channels_, kLanes) * sizeof(float));
}

// The strip that starts at token `first` is, in memory, as many pieces as it has tokens.
// Strips are a power of two long.
const void* Block::piece(const View<3>& view, int64_t first, int64_t index) const {
  int64_t token = index;
  int64_t channel = 0;
  if (view.stride[2] != 1) {
    token = index * tiling_.channels & (tiling_.strip - 1);
    channel = index * tiling_.channels >> __builtin_ctzll(tiling_.strip);
  }
  const int64_t offset =
      view.offset(sequence_.batch, sequence_.begin + first + token, first_channel_ + channel);
  return address_at(view.data, offset * size_of(view.dtype));
}

// Stages all that the outputs up to `end` need, and writes grad_residual.
void Block::stage_outputs(int64_t end) {
  const int64_t oldest = strip_.begin - halo_;
  stage_inputs(oldest, end - oldest);
  for (int64_t t = oldest; p_.seq_idx && t < end; ++t) ids_[t - oldest] = id(t);
  const int64_t first = greater(strip_.begin, int64_t{0});
  if (first >= end) return;
  load_tile(token_tile(gradients_.grad_y, first, end - first), grad_row(first), stride_);
  if (!gradients_.grad_residual || strip_.begin < 0) return;
  for (int64_t t = first; t < strip_.end; ++t) {
    if (!has_output(t)) zero_row(t);
  }
  store_tile(token_tile(gradients_.grad_residual, first, strip_.end - first), grads_, stride_);
}

void Block::through_activation(int64_t end) const {
  if (p_.activation == DK_ACTIVATION_IDENTITY) return;
  for (int64_t t = greater(strip_.begin, int64_t{0}); t < end; ++t) {
    if (!has_output(t)) continue;
    const int64_t index = lesser(t - strip_.begin, tiling_.strip - 1);
    apply_to_row(ThroughActivation{p_.activation}, token(t),
                 {piece(p_.x, strip_.end + halo_, index),
                  piece(gradients_.grad_y, strip_.end + halo_, index), size_of(p_.x.dtype)});
  }
}

// Oldest first, as a row's gradient replaces one that only earlier rows need.
void Block::through_filter() const {
  const int64_t sums = (1 + p_.width) * tiling_.channels;
  if (totals_ != nullptr) memset(sums_, 0, sums * sizeof(float));
  for (int64_t t = strip_.begin; t < strip_.end; ++t) {
    if (!has_output(t)) {
      zero_row(t);
      continue;
    }
    const ThroughFilter step = {.nearest = greater(-t, int64_t{0}),
                                .farthest = lesser(halo_, sequence_.length - 1 - t),
                                .sums = totals_ != nullptr ? sums_ : nullptr};
    const void* stored = piece(gradients_.grad_x, strip_.begin, t - strip_.begin);
    apply_to_row(step, token(t), {stored, stored, size_of(p_.x.dtype)});
  }
  if (totals_ != nullptr) add_row(totals_, sums_, sums);
}

void Block::add_final_state() {
  const int64_t oldest = sequence_.length - gradients_.final_columns;
  const int64_t first = greater(strip_.begin, oldest);
  if (first >= strip_.end) return;
  load_tile(state_tile(gradients_.grad_final_state, n_, first - oldest, strip_.end - first),
            inputs_, stride_);
  for (int64_t t = first; t < strip_.end; ++t) {
    if (p_.seq_idx && id(t) != id(sequence_.length - 1)) continue;
    add_row(grad_row(t), staged_input(t - first), channels_);
  }
}

void Block::store_inputs() const {
  const int64_t columns = gradients_.initial_columns;
  const int64_t first = greater(strip_.begin, -columns);
  const int64_t count = strip_.end - first;
  if (count <= 0 || (first >= 0 && !gradients_.grad_x)) return;
  store_tile(first >= 0 ? token_tile(gradients_.grad_x, first, count)
                        : state_tile(gradients_.grad_initial_state, n_, columns + first, count),
             grad_row(first), stride_);
}

void Block::run(int64_t n, const Sequence& sequence, int64_t begin, int64_t end) {
  n_ = n;
  sequence_ = sequence;
  for (int64_t first = begin; first < end; first = strip_.end) {
    strip_ = {first, lesser(first + tiling_.strip, first < 0 ? int64_t{0} : end)};
    if (gradients_.grad_y && !sequence.padding) {
      const int64_t outputs_end = lesser(strip_.end + halo_, sequence.length);
      stage_outputs(outputs_end);
      through_activation(outputs_end);
      through_filter();
    } else {
      for (int64_t t = first; t < strip_.end; ++t) zero_row(t);
      if (gradients_.grad_residual && first >= 0) {
        cpu::fill_with_zeros(token_tile(gradients_.grad_residual, first, strip_.end - first));
      }
    }
    if (!sequence.padding) add_final_state();
    store_inputs();
  }
}

}  // namespace dk::causal_conv::backward::DK_ISA
