// Empty, padded, split and faulty sequences and their states, for the kernels of every op.
#include <cmath>

#include "core/error.h"
#include "support/fixture.h"

namespace dk::test {
namespace {

// One token for decode kernels, and more than a chunk for the others.
constexpr int64_t kLengths[] = {1, 72};

bool is_backward(const KernelRow& kernel) { return kernel.op.ends_with("_backward"); }

class Sequences : public KernelTest {
 protected:
  // Runs one sequence as several calls that hand on the state, and joins their outputs.
  std::optional<Outcome> run_in_pieces(const Call& whole, const Integers& lengths) {
    Outcome joined{.output = whole.output, .final_state = whole.initial_state};
    joined.output.values.clear();
    int64_t begin = 0;
    for (const int64_t length : lengths) {
      const std::unique_ptr<Call> piece = whole.slice(1, begin, begin + length);
      piece->initial_state = joined.final_state;
      const std::optional<Outcome> outcome = run(*piece);
      if (!outcome) return std::nullopt;
      const std::vector<double>& values = outcome->output.values;
      joined.output.values.insert(joined.output.values.end(), values.begin(), values.end());
      joined.final_state = outcome->final_state;
      begin += length;
    }
    return joined;
  }

  // Packs two sequences, spoils each in turn, and expects the other to keep its bits.
  void check_isolation(const Call& call, int64_t boundary) {
    const std::optional<Outcome> clean = run(call);
    if (!clean) return;
    const int64_t edges[] = {0, boundary, call.output.shape[1]};
    for (const auto& [spoilt, value] : {std::pair{0, 0.0F}, {0, NAN}, {1, NAN}}) {
      const std::unique_ptr<Call> changed = call.clone();
      for (Tensor* input : changed->token_inputs()) {
        input->fill(1, edges[spoilt], edges[spoilt + 1], value);
      }
      changed->initial_state.fill(0, spoilt, spoilt + 1, value);
      changed->grad_final_state.fill(0, spoilt, spoilt + 1, value);
      changed->description += concat("; sequence ", spoilt, " set to ", value);
      const Outcome outcome = run(*changed).value();
      const int other = 1 - spoilt;
      expect_same_bits(*changed, "the other sequence",
                       outcome.of_sequence(other, 1, edges[other], edges[other + 1]),
                       clean->of_sequence(other, 1, edges[other], edges[other + 1]));
    }
  }

  // Indices on the host are an error. On a device they raise `flag`.
  void check_bad_indices(const Batch& batch, int32_t flag) {
    for (const auto& call : calls(batch)) {
      SCOPED_TRACE(call->description);
      Launch launch(*call, kernel());
      if (!accepts(launch, *call)) continue;
      const Outcome outcome = launch.run();
      EXPECT_EQ(outcome.stray_writes, "");
      EXPECT_EQ(outcome.status, on_gpu() ? DK_OK : DK_ERROR_VALUE) << outcome.message;
      EXPECT_EQ(outcome.error_flag, on_gpu() ? flag : 0);
      if (!on_gpu()) expect_same_bits(*call, "after an error", outcome, Outcome::before(*call));
    }
  }

