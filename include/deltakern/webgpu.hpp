// C++17 over webgpu.h: the adapters as a list, and a buffer that frees itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "deltakern/deltakern.hpp"

namespace deltakern::webgpu {

// Throws, with the reason, if there is none.
inline std::vector<dk_webgpu_adapter_info> adapters() {
  const int32_t count = dk_webgpu_adapter_count();
  if (count == 0) throw Error(DK_ERROR_DEVICE, dk_last_error());
  std::vector<dk_webgpu_adapter_info> all(count, make<dk_webgpu_adapter_info>());
  for (int32_t i = 0; i < count; ++i) check(dk_webgpu_get_adapter_info(i, &all[i]));
  return all;
}

// The adapter that dk_webgpu_set_adapter or DELTAKERN_WEBGPU_ADAPTER chose.
inline dk_device device() {
  dk_device chosen = {DK_DEVICE_WEBGPU, 0};
  check(dk_webgpu_get_adapter(&chosen.index));
  return chosen;
}

class Buffer {
 public:
  // Zeros, or a copy of `host`.
  explicit Buffer(size_t bytes, const void* host = nullptr, dk_device where = device())
      : device_(where), bytes_(bytes) {
    void* data = nullptr;
    check(dk_webgpu_allocate(where.index, bytes, &data));
    data_.reset(data);
    if (host != nullptr) upload(host);
  }

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return bytes_; }

  [[nodiscard]] dk_tensor view(dk_dtype dtype, const std::vector<int64_t>& shape,
                               const std::vector<int64_t>& strides = {}) const {
    return tensor(data(), dtype, shape, device_, strides);
  }

  // Each moves size() bytes.
  void upload(const void* host) const { check(dk_webgpu_upload(data(), host, bytes_)); }
  void download(void* host) const { check(dk_webgpu_download(host, data(), bytes_)); }

 private:
  dk_device device_;
  size_t bytes_;
  std::unique_ptr<void, dk_status (*)(void*)> data_{nullptr, dk_webgpu_free};
};

}  // namespace deltakern::webgpu
