// The one lock of the dispatch state. Calls that use only built-in kernels never take it.
#pragma once

#include <mutex>
#include <string>

namespace dk {

// Held only briefly, and never while a caller's function runs. A forked child finds it free.
std::unique_lock<std::mutex> lock_shared_state();

// A copy that is never freed, so it can be read without the lock. Equal texts share one copy.
const char* intern(const std::string& text);

}  // namespace dk
