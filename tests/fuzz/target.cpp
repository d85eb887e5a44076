#include "target.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "recipes.h"
#include "trial.h"

namespace dk::fuzz {
namespace {

Tally counts;

void print(const Scene& scene, const dk_call& call) {
  std::fprintf(stderr, "%s, kernel %s, flags %" PRIu64 ", %s\n", scene.subject.op,
               call.kernel != nullptr ? call.kernel : "auto", call.flags,
               scene.valid ? "valid" : "mutated or huge");
  for (const Tensor& tensor : scene.tensors) {
    if (!tensor.present()) continue;
    const dk_tensor& view = tensor.view;
    std::fprintf(stderr, "  %s dtype %d, sizes:strides", tensor.written ? "out" : "in ",
                 view.dtype);
    for (int axis = 0; axis < view.ndim && axis < DK_MAX_DIMS; ++axis) {
      std::fprintf(stderr, " %" PRId64 ":%" PRId64, view.shape[axis], view.strides[axis]);
    }
    std::fputs(tensor.host != nullptr ? ", in another's memory\n" : "\n", stderr);
  }
}

// A call's options, which mutations can reach like its arguments.
dk_call& make_call(Scene& scene) {
  Choices& choose = scene.choose;
  auto& pool = scene.make<dk_thread_pool>();
  pool = serial_pool(0);
  scene.option(pool.threads, choose.among({1, 2, 3, 8, 64}));
  // The trial copies the call, so its size stays this version's.
  auto& call = scene.make<dk_call>();
  scene.structs.back()[0] = sizeof(call);
  scene.link(call.thread_pool, pool);
  scene.option(call.flags, choose.one_in(6) ? DK_CALL_INVARIANT : 0);
  const std::vector<const char*> kernels = host_kernels(scene.subject.op);
  if (!kernels.empty() && !choose.one_in(4)) call.kernel = choose.item_of(kernels);
  scene.toggles.emplace_back([&] {
    (choose.flag() ? call.kernel : call.backend) = choose.among({"", "CPU", "cuda", "reference"});
  });
  return call;
}

void check_workspace_faults(const Scene& scene, const Trial& trial, const dk_call& call) {
  dk_plan plan = {sizeof(plan)};
  trial.plan(call, plan);
  const size_t bytes = plan.workspace_bytes;
  if (bytes <= 1) return;
  expect(trial.run(call, bytes - 1) == DK_ERROR_WORKSPACE &&
             trial.run(call, bytes, 64) == DK_ERROR_WORKSPACE,
         "a short or misaligned workspace is refused");
  expect(trial.run(call, 0) == (scene.subject.state ? DK_OK : DK_ERROR_WORKSPACE),
         "only a state lends a workspace");
}

void check_other_thread_count(const Trial& trial, dk_call call) {
  const Snapshot first = trial.result();
  const dk_thread_pool pool = serial_pool(5);
  call.thread_pool = &pool;
  if (!trial.plan_and_run(call)) return;
  expect(trial.result() == first, "the thread count does not change a bit");
}

void check_scene(Scene& scene, const dk_call& call) {
  const Trial trial(scene);
  if (!trial.ready()) return;
  const std::optional<dk_status> status =
      scene.subject.plan ? trial.plan_and_run(call) : trial.run(call, 0);
  ++(!status ? counts.only_planned : *status == DK_OK ? counts.ran : counts.refused);
  if (!status) return;
  const bool declined = call.kernel != nullptr && status == DK_ERROR_UNSUPPORTED;
  expect(status == DK_OK || declined || !scene.valid, "a valid call is accepted");
  if (status != DK_OK || !scene.subject.plan) return;
  if (scene.tame) {
    if (scene.choose.one_in(4)) check_other_thread_count(trial, call);
    trial.compare_with_reference();
    ++counts.compared;
    dk_plan plan = {sizeof(plan)};
    trial.plan(call, plan);
    ++counts.compared_by_kernel[std::string(scene.subject.op) + "/" + plan.kernel];
  }
  if (scene.choose.one_in(8)) check_workspace_faults(scene, trial, call);
}

void run_input(Choices choose) {
  const size_t recipe = choose.below(kRecipes.size() + 1);
  if (recipe == kRecipes.size()) {
    ++counts.checkpoints;
    return load_checkpoint(choose);
  }
  const int mutations = choose.among({0, 0, 0, 0, 1, 1, 2, 3});
  Scene scene(choose);
  kRecipes[recipe](scene);
  const dk_call& call = make_call(scene);
  for (int i = 0; i < mutations; ++i) mutate(scene);
  static const bool kVerbose = std::getenv("DELTAKERN_FUZZ_VERBOSE") != nullptr;
  if (kVerbose) print(scene, call);
  // A longer struct would be read past the trial's copy.
  if (call.struct_size <= sizeof(call) || call.struct_size > 4096) check_scene(scene, call);
}

}  // namespace

const Tally& tally() { return counts; }

}  // namespace dk::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  dk_set_num_threads(1);
  dk_set_warning_handler([](void* /*self*/, const char* /*message*/) {}, nullptr);
  dk::fuzz::run_input(dk::fuzz::Choices({data, size}));
  return 0;
}
