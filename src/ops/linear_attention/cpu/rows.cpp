// The choice among the vector kernels, and the general kernel.
#include "ops/linear_attention/cpu/rows.h"

#include <algorithm>

#include "ops/linear_attention/cpu/recurrent.h"
#include "ops/linear_attention/cpu/scalar_math.h"

namespace dk::linear_attention {
namespace {

// Up to here, converting a state to and from tiles costs more than stepping it token by token.
constexpr double kMostRecurrentTokens = 4;

// The multiply-adds for each token of a sequence. Measured times cross about where these do.
double work_per_token(const Problem& p, Form form, Demands demands, double length) {
  const auto keys = static_cast<double>(p.key_dim);
  const auto values = static_cast<double>(p.value_dim);
  const double chunk = std::min(length, static_cast<double>(chunk_tokens(p, form)));
  // The share of the tokens whose chunk has another before it, or after it.
  const double inner = 1 - chunk / length;
  const double entering = p.initial_state ? 1 : inner;
  const double leaving = demands.last_state ? 1 : inner;
  if (!demands.backward) return chunk * (keys + values) / 2 + keys * values * (entering + leaving);
  return chunk * (1.5 * keys + values) + keys * values * (inner + 2 * entering + 2 * leaving);
}

// From the sizes alone, so packed sequences count as equally long.
Form best_form(const Problem& p, Demands demands) {
  const Sequences& s = p.sequences;
  if (s.count == 0 || s.tokens == 0) return Form::kRecurrent;
  const double length = static_cast<double>(s.batch * s.tokens) / static_cast<double>(s.count);
  if (length <= kMostRecurrentTokens && p.initial_state) return Form::kRecurrent;
  const double wide = work_per_token(p, Form::kWide, demands, length);
  return wide < work_per_token(p, Form::kChunked, demands, length) ? Form::kWide : Form::kChunked;
}

constexpr Steps kSteps = Recurrent<ScalarMath>::steps();

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return scheduled_workspace_bytes(p, Form::kRecurrent, kSteps);
}

void run(const Problem& p, const Context& context) {
  run_scheduled(p, context, Form::kRecurrent, kSteps);
}

}  // namespace

Verdict form_supports(const Problem& p, const Context& context, Form form, Demands demands) {
  if (p.q.dtype == DK_FLOAT64) return declines("it computes in float32");
  if (form == Form::kRecurrent) return accepts();
  if (demands.history) return declines("it has no state for each token");
  if (context.invariant) return declines("its bits depend on where a sequence is split");
  const Form best = best_form(p, demands);
  if (best == form) return accepts();
  if (best == Form::kRecurrent) return defers("the sequences are only a few tokens long");
  return defers(best == Form::kWide ? "the wide kernel has less arithmetic to do"
                                    : "short chunks have no more arithmetic to do");
}

constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = workspace_bytes,
                                               .run = run};

}  // namespace dk::linear_attention
