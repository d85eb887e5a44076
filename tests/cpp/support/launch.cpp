#include "support/launch.h"

#include <cctype>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "deltakern/runtime.h"
#include "support/allocations.h"
#include "support/webgpu.h"

namespace dk::test {
namespace {

const dk_tensor* descriptor_of(const PlacedTensor* placed) {
  return placed != nullptr ? placed->descriptor() : nullptr;
}

}  // namespace

std::string KernelRow::label() const {
  std::string text = op + "_" + (name.find(backend) == std::string::npos ? backend + "_" : "");
  for (const char letter : name) text += std::isalnum(letter) != 0 ? letter : '_';
  return text;
}

std::ostream& operator<<(std::ostream& out, const KernelRow& kernel) { return out << kernel.name; }

std::vector<KernelRow> kernel_rows(const std::string& op, const std::string& backend) {
  std::vector<KernelRow> rows;
  why_no_webgpu();  // Starts it, if it is to be tested.
  for (size_t i = 0; i < dk_kernel_count(); ++i) {
    dk_kernel_info info = {.struct_size = sizeof(info)};
    if (dk_get_kernel_info(i, &info) != DK_OK) throw std::runtime_error(dk_last_error());
    const std::string name = info.op;
    const bool wanted = op.empty() ? name == "delta_rule" || name == "delta_rule_backward" ||
                                         name.starts_with("causal_conv") ||
                                         name.starts_with("linear_attention")
                                   : op == name;
    if (!wanted || (!backend.empty() && backend != info.backend)) continue;
    KernelRow row{info.op, info.name, info.backend,
                  info.unavailable != nullptr ? info.unavailable : ""};
    if (row.backend == "cuda") row.device.type = DK_DEVICE_CUDA;
    if (row.backend == "webgpu") {
      row.device = {DK_DEVICE_WEBGPU, webgpu_adapter()};
      if (!why_no_webgpu().empty()) row.unavailable = why_no_webgpu();
    }
    rows.push_back(row);
  }
  return rows;
}

Outcome Outcome::before(const Call& call) {
  return {.output = call.output,
          .final_state = call.in_place ? call.initial_state : call.final_state,
          .gradients = call.gradients};
}

Outcome Outcome::take(int axis, const Integers& indices) const {
  Outcome part = {.output = output.take(axis, indices), .final_state = final_state};
  for (const Gradient& each : gradients) {
    if (each.per_token) part.gradients.push_back({each.name, each.tensor.take(axis, indices)});
  }
  return part;
}

Outcome Outcome::of_sequence(int64_t n, int axis, int64_t begin, int64_t end) const {
  Integers indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  Outcome part = take(axis, indices);
  part.final_state = final_state.take(0, {n});
  return part;
}

const Tensor& Outcome::gradient(const std::string& name) const {
  for (const Gradient& each : gradients) {
    if (name == each.name) return each.tensor;
  }
  throw std::runtime_error("the call has no " + name);
}

Launch::Launch(const Call& call, KernelRow kernel, bool widen)
    : call_(call),
      kernel_(std::move(kernel)),
      widen_(widen),
      error_flag_(kernel_.device, sizeof(int32_t)) {
  output_ = place("output", call.output);
  initial_state_ = place("initial_state", call.initial_state);
  final_state_ = call.in_place ? initial_state_ : place("final_state", call.final_state);
  for (const Gradient& each : call.gradients) gradients_.push_back(place(each.name, each.tensor));
  entry_ = call.bind(*this);
  options_ = {.struct_size = sizeof(dk_call),
              .backend = kernel_.backend.c_str(),
              .kernel = kernel_.name.c_str(),
              .error_flag = reinterpret_cast<int32_t*>(error_flag_.data()),
              .flags = call.flags};

  dk_plan plan = {.struct_size = sizeof(plan)};
  outcome_.status = entry_(&options_, &plan);
  if (outcome_.status != DK_OK) outcome_.message = dk_last_error();
  if (outcome_.status == DK_ERROR_UNSUPPORTED) return;
  workspace_.emplace(kernel_.device, plan.workspace_bytes);
  options_.workspace = workspace_->data();
  options_.workspace_bytes = workspace_->size();
  upload();
}

PlacedTensor* Launch::place(const char* name, const Tensor& tensor) {
  if (!tensor) return nullptr;
  const bool floating = is_floating(tensor.dtype);
  const Tensor& source = widen_ && floating ? widened_.emplace_back(tensor.as(DK_FLOAT64)) : tensor;
  PlacedTensor& placed = arguments_.emplace_back(name, source, kernel_.device).placed;
  // Planning reads index tensors on the host. The rest waits until the kernel has accepted.
  if (!floating && kernel_.device.type == DK_DEVICE_CPU) placed.upload(source);
  return &placed;
}

const dk_tensor* Launch::input(const char* name, const Tensor& tensor) {
  return descriptor_of(place(name, tensor));
}

const dk_tensor* Launch::output() { return descriptor_of(output_); }
const dk_tensor* Launch::initial_state() { return descriptor_of(initial_state_); }
const dk_tensor* Launch::final_state() { return descriptor_of(final_state_); }

const dk_tensor* Launch::gradient(const std::string& name) {
  for (size_t i = 0; i < gradients_.size(); ++i) {
    if (name == call_.gradients[i].name) return descriptor_of(gradients_[i]);
  }
  return nullptr;
}

const dk_slots* Launch::slots() {
  if (!call_.read_slots && !call_.write_slots && !call_.fresh) return nullptr;
  slots_ = {.struct_size = sizeof(dk_slots),
            .read = input("read slots", call_.read_slots),
            .write = input("write slots", call_.write_slots),
            .fresh = input("fresh", call_.fresh),
            .first_valid = call_.first_valid_slot};
  return &slots_;
}

std::string Launch::backend_refusal() const {
  dk_call any_kernel = options_;
  any_kernel.kernel = nullptr;
  dk_plan plan = {.struct_size = sizeof(plan)};
  const dk_status status = entry_(&any_kernel, &plan);
  if (status == DK_ERROR_FALLBACK) return {};  // Strict mode: a slow kernel does take it.
  return status == DK_OK ? "" : dk_last_error();
}

void Launch::upload() {
  for (Argument& argument : arguments_) argument.placed.upload(*argument.tensor);
  int32_t zero = 0;
  error_flag_.copy(Memory::Direction::kUpload, &zero, 0, sizeof(zero));
  workspace_->poison();
  synchronize(kernel_.device);  // A side stream does not wait for these copies.
}

dk_status Launch::start(void* stream) {
  options_.stream = stream;
  outcome_.status = in_library([&] { return entry_(&options_, nullptr); });
  outcome_.message = outcome_.status == DK_OK ? "" : dk_last_error();
  return outcome_.status;
}

Outcome Launch::finish() {
  synchronize(kernel_.device);
  Outcome outcome = outcome_;
  if (output_ != nullptr) outcome.output = output_->download();
  if (final_state_ != nullptr) outcome.final_state = final_state_->download();
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const Gradient& asked = call_.gradients[i];
    outcome.gradients.push_back({asked.name, gradients_[i]->download(), asked.per_token});
  }
  error_flag_.copy(Memory::Direction::kDownload, &outcome.error_flag, 0, sizeof(int32_t));
  for (const Argument& argument : arguments_) {
    if (argument.placed.has_stray_writes()) outcome.stray_writes.append(" ").append(argument.name);
  }
  return outcome;
}

Outcome Launch::run() {
  if (outcome_.status == DK_ERROR_UNSUPPORTED) return outcome_;
  start();
  return finish();
}

Outcome reference_of(const Call& call, const std::string& op) {
  Outcome outcome = Launch(call, {op, "reference", "reference"}, /*widen=*/true).run();
  if (outcome.status != DK_OK) {
    throw std::runtime_error("the reference refused " + call.description + ": " + outcome.message);
  }
  return outcome;
}

}  // namespace dk::test
