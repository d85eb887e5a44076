// The fixture of tests that run once on each device, with the kernels that dispatch chooses.
#pragma once

#include <gtest/gtest.h>

#include <list>
#include <string>

#include "deltakern/deltakern.hpp"
#include "support/cuda.h"
#include "support/fixture.h"
#include "support/placed_tensor.h"
#include "support/webgpu.h"

namespace dk::test {

class DeviceTest : public testing::TestWithParam<dk_device_type> {
 protected:
  void SetUp() override {
    if (GetParam() == DK_DEVICE_WEBGPU && !why_no_webgpu().empty()) GTEST_SKIP() << why_no_webgpu();
    for (const dk_backend_info& info : deltakern::backends()) {
      if (on_cuda() && std::string(info.name) == "cuda" && info.available == 0) {
        GTEST_SKIP() << info.reason;
      }
    }
    dk_set_warning_handler([](void* /*self*/, const char* /*message*/) {}, nullptr);
  }

  void TearDown() override {
    dk_set_warning_handler(nullptr, nullptr);
    dk_set_strict(-1);
    dk_reset_fallbacks();
  }

  static dk_device device() {
    return {GetParam(), GetParam() == DK_DEVICE_WEBGPU ? webgpu_adapter() : 0};
  }
  static bool on_cuda() { return GetParam() == DK_DEVICE_CUDA; }
  static bool on_gpu() { return GetParam() != DK_DEVICE_CPU; }

  // A copy of `tensor` that lasts as long as the test.
  PlacedTensor& place(const Tensor& tensor, dk_device where = device()) {
    placed_.emplace_back(tensor, where).upload(tensor);
    synchronize(where);
    return placed_.back();
  }
  const dk_tensor* view(const Tensor& tensor, dk_device where = device()) {
    return tensor ? place(tensor, where).descriptor() : nullptr;
  }

  static void expect_close(const Tensor& actual, const Tensor& expected, double limit) {
    EXPECT_LE(relative_error(actual, expected), limit) << worst_difference(actual, expected);
  }

  template <class Action>
  static void expect_refusal(dk_status status, const std::string& text, Action action) {
    try {
      action();
      ADD_FAILURE() << "nothing was refused with: " << text;
    } catch (const deltakern::Error& error) {
      EXPECT_EQ(error.status(), status) << error.what();
      EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
    }
  }

#ifdef DK_WITH_CUDA
  // Captures `enqueue(stream)`, and replays it twice.
  template <class Enqueue>
  static void run_twice_in_graph(Enqueue enqueue) {
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    DK_TEST_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    DK_TEST_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_NO_THROW(enqueue(stream));
    DK_TEST_CUDA(cudaStreamEndCapture(stream, &graph));
    DK_TEST_CUDA(cudaGraphInstantiate(&replay, graph, 0));
    DK_TEST_CUDA(cudaGraphLaunch(replay, stream));
    DK_TEST_CUDA(cudaGraphLaunch(replay, stream));
    DK_TEST_CUDA(cudaStreamSynchronize(stream));
    DK_TEST_CUDA(cudaGraphExecDestroy(replay));
    DK_TEST_CUDA(cudaGraphDestroy(graph));
    DK_TEST_CUDA(cudaStreamDestroy(stream));
  }
#endif

 private:
  std::list<PlacedTensor> placed_;
};

inline constexpr dk_device_type kDevices[] = {DK_DEVICE_CPU, DK_DEVICE_CUDA, DK_DEVICE_WEBGPU};

inline std::string device_label(const testing::TestParamInfo<dk_device_type>& info) {
  if (info.param == DK_DEVICE_WEBGPU) return "webgpu";
  return info.param == DK_DEVICE_CUDA ? "cuda" : "cpu";
}

}  // namespace dk::test

#define DK_TEST_EACH_DEVICE(suite)                                           \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::dk::test::kDevices), \
                           ::dk::test::device_label)
