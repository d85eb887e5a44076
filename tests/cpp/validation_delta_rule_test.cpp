// Each refusal of the delta rule names its argument and writes nothing.
#include <cmath>
#include <limits>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

// B = 2, T = 3, Hk = 2, Hv = 4, K = 5, V = 6.
class DeltaRuleValidation : public AbiFixture {
 protected:
  DeltaRuleValidation() { reset(); }

  void reset() {
    args_ = make<dk_delta_rule_args>();
    slots_ = make<dk_slots>();
    args_.q = reals({2, 3, 2, 5});
    args_.k = reals({2, 3, 2, 5});
    args_.v = reals({2, 3, 4, 6});
    args_.g = reals({2, 3, 4});
    args_.beta = reals({2, 3, 4});
    args_.o = reals({2, 3, 4, 6});
    args_.initial_state = args_.final_state = reals({2, 4, 5, 6});
    args_.slots = &slots_;
  }

  // Both return to valid arguments afterwards.
  testing::AssertionResult refused(dk_status status, const std::string& text) {
    auto result =
        fails([&] { return dk_delta_rule(&args_, nullptr); }, status, "delta_rule: " + text);
    reset();
    return result;
  }
  testing::AssertionResult accepted() {
    const dk_status status = dk_delta_rule(&args_, nullptr);
    reset();
    return testing::AssertionResult(status == DK_OK) << dk_last_error();
  }

  dk_delta_rule_args args_ = {};
  dk_slots slots_ = {};
};

TEST_F(DeltaRuleValidation, AcceptsTheBaseCall) { EXPECT_TRUE(accepted()); }

TEST_F(DeltaRuleValidation, EveryTensorIsChecked) {
  using Args = dk_delta_rule_args;
  const std::pair<std::string, const dk_tensor * Args::*> fields[] = {
      {"q", &Args::q},
      {"k", &Args::k},
      {"v", &Args::v},
      {"g", &Args::g},
      {"beta", &Args::beta},
      {"erase", &Args::erase},
      {"write", &Args::write},
      {"value_decay", &Args::value_decay},
      {"a_log", &Args::a_log},
      {"dt_bias", &Args::dt_bias},
      {"initial_state", &Args::initial_state},
      {"o", &Args::o},
      {"final_state", &Args::final_state}};
  const std::pair<dk_status, void (*)(dk_tensor&)> faults[] = {
      {DK_ERROR_DTYPE, [](dk_tensor& t) { t.dtype = DK_INT64; }},
      {DK_ERROR_DTYPE, [](dk_tensor& t) { t.dtype = 0; }},
      {DK_ERROR_DTYPE, [](dk_tensor& t) { t.dtype = 33; }},
      {DK_ERROR_DEVICE, [](dk_tensor& t) { t.device.type = 9; }},
      {DK_ERROR_SHAPE, [](dk_tensor& t) { t.ndim = 0; }},
      {DK_ERROR_SHAPE, [](dk_tensor& t) { t.ndim = 99; }},
      {DK_ERROR_SHAPE, [](dk_tensor& t) { t.shape[0] = -1; }},
      {DK_ERROR_SHAPE, [](dk_tensor& t) { t.strides[0] = std::numeric_limits<int64_t>::min(); }},
      {DK_ERROR_SHAPE, [](dk_tensor& t) { t.byte_offset = std::numeric_limits<int64_t>::min(); }},
      {DK_ERROR_SHAPE, [](dk_tensor& t) { t.byte_offset = -reinterpret_cast<intptr_t>(t.data); }},
      {DK_ERROR_VALUE, [](dk_tensor& t) { t.data = nullptr; }},
      {DK_ERROR_VALUE, [](dk_tensor& t) { t.byte_offset = 4; }}};
  for (const auto& [name, field] : fields) {
    for (const auto& [status, spoil] : faults) {
      if (name != "beta") {
        args_.erase = args_.write = std::exchange(args_.beta, nullptr);
        args_.write = reals({2, 3, 4, 6});
      }
      args_.value_decay = reals({2, 3, 4, 6});
      args_.decay_form = DK_DECAY_SOFTPLUS;
      args_.a_log = reals({4});
      args_.dt_bias = reals({4});
      args_.final_state = reals({2, 4, 5, 6});
      spoil(edit(args_.*field));
      EXPECT_TRUE(refused(status, name + ": expected ")) << name;
    }
  }
}

