// Runs the fuzz target on seeded inputs, with any compiler and without libFuzzer.
//
//     deltakern_fuzz_seeded COUNT [FIRST_SEED [FOLDER]]
//
// With a folder, it writes the inputs there instead, as a corpus to start from.
#include <algorithm>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "choices.h"
#include "target.h"
#include "trial.h"

namespace dk::fuzz {
namespace {

// The kernels come from the library's tables, so an op without a recipe fails here.
void expect_every_kernel(const Tally& counts) {
  int64_t kernels = 0;
  int64_t fewest = INT64_MAX;
  for (const dk_kernel_info& info : host_kernels()) {
    const std::string name = std::string(info.op) + "/" + info.name;
    const auto found = counts.compared_by_kernel.find(name);
    const int64_t runs = found != counts.compared_by_kernel.end() ? found->second : 0;
    if (runs == 0) std::fprintf(stderr, "No input ran %s\n", name.c_str());
    fewest = std::min(fewest, runs);
    ++kernels;
  }
  std::printf("Each of %" PRId64 " kernels was compared %" PRId64 " times or more\n", kernels,
              fewest);
  expect(fewest > 0, "the inputs reach every kernel of every op");
}

}  // namespace
}  // namespace dk::fuzz

int main(int argc, char** argv) {
  using namespace dk::fuzz;  // NOLINT(google-build-using-namespace)
  const int64_t count = argc > 1 ? std::atoll(argv[1]) : 10000;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // An abort flushes nothing.
  static int64_t seed = argc > 2 ? std::atoll(argv[2]) : 0;
  // Sanitizers abort too, given abort_on_error=1.
  std::signal(SIGABRT, [](int /*signal*/) {
    std::fprintf(stderr, "The seed was %" PRId64 "\n", seed);  // NOLINT(bugprone-signal-handler)
  });
  for (const int64_t end = seed + count; seed < end; ++seed) {
    const std::vector<uint8_t> input = seeded_input(seed);
    if (argc > 3) {
      std::ofstream(argv[3] + ("/seed-" + std::to_string(seed)), std::ios::binary)
          .write(reinterpret_cast<const char*>(input.data()), input.size());
    } else {
      LLVMFuzzerTestOneInput(input.data(), input.size());
    }
  }
  if (argc > 3) return 0;
  const Tally& counts = tally();
  std::printf(
      "%" PRId64 " inputs: %" PRId64 " ran, %" PRId64 " of them beside the reference; %" PRId64
      " refused, %" PRId64 " only planned, %" PRId64 " checkpoints\n",
      count, counts.ran, counts.compared, counts.refused, counts.only_planned, counts.checkpoints);
  if (count < 10000) return 0;
  expect(counts.compared > count / 4 && counts.refused > count / 8,
         "the inputs reach both the kernels and the refusals");
  expect_every_kernel(counts);
}
