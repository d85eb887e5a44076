// Runs a call on one named kernel through the C ABI.
#pragma once

#include <list>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "support/call.h"
#include "support/placed_tensor.h"

namespace dk::test {

// A row of the library's kernel tables.
struct KernelRow {
  std::string op;
  std::string name;
  std::string backend;
  std::string unavailable;  // Empty if this machine can run it.
  dk_device device = {};

  // The op, the back end and the name, as an identifier.
  [[nodiscard]] std::string label() const;
};

std::ostream& operator<<(std::ostream& out, const KernelRow& kernel);

// The kernels of `op`, or, if that is empty, of every op that has states and an output per token.
// An empty `backend` is any.
std::vector<KernelRow> kernel_rows(const std::string& op, const std::string& backend = {});

struct Outcome {
  dk_status status = DK_OK;
  std::string message;
  Tensor output;
  Tensor final_state;
  std::vector<Gradient> gradients;
  int32_t error_flag = 0;
  std::string stray_writes;  // The inputs that changed, and the outputs whose gaps did.

  // What the call's outputs hold before it runs.
  static Outcome before(const Call& call);
  // The results per token at these indices of their batch (0) or token (1) axis, and every state.
  [[nodiscard]] Outcome take(int axis, const Integers& indices) const;
  // The same for the indices [begin, end), with the state of sequence `n` alone.
  [[nodiscard]] Outcome of_sequence(int64_t n, int axis, int64_t begin, int64_t end) const;
  // Throws if the call has no such gradient.
  [[nodiscard]] const Tensor& gradient(const std::string& name) const;
};

// A call's tensors and workspace on a kernel's device. `call` must outlive it.
class Launch : private Placer {
 public:
  // `widen` passes every floating tensor as dense float64.
  Launch(const Call& call, KernelRow kernel, bool widen = false);

  // The kernel's answer. If it accepts, the memory is ready for start().
  [[nodiscard]] dk_status status() const { return outcome_.status; }
  [[nodiscard]] const std::string& message() const { return outcome_.message; }
  // Why no kernel of this back end takes the call; empty if one does.
  [[nodiscard]] std::string backend_refusal() const;

  // Writes the call's present values to the device again, and poisons the workspace.
  void upload();
  dk_status start(void* stream = nullptr);
  // Waits for the device and reads the results.
  Outcome finish();
  // Both of those, if the kernel accepts.
  Outcome run();

 private:
  struct Argument {
    const char* name;
    const Tensor* tensor;
    PlacedTensor placed;

    Argument(const char* label, const Tensor& source, dk_device device)
        : name(label), tensor(&source), placed(source, device) {}
  };

  const dk_tensor* input(const char* name, const Tensor& tensor) override;
  const dk_tensor* output() override;
  const dk_tensor* initial_state() override;
  const dk_tensor* final_state() override;
  const dk_tensor* gradient(const std::string& name) override;
  const dk_slots* slots() override;
  PlacedTensor* place(const char* name, const Tensor& tensor);

  const Call& call_;
  KernelRow kernel_;
  bool widen_;
  std::list<Tensor> widened_;
  std::list<Argument> arguments_;
  PlacedTensor* output_ = nullptr;
  PlacedTensor* initial_state_ = nullptr;
  PlacedTensor* final_state_ = nullptr;
  std::vector<PlacedTensor*> gradients_;
  dk_slots slots_ = {};
  Memory error_flag_;
  std::optional<Memory> workspace_;
  dk_call options_ = {};
  Entry entry_;
  Outcome outcome_;
};

// The float64 reference on the call's rounded inputs, with unrounded results. Throws on an error.
Outcome reference_of(const Call& call, const std::string& op);

}  // namespace dk::test