TEST_F(DeltaRuleValidation, MissingTensors) {
  for (const auto& [name, field] :
       {std::pair{"q", &args_.q}, {"k", &args_.k}, {"v", &args_.v}, {"o", &args_.o}}) {
    *field = nullptr;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, std::string(name) + ": expected a tensor, got none"));
  }
}

TEST_F(DeltaRuleValidation, Shapes) {
  args_.k = reals({2, 3, 2, 4});
  EXPECT_TRUE(
      refused(DK_ERROR_SHAPE, "k: expected shape [B, T, Hk, K] = [2, 3, 2, 5], got [2, 3, 2, 4]"));
  args_.q = reals({2, 3, 0, 5});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "q: expected Hk >= 1"));
  args_.v = reals({2, 3, 4, 0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "v: expected V >= 1"));
  args_.v = reals({2, 3, 3, 6});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "v: expected a multiple of Hk = 2 heads"));
  args_.g = reals({2, 3, 4, 6});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "g: expected shape [B, T, Hv, K]"));
  args_.beta = reals({2, 3, 4, 5});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "beta: expected shape [B, T, Hv, V]"));
  args_.decay_form = DK_DECAY_SOFTPLUS;
  args_.dt_bias = reals({4, 5});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "dt_bias: expected shape [Hv] = [4]"));
  args_.state_layout = DK_STATE_VK;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "initial_state: expected shape [slots, Hv, V, K]"));
  args_.final_state = reals({3, 4, 5, 6});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "final_state: expected shape"));
}

TEST_F(DeltaRuleValidation, SizesThatOverflow) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  args_.q = view(args_.q, 0, {kHuge, kHuge, 2, 5}, {0, 0, 0, 0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "q: expected sizes and offsets that do not overflow"));
  args_.q = args_.k = args_.v = view(args_.q, 0, {2, 3, 2, kHuge}, {0, 0, 0, 0});
  EXPECT_TRUE(
      refused(DK_ERROR_SHAPE, "the states of k and v: expected sizes that do not overflow"));
}

TEST_F(DeltaRuleValidation, DtypesAndDevices) {
  edit(args_.v).dtype = DK_FLOAT32;
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "v: expected the dtype of q (float64), got float32"));
  edit(args_.g).device = {DK_DEVICE_CUDA, 1};
  EXPECT_TRUE(refused(DK_ERROR_DEVICE, "g: expected the device of q (cpu), got cuda:1"));
  edit(args_.q).device = {DK_DEVICE_CUDA, 0};
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "q: expected float32, bfloat16 or float16 on cuda:0"));
  relabel_tensors({DK_DEVICE_CUDA, 0});
  edit(args_.o).device.index = 1;
  EXPECT_TRUE(refused(DK_ERROR_DEVICE, "o: expected the device of q (cuda:0), got cuda:1"));
  edit(args_.q).device.index = -1;
  EXPECT_TRUE(accepted());
}

TEST_F(DeltaRuleValidation, BadOptions) {
  for (const auto& [name, field] : {std::pair{"decay_form", &args_.decay_form},
                                    {"gate_form", &args_.gate_form},
                                    {"state_layout", &args_.state_layout},
                                    {"head_order", &args_.head_order}}) {
    for (const int32_t value : {-1, 3}) {
      *field = value;
      EXPECT_TRUE(refused(DK_ERROR_VALUE, std::string(name) + ": expected one of DK_"));
    }
  }
  const double nan = std::nan("");
  for (const double scale : {nan, 1e39}) {
    args_.scale = &scale;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "scale: expected a finite number in float32's range"));
  }
  for (const double eps : {nan, -1.0, HUGE_VAL}) {
    args_.normalize_qk = 1;
    args_.qk_eps = &eps;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "qk_eps: expected a finite"));
  }
  for (const double bound : {nan, 0.0, 1.0, -HUGE_VAL}) {
    args_.decay_form = DK_DECAY_BOUNDED;
    args_.lower_bound = bound;
    EXPECT_TRUE(refused(DK_ERROR_VALUE, "lower_bound: expected a finite negative"));
  }
}

