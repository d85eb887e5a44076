// The fuzz target: one input is one call of the C ABI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace dk::fuzz {

// How far the inputs have got.
struct Tally {
  int64_t refused = 0;
  int64_t only_planned = 0;
  int64_t ran = 0;
  int64_t compared = 0;  // Of those that ran.
  int64_t checkpoints = 0;
  std::map<std::string, int64_t> compared_by_kernel;  // By "op/kernel".
};

const Tally& tally();

}  // namespace dk::fuzz
