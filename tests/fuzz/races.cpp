// For ThreadSanitizer: threads run the fuzzer's valid calls, while others change every setting.
//
//     deltakern_races [CALLS_PER_THREAD]
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>

#include "recipes.h"
#include "trial.h"

namespace dk::fuzz {
namespace {

constexpr int kCallers = 4;
constexpr int64_t kPoolThreads = 3;
constexpr std::array kOutsideOps = {"superposition", "block_topk", "linear_attention", "mixer"};

// Relaxed, so that it orders nothing and hides no race.
class Counter {
 public:
  void add() { count_.fetch_add(1, std::memory_order_relaxed); }
  [[nodiscard]] int64_t get() const { return count_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> count_ = 0;
};

Counter compared;
Counter pool_jobs;
Counter warnings;
Counter registered;
Counter released;
Counter outside_runs;
Counter callers_done;

// Neighbouring tasks run on threads that never meet, so a race between them shows on every run.
void run_on_new_threads(void* /*self*/, int64_t count, void (*task)(void*, int64_t), void* data) {
  pool_jobs.add();
  const auto work = [=](int64_t first) {
    for (int64_t i = first; i < count; i += kPoolThreads) task(data, i);
  };
  std::vector<std::jthread> threads;
  for (int64_t first = 1; first < kPoolThreads; ++first) threads.emplace_back(work, first);
  work(0);
}

constexpr dk_thread_pool kPool = {sizeof(kPool), nullptr, kPoolThreads, run_on_new_threads};

// A setting may change between a plan and its call, so some refusals are in order.
void run_and_compare(const Trial& trial, const dk_call& call) {
  dk_plan plan = {sizeof(plan)};
  dk_status status = trial.plan(call, plan);
  if (status == DK_OK) status = trial.run(call, plan.workspace_bytes);
  if (status == DK_OK) {
    trial.compare_with_reference();
    return compared.add();
  }
  expect(status == DK_ERROR_FALLBACK || status == DK_ERROR_WORKSPACE || status == DK_ERROR_LAUNCH ||
             (status == DK_ERROR_UNSUPPORTED && call.kernel != nullptr),
         "only a change of settings refuses a valid call");
}

// Only such calls have more tasks than threads, which then take over each other's work.
bool is_large(const Scene& scene) {
  return std::ranges::any_of(scene.tensors, [](const Tensor& tensor) {
    int64_t elements = tensor.present() ? 1 : 0;
    for (const int64_t size : tensor.shape()) elements *= size;
    return elements >= 1 << 16;
  });
}

// The first scene from `seed` on that is valid and tame, and within `tries` also large.
struct TameScene {
  TameScene(void (*recipe)(Scene&), uint64_t seed, int tries = 0) {
    do {
      bytes = seeded_input(seed++);
      choose.emplace(bytes);
      recipe(scene.emplace(*choose));
    } while (!scene->valid || !scene->tame || (tries-- > 0 && !is_large(*scene)));
  }

