// The fixture of tests that run once for each row of the kernel tables.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/launch.h"

namespace dk::test {

// The largest relative error allowed for results of this dtype.
double error_limit(dk_dtype dtype);
double gradient_limit(dk_dtype dtype);

class KernelTest : public testing::TestWithParam<KernelRow> {
 protected:
  void SetUp() override;
  // A test whose every case the kernel refused reports a skip.
  void TearDown() override;

  static const KernelRow& kernel() { return GetParam(); }
  static bool on_cuda() { return kernel().device.type == DK_DEVICE_CUDA; }
  static bool on_gpu() { return kernel().device.type != DK_DEVICE_CPU; }
  // Whether large cases must shrink or be left out: on the CUDA emulator, and with
  // DELTAKERN_TEST_SMALL=1, which is meant for sanitizers and qemu.
  static bool small();

  using Calls = std::vector<std::unique_ptr<Call>>;
  // The typical cases of the kernel's op.
  static Calls calls(const Batch& batch, bool few = small());

  // Whether the kernel takes the call. If not, another kernel of its back end must.
  bool accepts(const Launch& launch, const Call& call);
  // For a test whose subject is a refusal.
  void count_as_checked() { ++accepted_; }
  // Nothing if the kernel refuses the call. An error or a stray write fails the test.
  std::optional<Outcome> run(const Call& call);
  // Runs the call and compares with the reference.
  std::optional<Outcome> check(const Call& call);
  // The same with shared_reference().
  void check_shared(const Call& call);

  static Outcome reference(const Call& call) { return reference_of(call, kernel().op); }
  // Computed once for all kernels. Within a test, calls with one description must have one result.
  static const Outcome& shared_reference(const Call& call);

  // These fail the test with the call's description, and `what` in front of the difference.
  static void expect_clean(const Call& call, const Outcome& actual);
  // Each result is within its limit, unused rows are zero, and unwritten slots keep their bits.
  static void expect_matches(const Call& call, const Outcome& actual, const Outcome& expected,
                             std::optional<double> other_limit = {});
  static void expect_close(const Call& call, const char* what, const Tensor& actual,
                           const Tensor& expected, double limit, double least_norm = 0);
  static void expect_same_bits(const Call& call, const char* what, const Tensor& actual,
                               const Tensor& expected);
  static void expect_same_bits(const Call& call, const std::string& what, const Outcome& actual,
                               const Outcome& expected);
  static void expect_zero(const Call& call, const char* what, const Tensor& actual);

 private:
  static void expect_gradients_match(const Call& call, const Outcome& actual,
                                     const Outcome& expected, double limit);

  int accepted_ = 0;
  std::string refusal_;
};

std::string kernel_label(const testing::TestParamInfo<KernelRow>& info);

}  // namespace dk::test

// Runs a suite's tests on each kernel that kernel_rows(op) lists.
#define DK_TEST_EACH_KERNEL(suite, op)                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::dk::test::kernel_rows(op)), \
                           ::dk::test::kernel_label)
