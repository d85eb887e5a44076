// The product for a few tokens. Each task streams its own run of W's rows through the cache once.
#include <type_traits>

#include "ops/affine_matmul/cpu/dots.h"
#include "platform/cpu/threads.h"

namespace dk::affine_matmul::DK_ISA {
namespace {

// A multiple of every step, so that x can be padded once for all of them.
constexpr int64_t kPadding = Codes<ByteSteps>::kPerStep;

// The tokens of one pass over W share this much scratch.
constexpr int64_t kFloatsOfX = 40960;
constexpr int64_t kMostPassTokens = 16;

// Rows whose sums are stored together.
constexpr int64_t kBatchRows = 64;

// How the rows of W are read.
struct Method {
  Dot dot = dot_elements<float>;
  void (*arrange)(const Problem& p, const float* from, float* to) = nullptr;  // For codes.
  bool staged = true;  // Through load_weights, which takes every format.
};

template <class Steps>
Method method_for_codes(const Problem& p) {
  using C = Codes<Steps>;
  if constexpr (C::kPerStep > 32) {
    if (C::kPerStep > 1 << p.group_shift) return {C::template dot<false>, C::arrange, false};
  }
  return {C::template dot<true>, C::arrange, false};
}

Method method_for(const Problem& p) {
  if (p.weight.stride[1] != 1) return {};
  // Only the wider instruction sets multiply bytes in pairs.
  using Nibbles = std::conditional_t<(kLanes > 4), ByteSteps, FloatSteps<4>>;
  if (p.bits == 4) return method_for_codes<Nibbles>(p);
  if (p.bits == 8) return method_for_codes<FloatSteps<8>>(p);
  if (p.weight.dtype == DK_BFLOAT16) return {dot_elements<BFloat16>, nullptr, false};
  if (p.weight.dtype == DK_FLOAT16) return {dot_elements<Float16>, nullptr, false};
  return {.staged = p.weight.dtype != DK_FLOAT32};
}

class Task {
 public:
  Task(const Problem& p, cpu::Arena<float>& arena)
      : p_(p),
        method_(method_for(p)),
        padded_depth_(round_up(p.depth, kPadding)),
        padded_groups_(round_up(p.groups(), kLanes)),
        x_stride_(method_.arrange != nullptr ? 2 * padded_groups_ + padded_depth_ / 4 * 5
                                             : padded_depth_),
        pass_tokens_(
            greater<int64_t>(lesser(lesser(p.tokens, kMostPassTokens), kFloatsOfX / x_stride_), 1)),
        x_(arena.take(pass_tokens_ * x_stride_)),
        staging_(arena.take(method_.staged               ? kDotRows * padded_depth_
                            : method_.arrange != nullptr ? padded_depth_
                                                         : 0)),
        groups_in_place_(are_usable_in_place(p)),
        scales_(arena.take(kDotRows * padded_groups_)),
        biases_(arena.take(kDotRows * padded_groups_)),
        factors_(arena.take(2 * padded_groups_ + kLanes)),
        sums_(arena.take(pass_tokens_ * kBatchRows)) {}

  void multiply(int64_t first_row, int64_t end_row) const {
    const cpu::Tile y = matrix(p_.y, p_.tokens, p_.rows);
    for (int64_t token = 0; token < p_.tokens; token += pass_tokens_) {
      const int64_t tokens = lesser(pass_tokens_, p_.tokens - token);
      for (int64_t t = 0; t < tokens; ++t) load_token(token + t, x_ + t * x_stride_);
      for (int64_t row = first_row; row < end_row; row += kBatchRows) {
        const int64_t rows = lesser(kBatchRows, end_row - row);
        for (int64_t i = 0; i < rows; i += kDotRows) {
          Operands operands = load_rows(row + i, lesser<int64_t>(kDotRows, rows - i));
          for (int64_t t = 0; t < tokens; ++t, operands.x += x_stride_) {
            method_.dot(operands, sums_ + t * kBatchRows + i);
          }
        }
        store_tile(y.part(token, tokens, row, rows), sums_, kBatchRows);
      }
    }
  }

 private:
  // The usual scales and biases. Others are converted first.
  static bool are_usable_in_place(const Problem& p) {
    const dk_dtype dtype = p.scales.dtype;
    return (dtype == DK_BFLOAT16 || dtype == DK_FLOAT32) && p.biases.dtype == dtype &&
           p.scales.stride[1] == 1 && p.biases.stride[1] == 1 && p.groups() >= kLanes;
  }

