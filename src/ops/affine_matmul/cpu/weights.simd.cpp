// Turns a strip of W into floats, whatever its format and strides.
#include "ops/affine_matmul/cpu/products.h"

namespace dk::affine_matmul::DK_ISA {
namespace {

constexpr int64_t kMostGroups = round_up(kStripColumns / 32, kLanes);
constexpr int64_t kMostWords = kStripColumns / 4 + kLanes;  // The last load runs past the codes.

// Where each lane finds its code in a vector of words that starts with code 0.
class Fields {
 public:
  DK_INLINE Fields(int bits, int first_code) : mask_((1U << bits) - 1) {
    const Ints start = (lane_numbers() + first_code) * bits;
    word_ = start >> 5;
    down_ = bit_cast<Words>(start) & 31U;
  }

  DK_INLINE Floats extract(Words words) const {
    // Two shifts, as one by 32 is undefined.
    const Words rest = permute(words << 1U, word_ + 1) << (31U - down_);
    return to_floats((permute(words, word_) >> down_ | rest) & mask_);
  }

 private:
  uint32_t mask_;
  Ints word_;
  Words down_;
};

void copy_words(const Problem& p, int64_t row, int64_t first, int64_t count, uint32_t* to) {
  const uint32_t* from = p.weight.pointer<uint32_t>(row, first);
  if (p.weight.stride[1] == 1) {
    memcpy(to, from, count * sizeof(uint32_t));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * p.weight.stride[1]];
  }
  memset(to + count, 0, sizeof(Words));
}

}  // namespace

void load_weights(const Problem& p, int64_t row, int64_t count, int64_t column, float* to,
                  int64_t stride) {
  const int64_t width = lesser(kStripColumns, p.depth - column);
  if (p.bits == 0) {
    return load_tile(matrix(p.weight, p.rows, p.depth).part(row, count, column, width), to, stride);
  }

  const int bits = p.bits;
  const int shift = p.group_shift;
  uint32_t words[kStripRows][kMostWords];
  float scales[kStripRows][kMostGroups];
  float biases[kStripRows][kMostGroups];
  for (int64_t i = 0; i < count; ++i) {
    copy_words(p, row + i, column / kWordBits * bits, width / kWordBits * bits, words[i]);
  }
  const auto load_groups = [&](const View<2>& view, float* floats) {
    load_tile(matrix(view, p.rows, p.groups()).part(row, count, column >> shift, width >> shift),
              floats, kMostGroups);
  };
  load_groups(p.scales, scales[0]);
  load_groups(p.biases, biases[0]);

  // Two vectors of codes start on a byte and lie in one group.
  const Fields first(bits, 0);
  const Fields second(bits, kLanes);
  for (int64_t i = 0; i < count; ++i, to += stride) {
    for (int64_t k = 0; k < width; k += 2 * kLanes) {
      const auto packed = load_bits<Words>(address_at(words[i], k / 8 * bits));
      const Floats scale = broadcast(scales[i][k >> shift]);
      const Floats bias = broadcast(biases[i][k >> shift]);
      store(to + k, multiply_add(first.extract(packed), scale, bias));
      store(to + k + kLanes, multiply_add(second.extract(packed), scale, bias));
    }
  }
}

}  // namespace dk::affine_matmul::DK_ISA
