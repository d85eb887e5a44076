#include "platform/webgpu/queue.h"

#include <cstdlib>
#include <exception>
#include <map>

#include "core/error.h"
#include "platform/webgpu/adapters.h"

namespace dk::webgpu {
namespace {

// A submission costs the host as much as dozens of launches, but the GPU idles until there is one.
constexpr size_t kCommandsPerSubmission = 64;

constinit int open_scopes = 0;

std::map<int, Queue*>& queues() {
  static auto* const kQueues = new std::map<int, Queue*>();
  return *kQueues;
}

// A driver's threads must not run shaders while its libraries are torn down.
void wait_at_exit() {
  try {
    const auto held = lock();
    for (const auto& [index, queue] : queues()) {
      if (!queue->driver->lost()) queue->driver->wait();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell.
  }
}

template <class Submit>
void submit_pending(Queue& queue, Submit submit) {
  try {
    queue.submissions += submit();
  } catch (const Error& error) {
    // Commands that the driver refuses would fail every later submission too.
    if (error.status() != DK_ERROR_MEMORY) queue.pending.clear();
    if (queue.pending.empty()) ++queue.batch;
    throw;
  }
  ++queue.batch;
}

}  // namespace

void Queue::flush() {
  submit_pending(*this, [&] { return driver->submit(pending); });
}

void Queue::read(const Handle& buffer, uint64_t offset, void* host, size_t bytes) {
  submit_pending(*this, [&] { return driver->read(pending, buffer, offset, host, bytes); });
}

Queue* find_queue(int index) {
  const auto found = queues().find(index);
  return found != queues().end() ? found->second : nullptr;
}

Queue& queue_of(int index, bool reopen) {
  Queue* found = find_queue(index);
  if (found != nullptr && !(reopen && found->driver->lost())) return *found;
  Driver* driver = open_driver(adapter_at(index));
  if (queues().empty()) static_cast<void>(std::atexit(wait_at_exit));
  auto* queue = new Queue{.driver = driver,
                          .blanks = {driver->create_buffer(kBindingAlignment),
                                     driver->create_buffer(kBindingAlignment)}};
  queues()[index] = queue;
  return *queue;
}

void flush(int index, bool wait) {
  const auto held = lock();
  Queue& queue = queue_of(index);
  queue.driver->check_alive();
  queue.flush();
  if (wait) queue.driver->wait();
}

CallScope::CallScope(int index)
    : held_(lock()), queue_(queue_of(index)), exceptions_(std::uncaught_exceptions()) {
  // Here and not at the end, where a failure could not be thrown.
  if (open_scopes == 0 && queue_.pending.size() >= kCommandsPerSubmission) queue_.flush();
  batch_ = queue_.batch;
  earlier_commands_ = queue_.pending.size();
  ++open_scopes;
}

CallScope::~CallScope() {
  --open_scopes;
  if (std::uncaught_exceptions() == exceptions_) return;
  const size_t kept = queue_.batch == batch_ ? earlier_commands_ : 0;
  while (queue_.pending.size() > kept) queue_.pending.pop_back();
}

}  // namespace dk::webgpu