  void load_token(int64_t token, float* to) const {
    float* plain = method_.arrange != nullptr ? staging_ : to;
    memset(plain + padded_depth_ - kPadding, 0, kPadding * sizeof(float));
    load_tile(matrix(p_.x, p_.tokens, p_.depth).part(token, 1, 0, p_.depth), plain, 0);
    if (method_.arrange != nullptr) method_.arrange(p_, plain, to);
  }

  // With fewer than kDotRows, the sums past `count` mean nothing.
  DK_INLINE Operands load_rows(int64_t row, int64_t count) const {
    const int64_t row_bytes = p_.weight.stride[0] * size_of(p_.weight.dtype);
    Operands operands = {.length = method_.staged ? p_.depth : p_.row_length(),
                         .ahead = method_.staged ? 0 : kDotRows * row_bytes,
                         .x = x_,
                         .groups_are_bfloat16 = groups_in_place_ && p_.scales.dtype == DK_BFLOAT16,
                         .groups = groups_in_place_ ? p_.groups() : padded_groups_,
                         .padded_groups = padded_groups_,
                         .group_shift = p_.group_shift,
                         .factors = factors_};
    for (int64_t i = 0; i < kDotRows; ++i) {
      const int64_t held = lesser(i, count - 1);
      operands.rows[i] = method_.staged ? staging_ + held * padded_depth_
                                        : address_at(p_.weight.data, (row + held) * row_bytes);
    }
    if (method_.staged) {
      for (int64_t column = 0; column < p_.depth; column += kStripColumns) {
        load_weights(p_, row, count, column, staging_ + column, padded_depth_);
      }
    } else if (p_.bits != 0) {
      load_groups(p_.scales, row, scales_, operands.scales);
      load_groups(p_.biases, row, biases_, operands.biases);
    }
    return operands;
  }

  DK_INLINE void load_groups(const View<2>& view, int64_t row, float* floats,
                             const void* (&rows)[kDotRows]) const {
    const cpu::Tile tile = matrix(view, p_.rows, p_.groups()).part(row, kDotRows, 0, p_.groups());
    if (!groups_in_place_) load_tile(tile, floats, padded_groups_);
    const int64_t element = size_of(view.dtype);
    const int64_t row_bytes = view.stride[0] * element;
    DK_UNROLL for (int64_t i = 0; i < kDotRows; ++i) {
      const int64_t held = lesser(i, tile.rows.size - 1);
      rows[i] = floats + held * padded_groups_;
      if (groups_in_place_) rows[i] = address_at(tile.data, held * row_bytes);
    }
    // Rows usually follow each other. They come too slowly to keep the hardware's prefetcher going.
    for (int64_t at = 0; at < kDotRows * p_.groups() * element; at += kCacheLine) {
      prefetch(tile.data, 2 * kDotRows * row_bytes + at);
    }
  }

  const Problem& p_;
  Method method_;
  int64_t padded_depth_;
  int64_t padded_groups_;
  int64_t x_stride_;
  int64_t pass_tokens_;
  float* x_;
  float* staging_;  // Rows of W, or a token before it is arranged.
  bool groups_in_place_;
  float* scales_;
  float* biases_;
  float* factors_;
  float* sums_;
};

// Each task arranges x for itself, so they are few: a whole number for each thread.
int64_t task_count(const Problem& p, const Context& context) {
  constexpr int64_t kLeastWeights = 1 << 16;
  constexpr int64_t kAmpleWeights = 1 << 21;
  const int64_t threads = cpu::thread_count(context);
  const int64_t rows_of_least = ceil_div(kLeastWeights, p.depth);
  if (p.rows < threads * rows_of_least) return ceil_div(p.rows, rows_of_least);
  return threads * lesser<int64_t>(ceil_div(p.rows, threads * ceil_div(kAmpleWeights, p.depth)), 2);
}

}  // namespace

size_t gemv_scratch_bytes(const Problem& p) {
  cpu::Arena<float> arena;
  const Task task(p, arena);
  return arena.bytes();
}

void gemv(const Problem& p, const Context& context) {
  const int64_t rows = round_up<int64_t>(ceil_div(p.rows, task_count(p, context)), kDotRows);
  cpu::run_tasks(context, ceil_div(p.rows, rows), gemv_scratch_bytes(p),
                 [&](int64_t i, void* scratch) {
                   cpu::Arena<float> arena = {static_cast<float*>(scratch)};
                   Task(p, arena).multiply(i * rows, lesser((i + 1) * rows, p.rows));
                 });
}

}  // namespace dk::affine_matmul::DK_ISA
