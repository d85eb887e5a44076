// The stated limits on sizes, and sizes that no machine holds. The tensors are descriptors without
// memory, so a call that touched them or walked their sizes would crash or never end.
#include <algorithm>
#include <functional>
#include <list>
#include <map>

#include "core/error.h"
#include "support/devices.h"

namespace dk::test {
namespace {

constexpr int64_t power(int exponent) { return int64_t{1} << exponent; }

// Hands out descriptors, each far from the others.
class Phantoms {
 public:
  explicit Phantoms(dk_device device) : device_(device) {}

  // Strides that overflow stay at 0: such a tensor is refused for its sizes.
  dk_tensor* dense(const Integers& shape, dk_dtype dtype = DK_FLOAT32) {
    dk_tensor* tensor = broadcast(shape, dtype);
    tensor->byte_offset = power(58) * (1 + outputs_++ % 30);  // No call has so many.
    int64_t stride = 1;
    for (int axis = tensor->ndim; axis-- > 0;) {
      tensor->strides[axis] = stride;
      if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride)) break;
    }
    return tensor;
  }

  // On the host, every element is a zero that may be read.
  dk_tensor* broadcast(const Integers& shape, dk_dtype dtype = DK_FLOAT32) {
    dk_tensor& tensor = tensors_.emplace_back();
    tensor = {.data = zeros_, .device = device_, .dtype = dtype};
    for (const int64_t size : shape) tensor.shape[tensor.ndim++] = size;
    return &tensor;
  }

 private:
  alignas(DK_WORKSPACE_ALIGNMENT) int64_t zeros_[1] = {};
  dk_device device_;
  std::list<dk_tensor> tensors_;
  int outputs_ = 0;
};

class SizeLimits : public DeviceTest {
 protected:
  template <class Args>
  static void expect_refused(const Args& args, const char* text,
                             dk_status status = DK_ERROR_SHAPE) {
    expect_refusal(status, text, [&] { static_cast<void>(deltakern::plan(args)); });
    expect_refusal(status, text, [&] { deltakern::run(args); });
  }

  // `make(size)` must plan at `most`, and be refused just past it and far past it.
  template <class Make>
  static void expect_limit(int64_t most, Make make, const char* text,
                           dk_status status = DK_ERROR_SHAPE) {
    SCOPED_TRACE(text);
    EXPECT_NO_THROW(static_cast<void>(deltakern::plan(make(most))));
    expect_refused(make(most + 1), text, status);
    expect_refused(make(power(40)), text, status);
  }

  dk_delta_rule_args rule(int64_t batch, int64_t tokens, int64_t keys, int64_t values) {
    const dk_tensor* k = all_.broadcast({batch, tokens, 1, keys});
    return {.struct_size = sizeof(dk_delta_rule_args),
            .q = k,
            .k = k,
            .v = all_.broadcast({batch, tokens, 1, values}),
            .o = all_.dense({batch, tokens, 1, values})};
  }

  dk_causal_conv_args conv(int64_t batch, int64_t tokens, int64_t width) {
    return {.struct_size = sizeof(dk_causal_conv_args),
            .x = all_.broadcast({batch, tokens, 4}),
            .weight = all_.broadcast({4, width}),
            .y = all_.dense({batch, tokens, 4})};
  }

  dk_linear_attention_args attention(int64_t batch, int64_t tokens, int64_t size) {
    const dk_tensor* x = all_.broadcast({batch, tokens, 1, size});
    return {.struct_size = sizeof(dk_linear_attention_args),
            .q = x,
            .v = x,
            .o = all_.dense({batch, tokens, 1, size})};
  }

  // One head with V = 4. With `columns` it has states.
  dk_mixer_args mixer(int64_t batch, int64_t tokens, int64_t keys = 4, int64_t columns = 0) {
    const int64_t channels = 2 * keys + 4;
    const dk_tensor* gate = all_.broadcast({batch, tokens, 1});
    return {.struct_size = sizeof(dk_mixer_args),
            .qkv = all_.broadcast({batch, tokens, channels}),
            .z = all_.broadcast({batch, tokens, 1, 4}),
            .g = gate,
            .beta = gate,
            .conv_weight = all_.broadcast({channels, 2}),
            .y = all_.dense({batch, tokens, 1, 4}),
            .state = columns > 0 ? all_.dense({batch, 1, keys, 4}) : nullptr,
            .conv_state = columns > 0 ? all_.dense({batch, channels, columns}) : nullptr,
            .key_heads = 1};
  }

