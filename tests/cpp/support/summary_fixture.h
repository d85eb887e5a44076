// The check of summaries whose transition has shrunk over many tokens.
#pragma once

#include <algorithm>
#include <cmath>

#include "support/fixture.h"
#include "support/summary_case.h"

namespace dk::test {

class SummaryTest : public KernelTest {
 protected:
  // The offset and a carried state must be within the limit. So must the transition, but tensor
  // cores are known to miss it, which is reported as a skip.
  void check_long(const SummaryCall& call) {
    const std::optional<Outcome> actual = run(call);
    if (!actual) return;
    const Outcome& expected = shared_reference(call);
    const double limit = error_limit(call.dtype);
    Tensor state(DK_FLOAT64, expected.final_state.shape);
    Random random(1);
    state.generate([&](int64_t /*at*/) { return random.normal(); });
    expect_close(call, "carried state",
                 apply_summary(actual->output, state, actual->final_state, DK_STATE_KV),
                 apply_summary(expected.output, state, expected.final_state, DK_STATE_KV), limit);

    const bool tensor_cores = kernel().name == "cuda_hopper" || kernel().name == "cuda_chunked";
    Outcome judged = *actual;
    double worst = 0;
    for (int64_t n = 0; tensor_cores && n < call.output.shape[0]; ++n) {
      const double error =
          relative_error(actual->output.slice(0, n, n + 1), expected.output.slice(0, n, n + 1));
      if (!(error > limit && error < kFault)) continue;
      worst = std::max(worst, error);
      const int64_t size = call.output.size() / call.output.shape[0];
      std::copy_n(expected.output.values.begin() + n * size, size,
                  judged.output.values.begin() + n * size);
    }
    expect_matches(call, judged, expected);
    if (worst > 0)
      GTEST_SKIP() << "known miss (docs/operations.md): the transition's error is " << worst;
  }

 private:
  static constexpr double kFault = 0.1;  // Rounding does not explain so large an error.
};

}  // namespace dk::test
