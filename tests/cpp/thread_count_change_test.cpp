// dk_set_num_threads while a call is under way.
#include <algorithm>
#include <string_view>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

class ThreadCountChange : public AbiFixture {
 protected:
  void TearDown() override {
    dk_set_num_threads(0);
    AbiFixture::TearDown();
  }
};

// The mixer's reference has scratch for each thread. The warning of a failed launch comes between
// the check of the workspace and the run, as another thread's change may.
TEST_F(ThreadCountChange, AddsNoWorkerBeyondTheCheckedWorkspace) {
  constexpr int64_t kRows = 8;
  auto args = make<dk_mixer_args>();
  args.qkv = reals({kRows, 1, 6});
  args.z = reals({kRows, 1, 1, 2});
  args.g = args.beta = reals({kRows, 1, 1});
  args.conv_weight = reals({6, 2});
  args.y = reals({kRows, 1, 1, 2});
  args.key_heads = 1;
  dk_call call = {.struct_size = sizeof(call), .backend = "reference"};
  const auto planned_bytes = [&] {
    auto plan = make<dk_plan>();
    EXPECT_EQ(dk_mixer_plan(&args, &call, &plan), DK_OK) << dk_last_error();
    return plan.workspace_bytes;
  };
  dk_set_num_threads(1);
  alignas(DK_WORKSPACE_ALIGNMENT) char memory[1 << 16];
  std::ranges::fill(memory, '*');
  call.workspace = memory;
  call.workspace_bytes = planned_bytes();
  ASSERT_LE(call.workspace_bytes * kRows, sizeof(memory));

  const deltakern::Registration failing(
      {.struct_size = sizeof(dk_kernel),
       .op = "mixer",
       .name = "failing",
       .backend = "reference",
       .run = [](void*, const void*, const dk_call*, const char**) -> dk_status {
         return DK_ERROR_LAUNCH;
       }});
  dk_set_warning_handler([](void*, const char*) { dk_set_num_threads(kRows); }, nullptr);
  ASSERT_EQ(dk_mixer(&args, &call), DK_OK) << dk_last_error();

  const std::string_view beyond(memory + call.workspace_bytes, std::end(memory));
  EXPECT_EQ(beyond.find_first_not_of('*'), beyond.npos);
  EXPECT_EQ(planned_bytes(), call.workspace_bytes * kRows);  // The next call has the new count.
}

}  // namespace
}  // namespace dk::abi_test