  // With no sequence, the host has no journal to read.
  dk_mixer_args mixer_with_journal(int64_t capacity) {
    dk_mixer_args args = mixer(on_gpu() ? 1 : 0, 1, 4, 1);
    int64_t width = 0;
    EXPECT_EQ(dk_mixer_journal_width(1, 1, 4, 4, 0, &width), DK_OK);
    args.journal = all_.dense({args.state->shape[0], 1, capacity, width});
    return args;
  }

  [[nodiscard]] static bool on_webgpu() { return GetParam() == DK_DEVICE_WEBGPU; }

  Phantoms all_{device()};
};

TEST_P(SizeLimits, ElementsAndOffsetsOfOneTensor) {
  for (const int64_t tokens : {power(56) + 1, power(62), INT64_MAX}) {
    expect_refused(rule(1, tokens, 1, 1), "q: expected sizes and offsets that do not overflow");
    expect_refused(conv(1, tokens, 4), "x: expected sizes and offsets that do not overflow");
    expect_refused(attention(1, tokens, 1), "q: expected sizes and offsets that do not overflow");
    expect_refused(mixer(1, tokens), "qkv: expected sizes and offsets that do not overflow");
  }
  dk_delta_rule_args args = rule(1, 2, 4, 4);
  dk_tensor far = *args.v;
  args.v = &far;
  for (const int64_t stride : {power(56) + 1, -power(56) - 1, INT64_MIN}) {
    far.strides[1] = stride;
    expect_refused(args, "v: expected sizes and offsets that do not overflow");
  }
}

TEST_P(SizeLimits, ProductsOfSizesThatNoTensorHas) {
  expect_refused(rule(1, 1, power(28) + 1, power(28)), "the states of k and v: expected sizes");
  expect_refused(rule(1, 1, power(40), power(40)), "the states of k and v: expected sizes");
  expect_refused(attention(1, 1, power(32)), "the states of q and v: expected sizes");
  expect_refused(attention(1, power(40), power(8) + 1), "the states of all tokens: expected sizes");
  expect_refused(mixer(1, 1, power(50) + 1), "the states: expected sizes");
}

TEST_P(SizeLimits, SequencesOfOneCall) {
  constexpr const char* kText = "B: expected fewer than 2^31 sequences";
  expect_limit(
      INT32_MAX, [&](int64_t count) { return rule(count, 0, 4, 4); }, kText);
  expect_limit(
      INT32_MAX, [&](int64_t count) { return conv(count, 0, 4); }, kText);
  expect_limit(
      INT32_MAX, [&](int64_t count) { return attention(count, 0, 4); }, kText);
  expect_limit(
      INT32_MAX, [&](int64_t count) { return mixer(count, 0); }, kText);
  for (const int64_t count : {power(31), power(55)}) {
    dk_delta_rule_args args = rule(1, 1, 1, 1);
    args.cu_seqlens = all_.broadcast({count + 1}, DK_INT64);
    expect_refused(args, "cu_seqlens: expected fewer than 2^31 sequences");
  }
}

TEST_P(SizeLimits, JournalsAndCheckpoints) {
  const auto with_checkpoints = [&, copies = dk_checkpoints{}](int64_t count) mutable {
    dk_mixer_args args = mixer(0, 1, 4, 1);
    const dk_tensor* indices = all_.broadcast({0, count}, DK_INT64);
    copies = {sizeof(copies), indices, indices, args.state, args.conv_state};
    args.checkpoints = &copies;
    return args;
  };
  if (on_webgpu()) {
    expect_limit(
        256, [&](int64_t capacity) { return mixer_with_journal(std::min(capacity, power(24))); },
        "256", DK_ERROR_UNSUPPORTED);
    return;
  }
  expect_limit(power(16), with_checkpoints, "checkpoints.positions: expected P <= 65536");
  expect_limit(
      power(24), [&](int64_t capacity) { return mixer_with_journal(capacity); },
      "journal: expected L <= 16777216");
}

TEST_P(SizeLimits, KeysAndFiltersOnAGpu) {
  if (!on_gpu()) GTEST_SKIP() << "the host has no such limits";
  expect_limit(
      512, [&](int64_t keys) { return rule(1, 1, keys, 4); }, "512", DK_ERROR_UNSUPPORTED);
  if (!on_webgpu()) return;
  const auto refuses = [](int64_t most, auto make) {
    expect_limit(most, make, concat(most).c_str(), DK_ERROR_UNSUPPORTED);
  };
  refuses(512, [&](int64_t keys) { return mixer(1, 1, keys); });
  refuses(64, [&](int64_t columns) { return mixer(1, 1, 4, columns); });
  refuses(64, [&](int64_t width) { return conv(1, 1, width); });
  refuses(4096, [&](int64_t columns) {
    dk_causal_conv_args args = conv(1, 1, 4);
    args.final_state = all_.dense({1, 4, columns});
    return args;
  });
}

