// cuda_channel_first on rows that start anywhere. With a different pitch for x, residual and y, the
// channels meet every pairing of alignments.
#ifdef DK_WITH_CUDA
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "core/view.h"
#include "deltakern/deltakern.h"
#include "platform/cuda/device.h"

namespace dk {
namespace {

constexpr int64_t kChannels = 9;

// A [1, T, D] tensor of seeded values, on the host and on the device.
class Rows {
 public:
  Rows(dk_dtype dtype, int64_t tokens, int64_t gap, uint32_t seed)
      : elements_((kChannels - 1) * (tokens + gap) + tokens),
        bytes_(elements_ * size_of(dtype)),
        view_{bytes_.data(), dtype},
        host{.data = bytes_.data(),
             .dtype = dtype,
             .ndim = 3,
             .shape = {1, tokens, kChannels},
             .strides = {0, 1, tokens + gap}},
        device(host) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < elements_; ++i) view_.store(i, normal(random));
    device.device = {DK_DEVICE_CUDA, 0};
    EXPECT_EQ(cudaMalloc(&device.data, bytes_.size()), cudaSuccess);
    upload();
  }
  ~Rows() { cudaFree(device.data); }
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;

  void set(int64_t at, float value) {
    view_.store(at, value);
    upload();
  }

  // The gaps between rows count too, and NaN must meet NaN.
  void expect_device_matches_host(double limit) {
    std::vector<char> fetched(bytes_.size());
    ASSERT_EQ(cudaMemcpy(fetched.data(), device.data, fetched.size(), cudaMemcpyDeviceToHost),
              cudaSuccess);
    const View<1> actual = {fetched.data(), view_.dtype};
    for (int64_t i = 0; i < elements_; ++i) {
      const auto expected = view_.load<double>(i);
      if (std::isnan(expected) && std::isnan(actual.load<double>(i))) continue;
      ASSERT_NEAR(actual.load<double>(i), expected, limit * (1 + std::abs(expected)))
          << "channel " << i / host.strides[2] << ", token " << i % host.strides[2];
    }
  }

 private:
  void upload() {
    EXPECT_EQ(cudaMemcpy(device.data, host.data, bytes_.size(), cudaMemcpyHostToDevice),
              cudaSuccess);
  }

  int64_t elements_;
  std::vector<char> bytes_;
  View<1> view_;

 public:
  dk_tensor host, device;
};

void convolve(const char* kernel, const dk_tensor& x, dk_tensor weight, const dk_tensor* residual,
              const dk_tensor& y) {
  const int64_t width = weight.shape[1];
  weight = {.data = weight.data,
            .device = weight.device,
            .dtype = weight.dtype,
            .ndim = 2,
            .shape = {kChannels, width},
            .strides = {width, 1}};
  const dk_causal_conv_args args = {.struct_size = sizeof(args),
                                    .x = &x,
                                    .weight = &weight,
                                    .residual = residual,
                                    .y = &y,
                                    .activation = DK_ACTIVATION_SILU};
  const dk_call call = {.struct_size = sizeof(call), .kernel = kernel};
  ASSERT_EQ(dk_causal_conv(&args, &call), DK_OK) << dk_last_error();
}

void check(dk_dtype dtype, int64_t tokens, int64_t width, bool has_residual) {
  SCOPED_TRACE(testing::Message() << "dtype " << dtype << ", T " << tokens << ", W " << width
                                  << ", residual " << has_residual);
  Rows x(dtype, tokens, 1, 1);
  const Rows residual(dtype, tokens, 5, 2);
  const Rows weight(DK_FLOAT32, width, 0, 3);
  Rows y(dtype, tokens, 2, 4);
  x.set(tokens / 2, std::numeric_limits<float>::quiet_NaN());  // It must reach only W outputs.
  convolve("reference", x.host, weight.host, has_residual ? &residual.host : nullptr, y.host);
  convolve("cuda_channel_first", x.device, weight.device, has_residual ? &residual.device : nullptr,
           y.device);
  // Both results are rounded, so they may be one unit in the last place apart.
  y.expect_device_matches_host(dtype == DK_FLOAT32 ? 1e-5 : 0x1p-7);
}

TEST(CudaChannelFirst, RowsOfEveryAlignment) {
  if (const char* reason = cuda::unavailable_reason()) GTEST_SKIP() << reason;
  for (const dk_dtype dtype : {DK_BFLOAT16, DK_FLOAT32}) {
    for (const int64_t tokens : {4, 11, 12, 13, 20, 1023, 1025, 2047, 2048, 2049, 2057, 4100}) {
      check(dtype, tokens, 4, false);
      check(dtype, tokens, 2, true);
    }
  }
}

}  // namespace
}  // namespace dk
#endif
