// Memory layouts other than the dense one, for the kernels of every op.
#include "support/fixture.h"

namespace dk::test {
namespace {

class Strides : public KernelTest {
 protected:
  void check_layout(Layout layout) {
    for (const Batch& batch :
         {Batch{.rows = 2, .tokens = small() ? 17 : 65}, Batch{.rows = 2, .tokens = 1}}) {
      for (const auto& call : calls(batch)) {
        SCOPED_TRACE(name_of(layout));
        for (Tensor* input : call->token_inputs()) input->lay_out(layout);
        check_shared(*call);
        if (layout == Layout::kReversed) continue;  // Only inputs may run backwards.
        SCOPED_TRACE("outputs and states too");
        for (Tensor* output : call->token_outputs()) output->lay_out(layout);
        for (Tensor* other : {&call->initial_state, &call->final_state, &call->grad_final_state}) {
          other->lay_out(layout, 0);
        }
        check_shared(*call);
      }
    }
  }
};

TEST_P(Strides, SlicesOfAProjection) { check_layout(Layout::kProjection); }
TEST_P(Strides, RowsTwoElementsApart) { check_layout(Layout::kOddStride); }
TEST_P(Strides, PointersOffByOneElement) { check_layout(Layout::kOffByOne); }
TEST_P(Strides, HeadsBeforeTokens) { check_layout(Layout::kHeadsFirst); }
TEST_P(Strides, TokensInnermost) { check_layout(Layout::kChannelFirst); }
TEST_P(Strides, TokensBackwards) { check_layout(Layout::kReversed); }
TEST_P(Strides, NoDenseAxis) { check_layout(Layout::kSpread); }

TEST_P(Strides, BroadcastInputsAndSpreadIndices) {
  for (const int64_t tokens : {1, 24}) {
    const Batch batch{
        .rows = 2, .tokens = tokens, .slots = 3, .read_slots = {2, 0}, .fresh = {0, 1}};
    for (const auto& call : calls(batch)) {
      for (Tensor* input : call->token_inputs()) input->broadcast(0);
      call->initial_state.broadcast(0);
      call->grad_final_state.broadcast(0);
      call->read_slots.lay_out(Layout::kSpread);
      call->fresh.lay_out(Layout::kSpread);
      check_shared(*call);
    }
    for (const auto& call : calls(Batch::packed({tokens, 1}))) {
      call->cu_seqlens.lay_out(Layout::kSpread);
      check_shared(*call);
    }
  }
}

DK_TEST_EACH_KERNEL(Strides, "");

}  // namespace
}  // namespace dk::test
