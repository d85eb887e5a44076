// What the back end needs of wgpu-native. Only the folder `native` includes its headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "deltakern/webgpu.h"
#include "platform/webgpu/limits.h"

namespace dk::webgpu {

// Every adapter takes bindings and parameters at multiples of this.
inline constexpr size_t kBindingAlignment = 256;
// The parameters of one submission.
inline constexpr size_t kParameterBytes = size_t{256} << 10U;

struct Adapter {
  std::string name;
  const char* api;
  dk_webgpu_adapter_kind kind;
  Limits limits;
  void* native;
};

// A buffer, a pipeline or a set of bindings.
using Handle = std::shared_ptr<void>;

struct Binding {
  void* buffer;
  uint64_t offset, bytes;
};

struct Dispatch {
  Handle pipeline, bindings;
  std::vector<uint32_t> params;
  std::array<uint32_t, 3> grid;
};

// Offsets and sizes are multiples of 4. With no source, the target is zeroed.
struct Copy {
  Handle target, source;
  uint64_t target_offset, source_offset, bytes;
};

using Command = std::variant<Dispatch, Copy>;

// An open device. It is never closed, as a driver may be gone by the time the process exits.
// Everything throws Error, and DK_ERROR_DEVICE once the device is lost.
class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  [[nodiscard]] virtual bool lost() const = 0;
  virtual void check_alive() const = 0;

  virtual Handle create_buffer(uint64_t bytes) = 0;
  // Binding 0 holds the parameters, and one for each entry of `writable` follows.
  virtual Handle create_pipeline(const std::string& label, const std::string& source,
                                 size_t param_bytes, const std::vector<bool>& writable) = 0;
  virtual Handle create_bindings(const Handle& pipeline, std::span<const Binding> bindings) = 0;

  // Takes effect before the next submission. Offsets and sizes are multiples of 4.
  virtual void write(const Handle& buffer, uint64_t offset, const void* data, size_t bytes) = 0;
  // Removes the commands as it submits them. Returns the number of submissions that it took.
  virtual int64_t submit(std::vector<Command>& commands) = 0;
  // Submits the commands, and then reads any bytes.
  virtual int64_t read(std::vector<Command>& commands, const Handle& buffer, uint64_t offset,
                       void* data, size_t bytes) = 0;
  virtual void wait() = 0;
  // Loses the device, as a reset of the GPU would.
  virtual void destroy() = 0;
};

// Why this build has no driver, or nullptr.
const char* why_no_driver();

// Loads the library at `path` and asks it.
std::vector<Adapter> find_adapters(const std::string& path);

Driver* open_driver(const Adapter& adapter);

}  // namespace dk::webgpu
