// Struct sizes, error messages, process-wide settings and the C++ wrapper.
#include <thread>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

class Abi : public AbiFixture {
 protected:
  testing::AssertionResult refused(const dk_causal_conv_args* args, const dk_call& call,
                                   const std::string& text) {
    return fails([&] { return dk_causal_conv(args, &call); }, DK_ERROR_VALUE, text);
  }

  static std::string backend() {
    const char* name = nullptr;
    return dk_get_backend(&name) == DK_OK ? name : dk_last_error();
  }

  dk_causal_conv_args args_ = small_conv();
  dk_call call_ = make<dk_call>();
};

TEST_F(Abi, VersionMatchesTheHeader) {
  EXPECT_EQ(dk_version(), std::to_string(DK_VERSION_MAJOR) + "." +
                              std::to_string(DK_VERSION_MINOR) + "." +
                              std::to_string(DK_VERSION_PATCH));
}

TEST_F(Abi, StatusesHaveNames) {
  EXPECT_STREQ(dk_status_name(DK_OK), "DK_OK");
  EXPECT_STREQ(dk_status_name(DK_ERROR_INTERNAL), "DK_ERROR_INTERNAL");
  EXPECT_STREQ(dk_status_name(DK_ERROR_INTERNAL + 1), "unknown");
  EXPECT_STREQ(dk_status_name(-1), "unknown");
}

TEST_F(Abi, MissingOrShortStructsAreRefused) {
  EXPECT_TRUE(refused(nullptr, call_, "args: expected a struct, got NULL"));
  EXPECT_TRUE(refused(&args_, {}, "call.struct_size: expected"));
  EXPECT_EQ(dk_causal_conv_plan(&args_, nullptr, nullptr), DK_ERROR_VALUE);
  for (const size_t size : {sizeof(args_) - 8, SIZE_MAX}) {
    args_.struct_size = size;
    EXPECT_TRUE(refused(&args_, call_, "args.struct_size: expected"));
  }
}

TEST_F(Abi, ANewerStructIsAcceptedWhileItsNewFieldsAreZero) {
  struct {
    dk_causal_conv_args args;
    int64_t new_field;
  } newer = {args_, 1};
  newer.args.struct_size = sizeof(newer);
  EXPECT_TRUE(refused(&newer.args, call_, "args.struct_size: expected zeros"));
  newer.new_field = 0;
  deltakern::run(newer.args);
  EXPECT_EQ(contents(args_.y), (Values{1, 12, 23}));
}

TEST_F(Abi, BadCallOptionsAreRefused) {
  EXPECT_TRUE(refused(&args_, {.struct_size = sizeof(dk_call), .flags = 2}, "flags: expected"));
  auto pool = make<dk_thread_pool>();
  call_.thread_pool = &pool;
  EXPECT_TRUE(refused(&args_, call_, "thread_pool.threads: expected"));
  pool.threads = 2;
  EXPECT_TRUE(refused(&args_, call_, "thread_pool.parallel_for: expected"));
}

TEST_F(Abi, EachThreadHasItsOwnMessage) {
  EXPECT_EQ(dk_set_strict(2), DK_ERROR_VALUE);
  std::thread([] {
    EXPECT_STREQ(dk_last_error(), "");
    EXPECT_EQ(dk_set_num_threads(-1), DK_ERROR_VALUE);
  }).join();
  EXPECT_STREQ(dk_last_error(), "set_strict: strict: expected -1, 0 or 1, got 2");
}

TEST_F(Abi, TheEnvironmentGivesTheDefaultBackend) {
  {
    const ScopedVariable variable("DELTAKERN_BACKEND", "ReFerence");
    dk_set_backend(nullptr);
    EXPECT_EQ(deltakern::plan(args_).kernel, "reference");
    EXPECT_EQ(dk_set_backend("tpu"), DK_ERROR_VALUE);
    EXPECT_EQ(backend(), "reference");
  }
  const ScopedVariable variable("DELTAKERN_BACKEND", "tpu");
  dk_set_backend(nullptr);
  EXPECT_TRUE(refused(&args_, call_, "DELTAKERN_BACKEND: expected one of auto, reference, cpu"));
  call_.backend = "auto";
  EXPECT_EQ(dk_causal_conv(&args_, &call_), DK_OK);
}

TEST_F(Abi, TheEnvironmentGivesTheDefaultStrictness) {
  for (const auto& [text, strict] :
       {std::pair{"1", 1}, {"true", 1}, {"0", 0}, {"", 0}, {"OFF", 0}}) {
    const ScopedVariable variable("DELTAKERN_STRICT", text);
    dk_set_strict(-1);
    EXPECT_EQ(dk_get_strict(), strict) << text;
  }
}

TEST_F(Abi, OnlyAnAvailableAndRequestedBackendIsActive) {
  for (const char* request : {"cpu", "webgpu"}) {
    const deltakern::ScopedBackend scope(request);
    for (const dk_backend_info& info : deltakern::backends()) {
      EXPECT_EQ(info.active != 0, info.available != 0 && backend() == info.name) << info.name;
      EXPECT_STRNE(info.reason, "");
    }
  }
  EXPECT_EQ(backend(), "auto");
}

TEST_F(Abi, ListsEndAtTheirCounts) {
  auto backend_info = make<dk_backend_info>();
  EXPECT_EQ(dk_get_backend_info(dk_backend_count(), &backend_info), DK_ERROR_VALUE);
  EXPECT_EQ(deltakern::kernels().size(), dk_kernel_count());
}

TEST_F(Abi, TheWrapperThrowsTheStatusAndMessage) {
  args_.x = nullptr;
  try {
    deltakern::run(args_);
    FAIL() << "nothing was thrown";
  } catch (const deltakern::Error& error) {
    EXPECT_EQ(error.status(), DK_ERROR_VALUE);
    EXPECT_STREQ(error.what(), "causal_conv: x: expected a tensor, got none");
  }
  EXPECT_THROW(deltakern::tensor(nullptr, DK_FLOAT32, Shape(7, 1)), deltakern::Error);
  EXPECT_THROW(deltakern::tensor(nullptr, DK_FLOAT32, {1, 2}, {}, {1}), deltakern::Error);
}

}  // namespace
}  // namespace dk::abi_test
