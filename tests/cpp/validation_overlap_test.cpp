// The search for shared memory, against a listing of every byte.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "core/dtype.h"
#include "core/overlap.h"

namespace dk {
namespace {

dk_tensor random_tensor(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  dk_tensor tensor = {.dtype = below(2) == 0 ? DK_FLOAT32 : DK_FLOAT16, .ndim = 3};
  tensor.byte_offset = 1024 + below(24) * size_of(tensor.dtype);
  for (int axis = 0; axis < 3; ++axis) {
    tensor.shape[axis] = 1 + below(3);
    tensor.strides[axis] = below(41) - 20;
  }
  return tensor;
}

std::set<uintptr_t> bytes_of(const dk_tensor& t) {
  std::set<uintptr_t> bytes;
  for (int64_t n = 0; n < t.shape[0] * t.shape[1] * t.shape[2]; ++n) {
    const int64_t element = n % t.shape[0] * t.strides[0] +
                            n / t.shape[0] % t.shape[1] * t.strides[1] +
                            n / t.shape[0] / t.shape[1] * t.strides[2];
    for (int64_t byte = 0; byte < size_of(t.dtype); ++byte) {
      bytes.insert(t.byte_offset + element * size_of(t.dtype) + byte);
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithAListingOfBytes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  int overlapping = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const dk_tensor a = random_tensor(random);
    const dk_tensor b = random_tensor(random);
    const std::set<uintptr_t> in_a = bytes_of(a);
    const std::set<uintptr_t> in_b = bytes_of(b);
    bool shared = false;
    for (const uintptr_t byte : in_a) shared = shared || in_b.contains(byte);
    overlapping += shared ? 1 : 0;
    ASSERT_EQ(share_memory({"a", &a, *in_a.begin(), *in_a.rbegin() + 1},
                           {"b", &b, *in_b.begin(), *in_b.rbegin() + 1}),
              shared)
        << trial;
    const int64_t size = a.shape[0] * a.shape[1] * a.shape[2] * size_of(a.dtype);
    ASSERT_TRUE(!axes_nest(a) || std::ssize(in_a) == size) << trial;
  }
  EXPECT_GT(overlapping, 200);
  EXPECT_LT(overlapping, 1800);
}

}  // namespace
}  // namespace dk
