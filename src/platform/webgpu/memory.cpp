#include "platform/webgpu/memory.h"

#include <cstring>
#include <map>
#include <vector>

#include "core/error.h"
#include "core/portable.h"
#include "platform/webgpu/adapters.h"

namespace dk::webgpu {
namespace {

// Above what a process maps, so a host pointer is never taken for a buffer.
constinit uintptr_t next_address = uintptr_t{1} << 53U;

std::map<uintptr_t, Buffer>& buffers() {
  static auto* const kBuffers = new std::map<uintptr_t, Buffer>();
  return *kBuffers;
}

struct Place {
  Buffer& buffer;
  Queue& queue;
  uint64_t offset;
};

Place locate(const char* name, const void* data, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  Buffer& buffer = find_buffer(name, address, bytes);
  return {buffer, *buffer.queue, address - buffer.address};
}

// Whether rounding the size up to whole words reaches only the buffer's padding.
bool covers_words(const Place& place, size_t bytes) {
  return place.offset % 4 == 0 && (bytes % 4 == 0 || place.offset + bytes == place.buffer.bytes);
}

void read(const Place& from, uint64_t offset, void* host, size_t bytes) {
  from.queue.read(from.buffer.handle, offset, host, bytes);
}

}  // namespace

Buffer& find_buffer(const char* name, uintptr_t begin, size_t bytes) {
  auto after = buffers().upper_bound(begin);
  Buffer* buffer = after == buffers().begin() ? nullptr : &(--after)->second;
  if (buffer == nullptr || begin - buffer->address >= buffer->bytes) {
    fail(DK_ERROR_VALUE, name, ": expected an address in a live WebGPU buffer, got 0x", std::hex,
         begin);
  }
  if (bytes > buffer->bytes - (begin - buffer->address)) {
    fail(DK_ERROR_VALUE, name, ": expected memory within its buffer of ", buffer->bytes,
         " bytes, got ", bytes, " bytes from offset ", begin - buffer->address);
  }
  buffer->queue->driver->check_alive();
  return *buffer;
}

void* allocate(int index, size_t bytes) {
  const auto held = lock();
  const auto most = static_cast<size_t>(limits_of({DK_DEVICE_WEBGPU, index}).buffer_bytes);
  if (bytes > most) {
    fail(DK_ERROR_MEMORY, "a buffer of ", bytes, " bytes is past the adapter's maxBufferSize of ",
         most);
  }
  Queue& queue = queue_of(index, /*reopen=*/true);
  if (bytes == 0) return nullptr;
  const size_t padded = round_up(bytes, kBindingAlignment);
  const uintptr_t address = next_address;
  buffers()[address] = {index, &queue, queue.driver->create_buffer(padded), address, bytes};
  next_address += padded + kBindingAlignment;
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): it is only a name.
}

void release(void* data) {
  if (data == nullptr) return;
  const auto held = lock();
  const auto found = buffers().find(reinterpret_cast<uintptr_t>(data));
  if (found == buffers().end()) {
    fail(DK_ERROR_VALUE, "data: expected the start of a live WebGPU buffer, got ", data);
  }
  const Buffer& buffer = found->second;
  if (buffer.last_batch != 0) buffer.queue->bindings.clear();
  buffers().erase(found);
}

void release_quietly(void* data) noexcept {
  try {
    release(data);
  } catch (...) {  // NOLINT(bugprone-empty-catch): see the declaration.
  }
}

void upload(void* target, const void* host, size_t bytes) {
  if (bytes == 0) return;
  const auto held = lock();
  const Place to = locate("target", target, bytes);
  Driver& driver = *to.queue.driver;
  if (to.buffer.last_batch == to.queue.batch) to.queue.flush();
  if (to.offset % 4 == 0 && bytes % 4 == 0) {
    return driver.write(to.buffer.handle, to.offset, host, bytes);
  }
  // WebGPU writes whole words, so the bytes that share the first and last are read back.
  const uint64_t first = to.offset / 4 * 4;
  std::vector<std::byte> words(round_up<uint64_t>(to.offset + bytes, 4) - first);
  if (!covers_words(to, bytes)) {
    read(to, first, words.data(), 4);
    read(to, first + words.size() - 4, &words[words.size() - 4], 4);
  }
  std::memcpy(&words[to.offset - first], host, bytes);
  driver.write(to.buffer.handle, first, words.data(), words.size());
}

void download(void* host, const void* source, size_t bytes) {
  if (bytes == 0) return;
  const auto held = lock();
  const Place from = locate("source", source, bytes);
  read(from, from.offset, host, bytes);
}

void copy(void* target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  const auto held = lock();
  const Place to = locate("target", target, bytes);
  const Place from = locate("source", source, bytes);
  Queue& queue = to.queue;
  if (&from.queue != &queue || from.offset % 4 != 0 || !covers_words(to, bytes)) {
    std::vector<std::byte> host(bytes);
    download(host.data(), source, bytes);
    return upload(target, host.data(), bytes);
  }
  const CallScope scope(to.buffer.index);
  const auto words = round_up<uint64_t>(bytes, 4);
  Copy last = {to.buffer.handle, from.buffer.handle, to.offset, from.offset, words};
  if (&to.buffer == &from.buffer) {  // WebGPU has no copy within a buffer.
    last.source = queue.driver->create_buffer(words);
    last.source_offset = 0;
    queue.pending.emplace_back(Copy{last.source, from.buffer.handle, 0, from.offset, words});
  }
  queue.pending.emplace_back(last);
  to.buffer.last_batch = from.buffer.last_batch = queue.batch;
}

void clear(void* target, size_t bytes) {
  if (bytes == 0) return;
  const auto held = lock();
  const Place to = locate("target", target, bytes);
  if (!covers_words(to, bytes)) return upload(target, std::vector<std::byte>(bytes).data(), bytes);
  const CallScope scope(to.buffer.index);
  to.queue.pending.emplace_back(
      Copy{to.buffer.handle, nullptr, to.offset, 0, round_up<uint64_t>(bytes, 4)});
  to.buffer.last_batch = to.queue.batch;
}

}  // namespace dk::webgpu
