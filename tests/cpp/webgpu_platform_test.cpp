// The WebGPU platform: buffers, host tensors, limits and faults, with the gated norm as the work.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "core/error.h"
#include "deltakern/webgpu.hpp"
#include "platform/webgpu/queue.h"
#include "support/webgpu.h"

namespace dk::test {
namespace {

using deltakern::webgpu::Buffer;

class WebGpuPlatform : public testing::Test {
 protected:
  static constexpr int64_t kRows = 100;
  static constexpr int64_t kChannels = 6;
  static constexpr size_t kBytes = kRows * kChannels * sizeof(float);
  using Floats = std::vector<float>;

  void SetUp() override {
    if (!why_no_webgpu().empty()) GTEST_SKIP() << why_no_webgpu();
    for (size_t i = 0; i < x_.size(); ++i) x_[i] = std::sin(static_cast<float>(i));
  }
  void TearDown() override { dk_webgpu_set_limits(nullptr); }

  static dk_status norm(const dk_tensor& x, const dk_tensor& y, const char* backend = "webgpu") {
    const dk_gated_norm_args args = {.struct_size = sizeof(args), .x = &x, .z = &x, .y = &y};
    const dk_call call = {.struct_size = sizeof(call), .backend = backend};
    return dk_gated_norm(&args, &call);
  }
  static dk_tensor rows(const Floats& host) {
    return deltakern::tensor(host.data(), DK_FLOAT32, {kRows, kChannels});
  }
  static dk_tensor rows(const Buffer& buffer) {
    return buffer.view(DK_FLOAT32, {kRows, kChannels});
  }

  void expect_normed(const Floats& actual) const {
    const Floats expected(x_.size());
    ASSERT_EQ(norm(rows(x_), rows(expected), "reference"), DK_OK);
    for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 1e-5) << i;
  }

  static void expect_refusal(dk_status actual, dk_status expected, const char* text) {
    EXPECT_EQ(actual, expected);
    EXPECT_NE(std::string(dk_last_error()).find(text), std::string::npos) << dk_last_error();
  }

