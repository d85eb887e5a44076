#include "trial.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace dk::fuzz {
namespace {

constexpr size_t kLargestWorkspace = size_t{32} << 20U;

// Relative to 1 + the largest element. This finds a wrong index or a missing term: accuracy is for
// the conformance tests, whose inputs no fuzzer picks.
double limit_of(dk_dtype dtype) {
  if (dtype == DK_BFLOAT16) return 4e-2;
  if (dtype == DK_FLOAT16) return 5e-3;
  return dtype == DK_FLOAT32 ? 2e-4 : dtype == DK_FLOAT64 ? 1e-10 : 0;
}

void compare(const Tensor& output, const std::vector<double>& values, dk_dtype inputs) {
  const std::vector<double> reference = values_of(output.view);
  double largest = 0;
  for (const double value : reference) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  const double own = limit_of(output.view.dtype);
  const double limit = own == 0 ? 0 : std::max(own, limit_of(inputs)) * (1 + largest);
  for (size_t i = 0; i < values.size(); ++i) {
    // An fp16 sum may round to infinity on one side alone.
    if (output.view.dtype == DK_FLOAT16 && std::abs(reference[i]) > 60000) continue;
    if (values[i] == reference[i] || std::abs(values[i] - reference[i]) <= limit) continue;
    std::fprintf(stderr, "element %zu of %zu is %.17g, and %.17g in the reference\n", i,
                 values.size(), values[i], reference[i]);
    expect(false, "a kernel agrees with the reference, and leaves no NaN");
  }
}

}  // namespace

void expect(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "Broken promise: %s\nLast error: %s\n", promise, dk_last_error());
  std::abort();
}

dk_status checked(const std::function<dk_status()>& call) {
  dk_set_num_threads(-1);  // Replaces the message of any earlier call.
  const dk_status status = call();
  if (status == DK_OK) return status;
  expect(status >= DK_ERROR_SHAPE && status < DK_ERROR_INTERNAL, "no internal error");
  const std::string_view message = dk_last_error();
  expect(message.find(": ") != message.npos && !message.starts_with("set_num_threads"),
         "a refusal has a message");
  return status;
}

const std::vector<dk_kernel_info>& host_kernels() {
  static const std::vector<dk_kernel_info> kKernels = [] {
    std::vector<dk_kernel_info> all(dk_kernel_count(), {sizeof(dk_kernel_info)});
    for (size_t i = 0; i < all.size(); ++i) dk_get_kernel_info(i, &all[i]);
    std::erase_if(all, [](const dk_kernel_info& info) {
      const std::string_view backend = info.backend;
      return info.unavailable != nullptr || (backend != "cpu" && backend != "reference");
    });
    return all;
  }();
  return kKernels;
}

std::vector<const char*> host_kernels(const char* op) {
  std::vector<const char*> names;
  for (const dk_kernel_info& info : host_kernels()) {
    if (op != nullptr && std::strcmp(info.op, op) == 0) names.push_back(info.name);
  }
  return names;
}

dk_thread_pool serial_pool(int64_t threads) {
  return {sizeof(dk_thread_pool), nullptr, threads,
          [](void* /*self*/, int64_t count, void (*task)(void*, int64_t), void* data) {
            while (count-- > 0) task(data, count);
          }};
}

Trial::Trial(Scene& scene) : scene_(scene), memory_(scene) {
  const Subject& subject = scene.subject;
  if (!(subject.plan && !subject.prepare ? memory_.plannable() : memory_.complete())) return;
  initial_ = memory_.save();
  if (subject.prepare) {
    const dk_status status = checked(subject.prepare);
    expect(memory_.save() == initial_, "making an object leaves its inputs alone");
    expect(status == DK_OK || !scene.valid, "valid objects are made");
    if (status != DK_OK) return;
    if (subject.state) memory_.adopt(*subject.state);
    initial_ = memory_.save();
  }
  ready_ = true;
}

dk_status Trial::plan(const dk_call& call, dk_plan& plan) const {
  memory_.restore(initial_);
  const dk_status status = checked([&] { return scene_.subject.plan(&call, &plan); });
  expect(memory_.save() == initial_, "a plan writes no tensor");
  if (status != DK_OK) return status;
  expect(plan.kernel != nullptr && plan.declined != nullptr, "a plan is filled in");
  expect(call.kernel == nullptr || std::strcmp(call.kernel, plan.kernel) == 0,
         "a plan has the kernel that was named");
  return status;
}

dk_status Trial::run(dk_call call, size_t workspace_bytes, size_t misalignment) const {
  memory_.restore(initial_);
  void* block = nullptr;
  if (workspace_bytes > 0) {
    expect(posix_memalign(&block, DK_WORKSPACE_ALIGNMENT, misalignment + workspace_bytes) == 0,
           "the test has memory for a workspace");
    call.workspace = std::memset(static_cast<char*>(block) + misalignment, 0xff, workspace_bytes);
    call.workspace_bytes = workspace_bytes;
  }
  const dk_status status = checked([&] { return scene_.subject.run(&call); });
  std::free(block);
  if (status == DK_OK) {
    expect(memory_.only_outputs_differ(initial_), "inputs and gaps keep their bits");
  } else {
    expect(memory_.save() == initial_, "a refused call writes nothing");
  }
  return status;
}

std::optional<dk_status> Trial::plan_and_run(const dk_call& call) const {
  dk_plan planned = {sizeof(planned)};
  const dk_status status = plan(call, planned);
  if (status == DK_OK && (!runnable() || planned.workspace_bytes > kLargestWorkspace)) return {};
  expect(run(call, planned.workspace_bytes) == status, "a call ends as its plan does");
  return status;
}

void Trial::compare_with_reference() const {
  std::vector<std::vector<double>> results;
  for (const Tensor& output : memory_.outputs()) results.push_back(values_of(output.view));
  const dk_thread_pool pool = serial_pool(1);
  const auto status =
      plan_and_run({.struct_size = sizeof(dk_call), .backend = "reference", .thread_pool = &pool});
  if (!status) return;
  expect(status == DK_OK, "the reference takes what another kernel does");
  for (size_t i = 0; i < results.size(); ++i) {
    if (memory_.outputs()[i].compared) compare(memory_.outputs()[i], results[i], scene_.dtype);
  }
}

}  // namespace dk::fuzz