TEST_P(SizeLimits, GradientsOfWideFiltersOnWebGpu) {
  if (!on_webgpu()) GTEST_SKIP() << "only WebGPU has this limit";
  const dk_causal_conv_args forward = conv(1, 1, 64);
  const auto with_columns = [&](int64_t columns) {
    const Integers state = {1, 4, std::min<int64_t>(columns, 4096)};
    return dk_causal_conv_backward_args{.struct_size = sizeof(dk_causal_conv_backward_args),
                                        .forward = &forward,
                                        .grad_y = forward.x,
                                        .grad_initial_state = all_.dense(state)};
  };
  expect_limit(114, with_columns, "60,000", DK_ERROR_UNSUPPORTED);
}

DK_TEST_EACH_DEVICE(SizeLimits);

// Places a call with some of its sizes multiplied by powers of two.
class Magnifier : public Placer {
 public:
  Magnifier(const Call& call, dk_device device, std::map<int64_t, int> shifts)
      : call_(call), all_(device), shifts_(std::move(shifts)) {}

  const dk_tensor* input(const char* /*name*/, const Tensor& tensor) override {
    if (!tensor) return nullptr;
    Integers shape = tensor.shape;
    for (int64_t& size : shape) size <<= shifts_[size];
    return all_.dense(shape, tensor.dtype);
  }
  const dk_tensor* output() override { return input("", call_.output); }
  const dk_tensor* initial_state() override { return input("", call_.initial_state); }
  const dk_tensor* final_state() override { return input("", call_.final_state); }
  const dk_tensor* gradient(const std::string& name) override {
    for (const Gradient& each : call_.gradients) {
      if (name == each.name) return input("", each.tensor);
    }
    return nullptr;
  }
  const dk_slots* slots() override { return nullptr; }

 private:
  const Call& call_;
  Phantoms all_;
  std::map<int64_t, int> shifts_;
};

using HugePlans = KernelTest;

// A workspace whose size wrapped around would be accepted, and then overrun.
TEST_P(HugePlans, AWorkspaceNeverWrapsAsSizesGrow) {
  const dk_call options = {.struct_size = sizeof(options), .kernel = kernel().name.c_str()};
  for (const States states : {States::kNone, States::kSeparate}) {
    for (const auto& call : calls({.rows = 5, .tokens = 7, .states = states}, /*few=*/true)) {
      const int64_t heads = call->output.shape[2];
      const int64_t values = call->output.shape.back();
      const int64_t keys = call->token_inputs()[0]->shape.back();
      for (const Integers& grown : std::vector<Integers>{{5},
                                                         {7},
                                                         {heads},
                                                         {keys},
                                                         {values},
                                                         {5, 7},
                                                         {7, heads},
                                                         {7, keys},
                                                         {keys, values}}) {
        size_t largest = 0;
        for (int shift = 8; shift <= 52; shift += 2) {
          std::map<int64_t, int> shifts;
          for (const int64_t size : grown) shifts[size] = shift;
          Magnifier placer(*call, kernel().device, shifts);
          dk_plan plan = {.struct_size = sizeof(plan)};
          const dk_status status = call->bind(placer)(&options, &plan);
          if (status == DK_ERROR_SHAPE || status == DK_ERROR_UNSUPPORTED) continue;
          count_as_checked();
          const std::string where =
              concat(text_of(grown), " times 2^", shift, " in ", call->description);
          ASSERT_EQ(status, DK_OK) << dk_last_error() << "\n  " << where;
          ASSERT_LE(plan.workspace_bytes, size_t{INT64_MAX}) << where;
          // Below that, a kernel may change its method.
          if (largest > size_t{1} << 40U) {
            ASSERT_GE(plan.workspace_bytes, largest / 4) << where;
          }
          largest = std::max(largest, plan.workspace_bytes);
        }
      }
    }
  }
}

DK_TEST_EACH_KERNEL(HugePlans, "");
INSTANTIATE_TEST_SUITE_P(Summary, HugePlans, testing::ValuesIn(kernel_rows("delta_rule_summary")),
                         kernel_label);

}  // namespace
}  // namespace dk::test
