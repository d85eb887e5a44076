// A kernel is a row in its op's table.
#pragma once

#include <cstddef>
#include <cstdint>

#include "deltakern/base.h"

namespace dk {

struct Op;  // An op's name and table: core/op.h

enum class Backend { kReference, kCpu, kCuda, kWebGpu };

// Where and how one call runs. For CUDA, `device` is current while a kernel's functions run.
struct Context {
  dk_device device = {};
  void* stream = nullptr;
  void* workspace = nullptr;
  const dk_thread_pool* thread_pool = nullptr;  // nullptr: the library's own
  int32_t* error_flag = nullptr;
  bool invariant = false;
};

// A kernel's answer to a problem. Reasons are string literals, so asking allocates nothing.
struct Verdict {
  enum Kind {
    kAccepts,
    kDefers,    // It can run this, but a later row is faster. It runs when asked for by name.
    kDeclines,  // It cannot run this, and is not meant to.
    kMisses,    // It cannot run this, and a general kernel is much slower: that fall warns.
  };
  Kind kind = kAccepts;
  const char* reason = nullptr;
};

constexpr Verdict accepts() { return {}; }
constexpr Verdict defers(const char* reason) { return {Verdict::kDefers, reason}; }
constexpr Verdict declines(const char* reason) { return {Verdict::kDeclines, reason}; }
constexpr Verdict misses(const char* reason) { return {Verdict::kMisses, reason}; }

template <class Problem>
struct Kernel {
  const char* name = nullptr;
  Backend backend = Backend::kReference;
  bool general = false;  // The back end's last resort: it takes every shape and stride.
  // Optional: why `device` can never run it, or nullptr if it can.
  const char* (*unavailable)(dk_device device) = nullptr;
  // Optional: without it, every problem is accepted.
  Verdict (*supports)(const Problem&, const Context&) = nullptr;
  // Optional: without it, no workspace is needed.
  size_t (*workspace_bytes)(const Problem&, const Context&) = nullptr;
  // Throws DK_ERROR_LAUNCH only while no state has been written, as the next row then runs.
  void (*run)(const Problem&, const Context&) = nullptr;
};

}  // namespace dk
