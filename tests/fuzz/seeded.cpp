// Runs the fuzz target on seeded inputs, with any compiler and without libFuzzer.
//
//     deltakern_fuzz_seeded COUNT [FIRST_SEED [FOLDER]]
//
// With a folder, it writes the inputs there instead, as a corpus to start from.
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "choices.h"
#include "target.h"
#include "trial.h"

int main(int argc, char** argv) {
  using namespace dk::fuzz;  // NOLINT(google-build-using-namespace)
  const int64_t count = argc > 1 ? std::atoll(argv[1]) : 1000;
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
  expect(count < 1000 || (counts.compared > count / 4 && counts.refused > count / 8),
         "the inputs reach both the kernels and the refusals");
}