TEST_F(DeltaRuleValidation, OptionsThatWouldBeIgnored) {
  args_.a_log = reals({4});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "a_log: expected none"));
  args_.dt_bias = reals({4});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "dt_bias: expected none"));
  args_.lower_bound = -5;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "lower_bound: expected none"));
  args_.qk_eps = &kFill;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "qk_eps: expected none"));
  args_.erase = args_.beta;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "beta: expected none"));
  args_.decay_form = DK_DECAY_SOFTPLUS;
  args_.g = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "g: expected a tensor"));
  args_.gate_form = DK_GATE_SIGMOID;
  args_.beta = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "gate_form: expected DK_GATE_ACTIVATED"));
  slots_.first_valid = 1;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots.first_valid: expected 0 without"));
  slots_.read = slots_.write = indices({0, 1});
  args_.final_state = nullptr;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots.write: expected none"));
}

TEST_F(DeltaRuleValidation, Overlaps) {
  edit(args_.o).strides[1] = 0;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "o: expected an output whose axes do not overlap"));
  edit(args_.final_state).strides[2] = 5;
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "final_state: expected an output whose axes"));
  args_.o = args_.v;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "o: expected memory of its own, got memory that overlaps v"));
  args_.g = view(args_.o, 100, {2, 3, 4});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "o: expected memory of its own, got memory that overlaps g"));

  const dk_tensor* pool = reals({4, 4, 5, 6});
  args_.initial_state = view(pool, 0, {2, 4, 5, 6});
  args_.final_state = view(pool, 120, {2, 4, 5, 6});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "final_state: expected the same view as initial_state"));
  args_.final_state = view(args_.initial_state, 0, {2, 4, 5, 6}, {120, 30, 1, 5});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "final_state: expected the same view as initial_state"));
  // The even and the odd slots of one pool.
  args_.initial_state = view(pool, 0, {2, 4, 5, 6}, {240, 30, 6, 1});
  args_.final_state = view(pool, 120, {2, 4, 5, 6}, {240, 30, 6, 1});
  EXPECT_TRUE(accepted());
}

TEST_F(DeltaRuleValidation, Slots) {
  slots_.read = indices({0});
  EXPECT_TRUE(refused(DK_ERROR_SHAPE, "slots.read: expected shape [N] = [2], got [1]"));
  slots_.fresh = reals({2});
  EXPECT_TRUE(refused(DK_ERROR_DTYPE, "slots.fresh: expected a dtype among int32, int64, bool"));
  slots_.first_valid = -1;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots.first_valid: expected 0 or more"));
  slots_.struct_size = 0;
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots.struct_size"));
  slots_.read = indices({0, 2});
  EXPECT_TRUE(
      refused(DK_ERROR_VALUE, "slots: expected a slot below the 2 of initial_state, got 2"));
  slots_.read = indices({0, 1});
  slots_.write = indices({0, 7});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots.write: expected a slot below the 2 of final_state"));
  slots_.write = indices({1, 1});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots: expected no slot that another sequence writes"));
  slots_.read = indices({0, 1});
  slots_.write = indices({1, 0});
  EXPECT_TRUE(refused(DK_ERROR_VALUE, "slots.read: expected no slot that another sequence writes"));

  // The same swap between two pools, a shared read, and repeated padding are no conflicts.
  slots_.read = indices({0, 1});
  slots_.write = indices({1, 0});
  args_.final_state = reals({2, 4, 5, 6});
  EXPECT_TRUE(accepted());
  slots_.read = indices({0, 0});
  slots_.write = indices({1, -1});
  EXPECT_TRUE(accepted());
  slots_.read = indices({0, 0});
  slots_.first_valid = 1;
  EXPECT_TRUE(accepted());
}

TEST_F(DeltaRuleValidation, EmptyCallsNeedNoData) {
  for (const auto& [batch, tokens] : {std::pair{0, 3}, {2, 0}, {0, 0}}) {
    args_.q = args_.k = reals({batch, tokens, 2, 5});
    args_.v = args_.o = reals({batch, tokens, 4, 6});
    args_.g = args_.beta = reals({batch, tokens, 4});
    args_.initial_state = args_.final_state = reals({batch, 4, 5, 6});
    EXPECT_TRUE(accepted());
  }
}

}  // namespace
}  // namespace dk::abi_test