  std::vector<uint8_t> bytes;
  std::optional<Choices> choose;
  std::optional<Scene> scene;
};

void call_ops(int64_t caller, int64_t calls, const std::shared_ptr<dk_layer>& layer) {
  TameScene own_state(layer_forward, 0);
  const Trial on_shared_layer(*own_state.scene);
  own_state.scene->subject.layer = layer;
  for (int64_t i = 0; i < calls; ++i) {
    if (i % 8 == 0) run_and_compare(on_shared_layer, {sizeof(dk_call)});
    const int tries = i / kRecipes.size() % 4 == 3 ? 400 : 0;
    TameScene tame(kRecipes[i % kRecipes.size()], (i * kCallers + caller) * 1024, tries);
    Scene& scene = *tame.scene;
    const Trial trial(scene);
    if (!trial.ready() || !trial.runnable()) continue;
    dk_call call = {.struct_size = sizeof(call), .thread_pool = caller % 2 == 0 ? &kPool : nullptr};
    if (!scene.subject.plan) {
      expect(trial.run(call, 0) == DK_OK, "a valid call is accepted");
      continue;
    }
    const std::vector<const char*> kernels = host_kernels(scene.subject.op);
    if (scene.choose.flag()) call.kernel = scene.choose.item_of(kernels);
    run_and_compare(trial, call);
  }
  callers_done.add();
}

void change_settings(Choices& choose) {
  dk_set_num_threads(choose.among({3, 0, 1, 5}));
  dk_set_backend(choose.among<const char*>({"auto", "cpu", nullptr, "reference"}));
  dk_set_strict(choose.among({0, 0, -1, 1}));
  dk_set_profiling(choose.below(2));
  const auto count = [](void* self, const char* /*message*/) {
    static_cast<Counter*>(self)->add();
  };
  dk_set_warning_handler(count, &warnings);
  dk_reset_fallbacks();
  if (choose.one_in(4)) dk_reset_counters();
}

// One kernel calls back into the library, and one fails to launch. Each reads what `release` frees.
void swap_outside_kernels(Choices& choose) {
  const auto delegate = [](void* self, const void* args, const dk_call* call, const char**) {
    outside_runs.add();
    dk_call named = *call;
    named.backend = nullptr;
    named.kernel = static_cast<std::string*>(self)->c_str();
    return dk_superposition(static_cast<const dk_superposition_args*>(args), &named);
  };
  const auto fail = [](void* self, const void*, const dk_call*, const char** message) -> dk_status {
    outside_runs.add();
    *message = static_cast<std::string*>(self)->c_str();
    return DK_ERROR_LAUNCH;
  };
  const char* op = choose.item_of(kOutsideOps);
  if (choose.one_in(3)) {
    dk_unregister_kernel(op, "outside");
    return;
  }
  dk_kernel kernel = {sizeof(kernel), op, "outside", "cpu", new std::string("reference")};
  kernel.run = std::strcmp(op, "superposition") == 0 ? +delegate : +fail;
  kernel.release = [](void* self) {
    delete static_cast<std::string*>(self);
    released.add();
  };
  if (dk_register_kernel(&kernel) == DK_OK) return registered.add();
  delete static_cast<std::string*>(kernel.self);  // The name is taken.
}

void read_info(Choices& choose) {
  dk_kernel_info kernel = {sizeof(kernel)};
  // The last index may be gone by now.
  if (dk_get_kernel_info(choose.below(dk_kernel_count()), &kernel) == DK_OK) {
    expect(std::strlen(kernel.name) > 0 && (!kernel.unavailable || *kernel.unavailable != '\0'),
           "a kernel's texts can be read");
  }
  dk_backend_info backend = {sizeof(backend)};
  const char* name = nullptr;
  expect(dk_get_backend_info(choose.below(dk_backend_count()), &backend) == DK_OK &&
             std::strlen(backend.reason) > 0 && dk_get_backend(&name) == DK_OK &&
             dk_get_num_threads() >= 1 && dk_get_strict() >= 0 && dk_get_profiling() >= 0,
         "the settings can be read");
}

void meddle(uint64_t seed) {
  while (callers_done.get() < kCallers) {
    const std::vector<uint8_t> bytes = seeded_input(seed += 2);
    Choices choose(bytes);
    choose.among({change_settings, swap_outside_kernels, read_info})(choose);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void run(int64_t calls) {
  host_kernels();  // Lists the built-in ones before others come.
  dk_set_warning_handler([](void* /*self*/, const char* /*message*/) { warnings.add(); }, nullptr);
  TameScene first(layer_forward, 0);
  const Trial maker(*first.scene);
  {
    std::vector<std::jthread> threads;
    threads.reserve(kCallers + 2);
    for (int i = 0; i < kCallers; ++i) {
      threads.emplace_back(call_ops, i, calls, first.scene->subject.layer);
    }
    for (int i = 0; i < 2; ++i) threads.emplace_back(meddle, i);
  }
  for (const char* op : kOutsideOps) dk_unregister_kernel(op, "outside");
  std::printf(
      "%" PRId64 " calls matched the reference; %" PRId64 " jobs on a caller's pool, %" PRId64
      " runs of %" PRId64 " outside kernels, %" PRId64 " warnings\n",
      compared.get(), pool_jobs.get(), outside_runs.get(), registered.get(), warnings.get());
  expect(released.get() == registered.get(), "each outside kernel is released once");
  expect(compared.get() >= calls && pool_jobs.get() > 0, "the calls reach the kernels");
}

}  // namespace
}  // namespace dk::fuzz

int main(int argc, char** argv) { dk::fuzz::run(argc > 1 ? std::atoll(argv[1]) : 200); }
