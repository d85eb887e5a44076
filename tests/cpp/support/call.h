// What the calls of every op share: sequences, states, one output per token, and further gradients.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/random.h"
#include "support/tensor.h"

namespace dk::test {

enum class States { kNone, kInitial, kFinal, kSeparate, kInPlace };

// The sequences of a case and their slots. An empty list means that the argument is absent.
struct Batch {
  int64_t rows = 1;  // B
  int64_t tokens = 70;
  Integers cu_seqlens;
  States states = States::kSeparate;
  int64_t slots = 0;  // The size of the state pools. 0: one slot per sequence.
  Integers read_slots;
  Integers write_slots;
  Integers fresh;
  int64_t first_valid_slot = 0;
  dk_dtype index_dtype = DK_INT32;
  dk_dtype fresh_dtype = DK_BOOL;

  static Batch packed(const Integers& lengths);

  [[nodiscard]] int64_t sequence_count() const;
  [[nodiscard]] std::string describe() const;
};

// An output of a backward pass, beside Call::output and Call::final_state.
struct Gradient {
  const char* name;
  Tensor tensor;
  bool per_token = true;  // Indexed [batch, token, ...]. Otherwise it is a sum over all tokens.
};

// Gives a call's tensors their place in memory. Each returns nullptr for an absent argument.
class Placer {
 public:
  virtual ~Placer() = default;
  virtual const dk_tensor* input(const char* name, const Tensor& tensor) = 0;
  virtual const dk_tensor* output() = 0;
  virtual const dk_tensor* initial_state() = 0;
  virtual const dk_tensor* final_state() = 0;
  virtual const dk_tensor* gradient(const std::string& name) = 0;
  virtual const dk_slots* slots() = 0;
};

// Plans the call if given a plan, and otherwise runs it.
using Entry = std::function<dk_status(const dk_call*, dk_plan*)>;

// The arguments of one call. Running it changes nothing here, so a test may edit it and run again.
class Call {
 public:
  virtual ~Call();

  [[nodiscard]] virtual std::unique_ptr<Call> clone() const = 0;
  [[nodiscard]] virtual Entry bind(Placer& placer) const = 0;
  // The inputs indexed [batch, token, ...], absent ones included.
  virtual std::vector<Tensor*> token_inputs() = 0;
  // `output`, and the gradients that are indexed like it.
  std::vector<Tensor*> token_outputs();

  // The call with these indices of its batch (axis 0) or token (axis 1) axis, and the same states.
  [[nodiscard]] std::unique_ptr<Call> take(int axis, const Integers& indices) const;
  [[nodiscard]] std::unique_ptr<Call> slice(int axis, int64_t begin, int64_t end) const;

  std::string description;
  dk_dtype dtype = 0;  // Of the activations.
  Tensor cu_seqlens, read_slots, write_slots, fresh;
  int64_t first_valid_slot = 0;
  Tensor initial_state;
  Tensor output, final_state;  // What they hold before the call: NaN.
  bool in_place = false;       // `initial_state` is the final state too.
  uint64_t flags = 0;

  // In a backward pass, `output` is the gradient of the input that has the output's shape, and
  // `final_state` is the gradient of the initial state, with one row per sequence.
  bool backward = false;
  Tensor grad_output;  // One of token_inputs().
  Tensor grad_final_state;
  std::vector<Gradient> gradients;  // What they hold before the call: NaN.
  // For inputs at which true gradients vanish: each error is taken relative to at least this
  // fraction of the norm of `output`.
  double vanishing = 0;

 protected:
  Call();
  Call(const Call&);

  // Sets the index tensors and the states, given the shapes of one slot of each.
  void set_batch(const Batch& batch, dk_dtype state_dtype, Integers initial_shape,
                 Integers final_shape, Random& random);

  // Turns a forward call into its backward pass, with random gradients of its results.
  void reverse(const Batch& batch, Random& random);
  // Asks for the gradient of `input`, if that is present, in its dtype.
  void add_gradient(const char* name, const Tensor& input, bool per_token = true);
};

}  // namespace dk::test