  static Calls invariant_calls(const Batch& batch) {
    Calls all = calls(batch);
    for (const auto& call : all) call->flags = DK_CALL_INVARIANT;
    return all;
  }
};

TEST_P(Sequences, EmptySequenceReturnsItsInitialState) {
  for (Batch batch : {Batch::packed({0, 5, 0}), Batch::packed({0, 1, 0}), Batch::packed({0}),
                      Batch{.tokens = 3, .cu_seqlens = {0, 0}}, Batch{.rows = 2, .tokens = 0}}) {
    for (const States states : {States::kSeparate, States::kInPlace, States::kFinal}) {
      batch.states = states;
      for (const auto& call : calls(batch, /*few=*/true)) {
        const std::optional<Outcome> outcome = check(*call);
        if (!outcome) continue;
        const Tensor state = outcome->final_state.take(0, {0});
        const Tensor& given = call->backward ? call->grad_final_state : call->initial_state;
        if (given) {
          expect_same_bits(*call, "state", state, given.take(0, {0}));
        } else {
          expect_zero(*call, "state", state);
        }
      }
    }
  }
}

TEST_P(Sequences, NoSequencesAtAll) {
  for (const Batch& batch : {Batch{.rows = 0, .tokens = 5}, Batch{.rows = 0, .tokens = 1},
                             Batch{.tokens = 4, .cu_seqlens = {0}}}) {
    for (const auto& call : calls(batch)) check(*call);
  }
}

TEST_P(Sequences, OneLongAmongHundredsOfShortOnes) {
  Integers lengths(small() ? 12 : 300);
  for (size_t n = 0; n < lengths.size(); ++n) lengths[n] = 1 + static_cast<int64_t>(n % 3);
  lengths[7] = small() ? 130 : 1000;
  Batch batch = Batch::packed(lengths);
  batch.states = States::kNone;
  for (const auto& call : calls(batch, /*few=*/true)) check_shared(*call);
}

TEST_P(Sequences, RowsOfNoSequenceAreZeroedAndNotRead) {
  for (const auto& [used, tokens] : {std::pair{5, 8}, {1, 3}, {66, 200}}) {
    for (const auto& call : calls({.tokens = tokens, .cu_seqlens = {0, used}})) {
      for (Tensor* input : call->token_inputs()) input->fill(1, used, tokens, NAN);
      check_shared(*call);
    }
  }
}

TEST_P(Sequences, PackedNeighboursDoNotLeak) {
  for (const Integers& lengths : {Integers{3, 5}, Integers{1, 1}, Integers{70, 66}}) {
    if (small() && lengths[0] > 64) continue;
    for (const auto& call : calls(Batch::packed(lengths))) check_isolation(*call, lengths[0]);
  }
}

TEST_P(Sequences, ReadsOneSlotAndWritesAnother) {
  for (const int64_t tokens : kLengths) {
    const Batch batch{.tokens = tokens,
                      .states = States::kInPlace,
                      .slots = 3,
                      .read_slots = {1},
                      .write_slots = {2}};
    for (const auto& call : calls(batch)) check_shared(*call);
  }
}

TEST_P(Sequences, PaddingSlotTouchesNoState) {
  for (const int64_t tokens : kLengths) {
    const Batch batch{
        .rows = 2, .tokens = tokens, .states = States::kInPlace, .slots = 2, .read_slots = {0, -1}};
    for (const auto& call : calls(batch)) {
      for (Tensor* input : call->token_inputs()) input->fill(0, 1, 2, NAN);
      call->grad_final_state.fill(0, 1, 2, NAN);
      check_shared(*call);
    }
  }
}

TEST_P(Sequences, FreshStartIgnoresASlotOfNan) {
  for (const int64_t tokens : kLengths) {
    for (const auto& call : calls({.tokens = tokens, .states = States::kInPlace, .fresh = {1}})) {
      call->initial_state.fill(NAN);
      const std::optional<Outcome> outcome = run(*call);
      if (!outcome) continue;
      call->initial_state.fill(0);
      call->fresh = {};
      expect_matches(*call, *outcome, shared_reference(*call));
    }
  }
}

TEST_P(Sequences, BadLengthsAreReported) {
  constexpr int64_t kHuge = int64_t{1} << 40U;
  for (const Integers& boundaries : {Integers{0, 5, 3, 8}, Integers{0, 4, 9}, Integers{-2, 4, 8},
                                     Integers{8, 4, 0}, Integers{0, kHuge, 8}}) {
    check_bad_indices({.tokens = 8,
                       .cu_seqlens = boundaries,
                       .states = States::kInPlace,
                       .index_dtype = boundaries[1] == kHuge ? DK_INT64 : DK_INT32},
                      DK_FLAG_BAD_LENGTHS);
  }
  check_bad_indices({.tokens = 2, .cu_seqlens = {0, 1, 3}, .states = States::kInPlace},
                    DK_FLAG_BAD_LENGTHS);
}

TEST_P(Sequences, SlotPastThePoolIsReported) {
  for (const int64_t tokens : {1, 8}) {
    Batch batch{
        .rows = 2, .tokens = tokens, .states = States::kInPlace, .slots = 3, .read_slots = {0, 3}};
    check_bad_indices(batch, DK_FLAG_BAD_SLOT);
    if (is_backward(kernel())) continue;  // It writes no slot.
    batch.read_slots = {0, 1};
    batch.write_slots = {0, (int64_t{1} << 32U) + 1};  // Slot 1, if cut to 32 bits.
    batch.index_dtype = DK_INT64;
    check_bad_indices(batch, DK_FLAG_BAD_SLOT);
  }
}

TEST_P(Sequences, InvariantAloneOrInABatch) {
  for (const int64_t tokens : kLengths) {
    for (const bool packed : {false, true}) {
      const Batch batch =
          packed ? Batch::packed({1, tokens, 1}) : Batch{.rows = 2, .tokens = tokens};
      for (const auto& call : invariant_calls(batch)) {
        const int axis = packed ? 1 : 0;
        const int64_t end = packed ? 1 + tokens : 2;
        const std::unique_ptr<Call> alone = call->slice(axis, 1, end);
        alone->cu_seqlens = {};
        alone->initial_state = call->initial_state.take(0, {1});
        alone->grad_final_state = call->grad_final_state.take(0, {1});
        alone->final_state = call->final_state.take(0, {1});
        const std::optional<Outcome> together = check(*call);
        const std::optional<Outcome> outcome = together ? run(*alone) : std::nullopt;
        if (!outcome) continue;
        expect_same_bits(*alone, "alone", outcome->of_sequence(0, axis, 0, end - 1),
                         together->of_sequence(1, axis, 1, end));
      }
    }
  }
}

DK_TEST_EACH_KERNEL(Sequences, "");

// Only a forward pass hands its state on, and is blind to later tokens.
using ForwardSequences = Sequences;

std::vector<KernelRow> forward_rows() {
  std::vector<KernelRow> rows = kernel_rows("");
  std::erase_if(rows, is_backward);
  return rows;
}

TEST_P(ForwardSequences, PiecesGiveWhatOneCallGives) {
  for (const Integers& lengths : {Integers{5, 2}, Integers{1, 1, 1, 1, 1}, Integers{72, 8}}) {
    for (const auto& call : calls({.tokens = Batch::packed(lengths).tokens})) {
      if (const auto joined = run_in_pieces(*call, lengths)) {
        expect_matches(*call, *joined, shared_reference(*call));
      }
    }
  }
}

TEST_P(ForwardSequences, InvariantWholeOrSplit) {
  std::vector<Integers> splits = {{64, small() ? 8 : 136}};
  if (!small()) splits.push_back({128, 64, 1});
  const bool chunked = on_cuda() && kernel().op != "causal_conv" &&
                       kernel().name.find("recurrent") == std::string::npos;
  if (!chunked) splits.push_back({5, 1, 1, 17});
  for (const Integers& lengths : splits) {
    for (const auto& call : invariant_calls({.tokens = Batch::packed(lengths).tokens})) {
      const std::optional<Outcome> whole = run(*call);
      const std::optional<Outcome> joined = whole ? run_in_pieces(*call, lengths) : std::nullopt;
      if (!joined) continue;
      call->description += "; split as " + text_of(lengths);
      expect_same_bits(*call, "output", joined->output, whole->output);
      expect_same_bits(*call, "state", joined->final_state, whole->final_state);
    }
  }
}

TEST_P(ForwardSequences, InvariantToLaterTokens) {
  constexpr int64_t kKept = 37;
  for (const auto& call : invariant_calls({.tokens = 72})) {
    const std::optional<Outcome> before = run(*call);
    if (!before) continue;
    // As a log decay this is strong enough to change how a kernel treats the chunk.
    for (Tensor* input : call->token_inputs()) {
      input->fill(1, kKept, 72, 0);
      input->fill(1, kKept + 1, kKept + 2, -100);
    }
    expect_same_bits(*call, "earlier outputs", run(*call).value().output.slice(1, 0, kKept),
                     before->output.slice(1, 0, kKept));
  }
}

INSTANTIATE_TEST_SUITE_P(, ForwardSequences, testing::ValuesIn(forward_rows()), kernel_label);

}  // namespace
}  // namespace dk::test
