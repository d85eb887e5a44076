#include "core/shared_state.h"

#include <pthread.h>

#include <set>

namespace dk {
namespace {

constinit std::mutex mutex;

void lock() { mutex.lock(); }
void unlock() { mutex.unlock(); }

// Holding the lock across fork keeps the child from inheriting it from a thread that it lacks.
__attribute__((constructor)) void guard_fork() { pthread_atfork(lock, unlock, unlock); }

}  // namespace

std::unique_lock<std::mutex> lock_shared_state() { return std::unique_lock(mutex); }

const char* intern(const std::string& text) {
  const auto held = lock_shared_state();
  static auto* const texts = new std::set<std::string>();
  return texts->insert(text).first->c_str();
}

}  // namespace dk
