// Stands in for src/platform/cuda/ptx_tma.cuh.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/tensor_map.cuh"

namespace dk::cuda {

inline bool elect_one() { return emulator::lane() == 0; }

inline void fence_async_proxy() {}

DK_INLINE uint32_t swizzle(uint32_t address) { return address ^ (address >> 7U & 7U) << 4U; }

inline void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  barrier.missing_bytes += static_cast<int32_t>(bytes);
  barrier.arrive();
}

// Calls `function(in_tile, in_tensor)` for each 16 bytes of a box; null outside the tensor.
template <class Function>
void for_box_pieces(const void* tile, const TensorMap& map, BoxOrigin at, Function function) {
  require_shared(tile, size_t{128} * map.box_tokens, 1024);
  const int64_t size = size_of(map.view.dtype);
  for (int byte = 0; byte < 128 * map.box_tokens; byte += 16) {
    const int64_t token = at.token + byte / 128;
    const int64_t channel = at.channel + byte % 128 / size;
    const bool inside = token < map.size[1] && channel < map.size[3];
    auto* data = static_cast<char*>(map.view.data);
    function(emulator::shared_memory() + swizzle(shared_address(tile) + byte),
             inside ? data + size * map.view.offset(at.batch, token, at.head, channel) : nullptr);
  }
}

inline void load_box(void* to, const TensorMap& map, BoxOrigin at, Barrier& barrier) {
  for_box_pieces(to, map, at, [](void* in_tile, const void* in_tensor) {
    std::memset(in_tile, 0, 16);
    if (in_tensor != nullptr) std::memcpy(in_tile, in_tensor, 16);
  });
  barrier.missing_bytes -= 128 * map.box_tokens;
  barrier.end_phase_if_complete();
}

// Stores happen only when they are waited for.
using PendingStores = std::vector<std::pair<void*, const void*>>;

inline void store_box(const TensorMap& map, BoxOrigin at, const void* from) {
  for_box_pieces(from, map, at, [](const void* in_tile, void* in_tensor) {
    if (in_tensor != nullptr)
      emulator::thread_slot<PendingStores>().emplace_back(in_tensor, in_tile);
  });
}

inline void commit_stores() {}

inline void wait_for_stores_to_read() {
  for (const auto& [to, from] : emulator::thread_slot<PendingStores>()) std::memcpy(to, from, 16);
  emulator::thread_slot<PendingStores>().clear();
}

inline void prefetch_map(const TensorMap& /*map*/) {}

inline void prefetch_box(const TensorMap& /*map*/, BoxOrigin /*at*/) {}

inline void prefetch_bytes(const void* from, uint32_t bytes) {
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0)
    emulator::trap("a misaligned bulk copy");
}

inline void load_bytes(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  require_shared(to, bytes, 16);
  prefetch_bytes(from, bytes);
  std::memcpy(to, from, bytes);
  barrier.missing_bytes -= static_cast<int32_t>(bytes);
  barrier.end_phase_if_complete();
}

inline void load_bytes_once(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  load_bytes(to, from, bytes, barrier);
}

}  // namespace dk::cuda