  Floats x_ = Floats(kRows * kChannels);
  Floats y_ = Floats(kRows * kChannels, 7);
};

TEST_F(WebGpuPlatform, CopiesTakeAnyBytes) {
  std::vector<char> expected(23);
  std::iota(expected.begin(), expected.end(), 1);
  const Buffer buffer(expected.size(), expected.data());
  auto* data = static_cast<char*>(buffer.data());
  for (const auto [to, from, bytes] : {std::array{1, 9, 6}, {8, 4, 8}, {20, 0, 3}, {4, 12, 1}}) {
    check_webgpu(dk_webgpu_copy(data + to, data + from, bytes));
    std::memmove(&expected[to], &expected[from], bytes);
  }
  std::vector<char> actual(expected.size());
  buffer.download(actual.data());
  EXPECT_EQ(actual, expected);
}

TEST_F(WebGpuPlatform, MemoryOutsideALiveBufferIsRefused) {
  const Buffer small(kBytes - 4);

  const dk_tensor freed = rows(Buffer(kBytes));
  const Buffer y(kBytes);
  expect_refusal(norm(rows(small), rows(y)), DK_ERROR_VALUE, "x: expected memory within its");
  expect_refusal(norm(freed, rows(y)), DK_ERROR_VALUE, "x: expected an address in a live");
  expect_refusal(dk_webgpu_free(freed.data), DK_ERROR_VALUE, "the start of a live");
  expect_refusal(dk_webgpu_upload(y_.data(), x_.data(), 4), DK_ERROR_VALUE, "target: expected");
}

TEST_F(WebGpuPlatform, CallsShareAPipelineAndASubmission) {
  const Buffer x(kBytes, x_.data());
  const Buffer y(kBytes);
  check_webgpu(norm(rows(x), rows(y)));
  check_webgpu(dk_webgpu_synchronize(webgpu_adapter()));
  const dk_webgpu_adapter_info before = webgpu_info();
  for (int i = 0; i < 20; ++i) check_webgpu(norm(rows(x), rows(y)));
  x.upload(y_.data());  // Must not overtake the calls.
  EXPECT_EQ(webgpu_info().pipelines, before.pipelines);
  EXPECT_EQ(webgpu_info().submissions, before.submissions + 1);
  y.download(y_.data());
  expect_normed(y_);
}

TEST_F(WebGpuPlatform, CopiesAloneAreSubmittedToo) {
  const Buffer x(kBytes, x_.data());
  const Buffer y(kBytes);
  check_webgpu(dk_webgpu_synchronize(webgpu_adapter()));
  const int64_t before = webgpu_info().submissions;
  for (int i = 0; i < 130; ++i) check_webgpu(dk_webgpu_copy(y.data(), x.data(), kBytes));
  EXPECT_EQ(webgpu_info().submissions, before + 2);
  y.download(y_.data());
  EXPECT_EQ(y_, x_);
}

TEST_F(WebGpuPlatform, ALongNumberIsAPartOfAnAdaptersName) {
  const std::string name = webgpu_info().name;
  const auto digits =
      std::ranges::search_n(name, 3, true, {}, [](char c) { return c >= '0' && c <= '9'; });
  if (digits.empty()) GTEST_SKIP() << "the adapter's name has no number of three digits: " << name;
  check_webgpu(dk_webgpu_set_adapter(std::string(digits.begin(), digits.end()).c_str()));
  int32_t chosen = -1;
  check_webgpu(dk_webgpu_get_adapter(&chosen));
  EXPECT_LE(chosen, webgpu_adapter());
  expect_refusal(dk_webgpu_set_adapter("99"), DK_ERROR_VALUE, "an index or a part of a name");
  check_webgpu(dk_webgpu_set_adapter(nullptr));
}

// lavapipe would end the row's loops early, and say nothing.
TEST_F(WebGpuPlatform, AVeryLongRowIsRightOrRefused) {
  const Floats one = {1};
  Floats y(size_t{1} << 21U, 7);
  const auto size = static_cast<int64_t>(y.size());
  const dk_status status = norm(deltakern::tensor(one.data(), DK_FLOAT32, {size}, {}, {0}),
                                deltakern::tensor(y.data(), DK_FLOAT32, {size}));
  if (webgpu_info().kind == DK_WEBGPU_SOFTWARE) {
    expect_refusal(status, DK_ERROR_UNSUPPORTED, "loop iterations");
    EXPECT_EQ(y.back(), 7);
  } else {
    check_webgpu(status);
    EXPECT_NEAR(y.back(), 1 / (1 + std::exp(-1.0)), 1e-5);
  }
}

TEST_F(WebGpuPlatform, HostTensorsMayInterleaveAndRunBackwards) {
  Floats mixed(3 * x_.size(), 7);
  for (size_t i = 0; i < x_.size(); ++i) mixed[3 * i] = x_[i];
  check_webgpu(norm(
      deltakern::tensor(mixed.data(), DK_FLOAT32, {kRows, kChannels}, {}, {3 * kChannels, 3}),
      deltakern::tensor(&mixed.back(), DK_FLOAT32, {kRows, kChannels}, {}, {-3 * kChannels, -3})));
  for (size_t i = 0; i < x_.size(); ++i) {
    ASSERT_EQ(mixed[3 * i], x_[i]);
    ASSERT_EQ(mixed[3 * i + 1], 7);
    y_[i] = mixed[mixed.size() - 1 - 3 * i];
  }
  expect_normed(y_);
}

TEST_F(WebGpuPlatform, ALongGridIsFoldedAndSubgroupsAreOptional) {
  check_webgpu(dk_webgpu_set_limits("groups=3,subgroups=0,f16=0"));
  EXPECT_EQ(webgpu_info().subgroups, 0);
  check_webgpu(norm(rows(x_), rows(y_)));
  expect_normed(y_);
}

TEST_F(WebGpuPlatform, ARefusalNamesTheLimitAndWritesNothing) {
  for (const auto& [limits, name] : {std::pair{"groups=1", "maxComputeWorkgroupsPerDimension of 1"},
                                     {"binding_bytes=16", "maxStorageBufferBindingSize of 16"},
                                     {"bindings=2", "maxStorageBuffersPerShaderStage of 2"},
                                     {"threads=8", "maxComputeInvocationsPerWorkgroup of 8"}}) {
    check_webgpu(dk_webgpu_set_limits(limits));
    expect_refusal(norm(rows(x_), rows(y_)), DK_ERROR_UNSUPPORTED, name);
  }
  check_webgpu(dk_webgpu_set_limits("buffer_bytes=256"));
  expect_refusal(norm(rows(x_), rows(y_)), DK_ERROR_MEMORY, "maxBufferSize of 256");
  expect_refusal(dk_webgpu_set_limits("colour=3"), DK_ERROR_VALUE, "got 'colour=3'");
  EXPECT_EQ(y_, Floats(y_.size(), 7));
}

TEST_F(WebGpuPlatform, TheLaunchesOfACallThatFailsAreDropped) {
  const Buffer x(kBytes, x_.data());
  const Buffer y(kBytes);
  const auto failing_call = [&] {
    const webgpu::CallScope scope(webgpu_adapter());
    check_webgpu(norm(rows(x), rows(y)));
    fail(DK_ERROR_UNSUPPORTED, "a later launch");
  };
  EXPECT_THROW(failing_call(), Error);
  y.download(y_.data());
  EXPECT_EQ(y_, Floats(y_.size(), 0));
}

TEST_F(WebGpuPlatform, AValidationErrorIsThrownAndTheDeviceLivesOn) {
  webgpu::Driver& driver = *webgpu::queue_of(webgpu_adapter()).driver;
  EXPECT_THROW(driver.create_pipeline("broken", "fn main( {", 16, {}), Error);
  std::vector<webgpu::Command> overrun = {
      webgpu::Copy{driver.create_buffer(16), nullptr, 0, 0, 32}};
  EXPECT_THROW(driver.submit(overrun), Error);
  check_webgpu(norm(rows(x_), rows(y_)));
  expect_normed(y_);
}

TEST_F(WebGpuPlatform, ALostDeviceIsReportedAndOpenedAgain) {
  const Buffer x(kBytes, x_.data());
  const Buffer y(kBytes);
  check_webgpu(norm(rows(x), rows(y)));
  webgpu::queue_of(webgpu_adapter()).driver->destroy();
  expect_refusal(dk_webgpu_synchronize(webgpu_adapter()), DK_ERROR_DEVICE, "was lost");
  expect_refusal(norm(rows(x), rows(y)), DK_ERROR_DEVICE, "was lost");
  check_webgpu(norm(rows(x_), rows(y_)));
  expect_normed(y_);
  expect_refusal(dk_webgpu_download(y_.data(), y.data(), kBytes), DK_ERROR_DEVICE, "was lost");
}

}  // namespace
}  // namespace dk::test
