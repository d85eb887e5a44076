// The portable chunked kernels. Scanning and attending at once would need too much shared memory.
#include "ops/linear_attention/cuda/chunked/attend.cuh"
#include "ops/linear_attention/cuda/chunked/portable.cuh"
#include "ops/linear_attention/cuda/chunked/scan.cuh"

namespace dk::linear_attention::chunked {

constinit const Build kPortableBuild = {Portable::kTokens, ScanProgram<Portable, false>::launch,
                                        AttendProgram<Portable>::launch, nullptr};

}  // namespace dk::linear_attention::chunked
