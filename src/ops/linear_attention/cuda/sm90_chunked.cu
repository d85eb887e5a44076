// The Hopper chunked kernels.
#include "ops/linear_attention/cuda/chunked/attend.cuh"
#include "ops/linear_attention/cuda/chunked/scan.cuh"
#include "ops/linear_attention/cuda/chunked/sm90.cuh"

namespace dk::linear_attention::chunked {

constinit const Build kHopperBuild = {Hopper::kTokens, ScanProgram<Hopper, false>::launch,
                                      AttendProgram<Hopper>::launch,
                                      ScanProgram<Hopper, true>::launch};

}  // namespace dk::linear_attention::chunked
