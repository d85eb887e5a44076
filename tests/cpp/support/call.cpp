#include "support/call.h"

#include <cmath>
#include <numeric>

#include "core/error.h"

namespace dk::test {

Batch Batch::packed(const Integers& lengths) {
  Batch batch{.cu_seqlens = {0}};
  for (const int64_t length : lengths) batch.cu_seqlens.push_back(batch.cu_seqlens.back() + length);
  batch.tokens = batch.cu_seqlens.back();
  return batch;
}

int64_t Batch::sequence_count() const {
  return cu_seqlens.empty() ? rows : static_cast<int64_t>(cu_seqlens.size()) - 1;
}

std::string Batch::describe() const {
  constexpr const char* kStates[] = {"none", "initial", "final", "separate", "in place"};
  std::string text = concat("B=", rows, " T=", tokens, " states=");
  text += kStates[static_cast<int>(states)];
  const auto add = [&](const char* name, const Integers& list, dk_dtype type) {
    if (!list.empty()) text += concat(" ", name, "=", name_of_dtype(type), text_of(list));
  };
  add("cu_seqlens", cu_seqlens, index_dtype);
  add("read", read_slots, index_dtype);
  add("write", write_slots, index_dtype);
  add("fresh", fresh, fresh_dtype);
  if (slots != 0) text += concat(" slots=", slots, " first_valid=", first_valid_slot);
  return text;
}

Call::Call() = default;
Call::Call(const Call&) = default;
Call::~Call() = default;

std::vector<Tensor*> Call::token_outputs() {
  std::vector<Tensor*> tensors = {&output};
  for (Gradient& gradient : gradients) {
    if (gradient.per_token) tensors.push_back(&gradient.tensor);
  }
  return tensors;
}

std::unique_ptr<Call> Call::take(int axis, const Integers& indices) const {
  std::unique_ptr<Call> part = clone();
  std::vector<Tensor*> tensors = part->token_inputs();
  for (Tensor* tensor : part->token_outputs()) tensors.push_back(tensor);
  for (Tensor* tensor : tensors) {
    // Kernels differ in the layouts that they take, so a channel-first tensor stays one.
    const bool channel_first =
        tensor->rank() > 2 && tensor->strides[1] == 1 && tensor->strides.back() > 1;
    *tensor = tensor->take(axis, indices);
    if (channel_first) tensor->lay_out(Layout::kChannelFirst);
  }
  part->description += concat("; indices ", text_of(indices), " of axis ", axis);
  return part;
}

std::unique_ptr<Call> Call::slice(int axis, int64_t begin, int64_t end) const {
  Integers indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  return take(axis, indices);
}

void Call::set_batch(const Batch& batch, dk_dtype state_dtype, Integers initial_shape,
                     Integers final_shape, Random& random) {
  cu_seqlens = Tensor::of(batch.index_dtype, batch.cu_seqlens);
  read_slots = Tensor::of(batch.index_dtype, batch.read_slots);
  write_slots = Tensor::of(batch.index_dtype, batch.write_slots);
  fresh = Tensor::of(batch.fresh_dtype, batch.fresh);
  first_valid_slot = batch.first_valid_slot;
  in_place = batch.states == States::kInPlace;

  const int64_t slots = batch.slots != 0 ? batch.slots : batch.sequence_count();
  if (batch.states != States::kNone && batch.states != States::kFinal) {
    initial_shape.insert(initial_shape.begin(), slots);
    initial_state = Tensor(state_dtype, initial_shape);
    initial_state.generate([&](int64_t) { return 0.5 * random.normal(); });
  }
  if (batch.states == States::kFinal || batch.states == States::kSeparate) {
    final_shape.insert(final_shape.begin(), slots);
    final_state = Tensor(state_dtype, final_shape, NAN);
  }
}

void Call::reverse(const Batch& batch, Random& random) {
  const auto like = [&](const Tensor& pool) {
    Integers shape = pool.shape;
    shape[0] = batch.sequence_count();
    return Tensor(pool.dtype, shape, NAN);
  };
  backward = true;
  if (output) grad_output = Tensor(output.dtype, output.shape);
  grad_output.generate([&](int64_t) { return random.normal(); });
  if (final_state || in_place) grad_final_state = like(in_place ? initial_state : final_state);
  // Of about the size that the tokens add to it.
  grad_final_state.generate([&](int64_t) { return 0.1 * random.normal(); });
  if (initial_state || final_state) final_state = like(initial_state ? initial_state : final_state);
  in_place = false;
}

void Call::add_gradient(const char* name, const Tensor& input, bool per_token) {
  if (input) gradients.push_back({name, Tensor(input.dtype, input.shape, NAN), per_token});
}

}  // namespace dk::test
