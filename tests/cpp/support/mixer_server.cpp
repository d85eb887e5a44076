#include "support/mixer_server.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"

namespace dk::test {
namespace {

MixerStates widened(const MixerStates& states) {
  return {states.state.as(DK_FLOAT64), states.conv_state.as(DK_FLOAT64)};
}

MixerCall first_call(const MixerCase& spec) {
  Random random(spec.seed);
  return {spec, random};
}

int64_t write_slot(const Request& request) {
  return request.write == Request::kSame ? request.slot : request.write;
}

// [N], or absent if `always` is false and all are 0.
template <class Get>
Tensor column(const Requests& requests, dk_dtype dtype, bool always, Get get) {
  Tensor tensor(dtype, {static_cast<int64_t>(requests.size())});
  tensor.generate([&](int64_t n) { return static_cast<double>(get(requests[n])); });
  const bool any = std::ranges::any_of(tensor.values, [](double value) { return value != 0; });
  return always || any ? tensor : Tensor();
}

// [N, P] with -1 after each list, or absent if all are empty.
Tensor table(const Requests& requests, dk_dtype dtype, Integers Request::*list) {
  size_t width = 0;
  for (const Request& request : requests) width = std::max(width, (request.*list).size());
  if (width == 0) return {};
  Tensor tensor(dtype, {static_cast<int64_t>(requests.size()), static_cast<int64_t>(width)});
  tensor.generate([&](int64_t at) {
    const Integers& row = requests[at / width].*list;
    return at % width < row.size() ? static_cast<double>(row[at % width]) : -1;
  });
  return tensor;
}

}  // namespace

MixerServer::MixerServer(const MixerCase& spec, KernelRow kernel)
    : call(first_call(spec)), kernel_(std::move(kernel)), random_(spec.seed + 1) {
  for (int64_t slot = 0; slot < spec.slots; ++slot) {
    trails_.push_back({widened(call.pools.slot(slot))});
  }
}

void MixerServer::frame(const Requests& requests, const Framing& framing) {
  requests_ = requests;
  framing_ = framing;
  const dk_dtype index = call.spec.index_dtype;
  Integers boundaries = {framing.unused_before};
  for (const Request& request : requests) boundaries.push_back(boundaries.back() + request.tokens);
  const auto count = static_cast<int64_t>(requests.size());
  if (framing.packed) {
    call.draw_tokens(1, boundaries.back() + framing.unused_after, random_);
  } else {
    call.draw_tokens(count, requests.empty() ? 1 : requests[0].tokens, random_);
  }
  for (Tensor* input : {&call.qkv, &call.z, &call.g, &call.beta}) {
    if (framing.packed) input->fill(1, 0, boundaries[0], NAN);
    if (framing.packed) input->fill(1, boundaries[count], input->shape[1], NAN);
    for (int64_t n = 0; n < count; ++n) {
      if (!framing.indexed || requests[n].slot >= call.spec.first_valid_slot) continue;
      framing.packed ? input->fill(1, boundaries[n], boundaries[n + 1], NAN)
                     : input->fill(0, n, n + 1, NAN);
    }
  }

  call.cu_seqlens = framing.packed ? Tensor::of(index, boundaries) : Tensor();
  const bool moves = std::ranges::any_of(requests, [](auto& r) { return write_slot(r) != r.slot; });
  call.read_slots =
      framing.indexed ? column(requests, index, true, [](auto& r) { return r.slot; }) : Tensor();
  call.write_slots = moves ? column(requests, index, true, write_slot) : Tensor();
  call.fresh = column(requests, DK_BOOL, false, [](auto& r) { return r.fresh; });
  call.rejected = column(requests, index, false, [](auto& r) { return r.rejected; });
  call.token_slots = table(requests, index, &Request::token_slots);
  call.checkpoint_positions = table(requests, index, &Request::checkpoint_positions);
  call.checkpoint_slots = table(requests, index, &Request::checkpoint_slots);
  where_ = concat("\n  in call ", ++calls_, " of ", call.spec.describe(), ", boundaries ",
                  text_of(boundaries));
}

void MixerServer::run_framed() { execute(false); }

void MixerServer::serve(const Requests& requests, const Framing& framing) {
  frame(requests, framing);
  execute(false);
}

void MixerServer::commit(const Requests& requests, const Framing& framing) {
  Requests empty = requests;
  for (Request& request : empty) request.tokens = 0;
  frame(empty, framing);
  execute(true);
}

int64_t MixerServer::rejectable(int64_t slot) const {
  return static_cast<int64_t>(trails_[slot].size()) - 1;
}

void MixerServer::execute(bool commits) {
  const auto run = [&](const KernelRow& row) { return commits ? call.commit(row) : call.run(row); };
  KernelRow any = kernel_;
  any.name.clear();
  const bool own_op = commits == (kernel_.op == "mixer_commit");
  MixerOutcome outcome = run(own_op ? kernel_ : any);
  if (outcome.status == DK_ERROR_UNSUPPORTED) {
    outcome = run(any);
  } else if (own_op) {
    ++taken_;
  }
  ASSERT_EQ(outcome.status, DK_OK) << outcome.message << where_;
  EXPECT_EQ(outcome.error_flag, 0) << where_;
  EXPECT_EQ(outcome.stray_writes, "") << where_;

  Expected expected = {.y = Tensor(DK_FLOAT64, call.y.shape)};
  int64_t token = framing_.unused_before;
  for (const Request& request : requests_) {
    expect_request(request, token, expected);
    token += request.tokens;
  }
  compare(outcome, expected, commits);
}

void MixerServer::expect_request(const Request& request, int64_t first_token,
                                 Expected& expected) const {
  const MixerCase& spec = call.spec;
  if (framing_.indexed && request.slot < spec.first_valid_slot) return;
  const auto store = [&](int64_t slot, const Trail& trail) {
    if (spec.slots > 0 && (slot >= spec.first_valid_slot || !framing_.indexed)) {
      expected.slots[slot] = trail;
    }
  };
  const bool logs = request.tokens <= spec.capacity;
  const bool spreads =
      call.token_slots && request.tokens > 0 && request.tokens <= call.token_slots.shape[1];
  const bool reads = spec.slots > 0 && !request.fresh;
  MixerStates now = reads ? *(trails_[request.slot].end() - 1 - request.rejected) : zeros();
  Trail trail;
  for (int64_t t = 0;; ++t) {
    if (logs) trail.push_back(now);
    for (size_t j = 0; j < request.checkpoint_slots.size(); ++j) {
      if (request.checkpoint_positions[j] != t) continue;
      if (spec.own_checkpoint_pools) expected.checkpoints[request.checkpoint_slots[j]] = now;
      if (!spec.own_checkpoint_pools) store(request.checkpoint_slots[j], {now});
    }
    if (t == request.tokens) break;
    const std::vector<double> row = call.by_parts(first_token + t, now);
    std::ranges::copy(row, expected.y.values.begin() + (first_token + t) * std::ssize(row));
    if (spreads && t < std::ssize(request.token_slots)) store(request.token_slots[t], {now});
  }
  if (!spreads) store(write_slot(request), logs ? trail : Trail{now});
}

void MixerServer::compare(const MixerOutcome& outcome, Expected& expected, bool commits) {
  expect_close("y", outcome.y, expected.y);
  for (int64_t at = 0; at < expected.y.size(); ++at) {
    ASSERT_TRUE(expected.y.values[at] != 0 || outcome.y.values[at] == 0) << "y " << at << where_;
  }
  const MixerMemory before = std::exchange<MixerMemory>(call, outcome);
  if (call.spec.slots == 0) return;
  const MixerStates actual = commits || !call.journal ? widened(call.pools) : committed();
  for (int64_t slot = 0; slot < call.spec.slots; ++slot) {
    const std::string name = concat("slot ", slot);
    if (expected.slots.contains(slot)) {
      trails_[slot] = std::move(expected.slots[slot]);
      expect_states(name, actual.slot(slot), trails_[slot].back());
      // A 16-bit pool rounds at every call by design, so each call is judged from what it read.
      if (error_limit(call.spec.state_dtype) > error_limit(DK_FLOAT32)) {
        trails_[slot].back() = actual.slot(slot);
      }
    } else {
      expect_kept(name, call.pools.state, before.pools.state, slot);
      expect_kept(name + "'s history", call.pools.conv_state, before.pools.conv_state, slot);
      expect_kept(name + "'s journal", call.journal, before.journal, slot);
    }
    if (expected.checkpoints.contains(slot)) {
      expect_states("checkpoint " + name, call.checkpoints.slot(slot), expected.checkpoints[slot]);
    } else {
      expect_kept("checkpoint " + name, call.checkpoints.state, before.checkpoints.state, slot);
      expect_kept("checkpoint " + name, call.checkpoints.conv_state, before.checkpoints.conv_state,
                  slot);
    }
  }
}

// A history holds inputs, so it is exact.
void MixerServer::expect_states(const std::string& what, const MixerStates& actual,
                                const MixerStates& expected) const {
  expect_close(what, actual.state, expected.state);
  EXPECT_EQ(bit_difference(actual.conv_state, expected.conv_state), "")
      << what << "'s history" << where_;
}

void MixerServer::expect_close(const std::string& what, const Tensor& actual,
                               const Tensor& expected) const {
  EXPECT_LE(relative_error(actual, expected),
            std::max(error_limit(call.spec.dtype), error_limit(call.spec.state_dtype)))
      << what << ": " << worst_difference(actual, expected) << where_;
}

void MixerServer::expect_kept(const std::string& what, const Tensor& after, const Tensor& before,
                              int64_t slot) const {
  if (!after) return;
  EXPECT_EQ(bit_difference(after.slice(0, slot, slot + 1), before.slice(0, slot, slot + 1)), "")
      << what << " changed" << where_;
}

MixerStates MixerServer::committed() const {
  MixerCall all = call;
  all.pools = widened(call.pools);
  all.read_slots = all.write_slots = all.fresh = all.rejected = Tensor();
  all.in_graph = false;
  const MixerOutcome outcome = all.commit({"mixer_commit", "reference", "reference"});
  EXPECT_EQ(outcome.status, DK_OK) << outcome.message << where_;
  return outcome.pools;
}

MixerStates MixerServer::zeros() const {
  const MixerCase& spec = call.spec;
  Integers shape = {1, spec.value_heads, spec.key_dim, spec.value_dim};
  if (spec.state_layout == DK_STATE_VK) std::swap(shape[2], shape[3]);
  return {Tensor(DK_FLOAT64, shape), Tensor(DK_FLOAT64, {1, spec.channels(), spec.columns})};
}

MixerCase MixerTest::fitted(MixerCase spec) const {
  if (kernel().name == "cuda_hopper_relay") {
    spec.key_dim = std::max<int64_t>(spec.key_dim, 72);
    spec.value_dim = (spec.value_dim + 7) / 8 * 8;
  } else if (kernel().name == "cuda_hopper_step") {
    spec.key_dim = spec.value_dim = 128;
    spec.gate_dtype = 0;
    spec.conv_bias = false;
  } else {
    return spec;
  }
  spec.columns = std::min<int64_t>(spec.columns - spec.width, 0) + 4;
  spec.width = 4;
  spec.dtype = DK_BFLOAT16;
  return spec;
}

void MixerTest::with_server(const MixerCase& spec, const Script& script) {
  if (on_gpu() && spec.dtype == DK_FLOAT64) return;
  const auto run = [&](const MixerCase& taken) {
    MixerServer server(taken, kernel());
    script(server);
    if (server.taken() > 0) count_as_checked();
  };
  MixerCase own = fitted(spec);
  run(own);
  // Groups that are too large for a cluster go to the build for large batches.
  if (kernel().name != "cuda_hopper_step" || small()) return;
  own.value_heads = 5 * own.key_heads;
  run(own);
}

void MixerTest::with_servers(MixerCase spec, const Script& script) {
  with_server(spec, script);
  spec.per_channel = true;
  spec.state_layout = DK_STATE_VK;
  spec.dtype = DK_BFLOAT16;
  with_server(spec, script);
}

}  // namespace dk::test
