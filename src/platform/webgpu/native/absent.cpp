// Takes the place of this folder's other files in a build without wgpu-native's headers.
#include "core/error.h"
#include "platform/webgpu/driver.h"

namespace dk::webgpu {

const char* why_no_driver() { return "this build was made without the headers of wgpu-native"; }

std::vector<Adapter> find_adapters(const std::string& /*path*/) {
  fail(DK_ERROR_DEVICE, why_no_driver());
}

Driver* open_driver(const Adapter& /*adapter*/) { fail(DK_ERROR_DEVICE, why_no_driver()); }

}  // namespace dk::webgpu
