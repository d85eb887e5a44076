// An op's kernel table as dispatch sees it, with the type of the op's Problem erased.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/backend.h"
#include "core/kernel.h"

namespace dk {

// One validated call. Built-in kernels read the problem, and outside ones the ABI's structs.
struct Call {
  const void* problem;
  const void* args;
  const dk_call* options;
  Context context;
};

// What has happened to a row in this process.
struct RowState {
  std::atomic<const char*> failure = nullptr;  // Why it is disabled.
  std::atomic<bool> failure_reported = false;
  std::atomic<uint64_t> launches = 0;
  std::atomic<uint64_t> dispatch_ns = 0;
};

// See Kernel for the meaning of each function. The name lives as long as the process.
class Row {
 public:
  Row(const Row&) = delete;
  Row& operator=(const Row&) = delete;

  [[nodiscard]] virtual const char* name() const = 0;
  [[nodiscard]] virtual Backend backend() const = 0;
  [[nodiscard]] virtual bool general() const = 0;
  [[nodiscard]] virtual const char* unavailable(dk_device device) const = 0;
  [[nodiscard]] virtual Verdict supports(const Call& call) const = 0;
  [[nodiscard]] virtual size_t workspace_bytes(const Call& call) const = 0;
  virtual void run(const Call& call) const = 0;

  RowState& state() { return state_; }

 protected:
  Row() = default;
  ~Row() = default;  // Trivial, so that built-in rows still work while the process exits.

 private:
  RowState state_;
};

template <class Problem>
class BuiltInRow final : public Row {
 public:
  constexpr explicit BuiltInRow(const Kernel<Problem>* kernel) : kernel_(kernel) {}

  [[nodiscard]] const char* name() const override { return kernel_->name; }
  [[nodiscard]] Backend backend() const override { return kernel_->backend; }
  [[nodiscard]] bool general() const override { return kernel_->general; }
  [[nodiscard]] const char* unavailable(dk_device device) const override {
    if (const char* reason = backend_unavailable(kernel_->backend)) return reason;
    return kernel_->unavailable ? kernel_->unavailable(device) : nullptr;
  }
  [[nodiscard]] Verdict supports(const Call& call) const override {
    return kernel_->supports ? kernel_->supports(problem(call), call.context) : accepts();
  }
  [[nodiscard]] size_t workspace_bytes(const Call& call) const override {
    return kernel_->workspace_bytes ? kernel_->workspace_bytes(problem(call), call.context) : 0;
  }
  void run(const Call& call) const override { kernel_->run(problem(call), call.context); }

 private:
  static const Problem& problem(const Call& call) {
    return *static_cast<const Problem*>(call.problem);
  }

  const Kernel<Problem>* kernel_;
};

template <class Problem>
BuiltInRow<Problem> row_type(const Kernel<Problem>&);

// The table entry of a built-in kernel: `&row<kReference>`.
template <const auto& kKernel>
inline constinit decltype(row_type(kKernel)) row{&kKernel};

struct Op {
  const char* name;
  std::span<Row* const> built_in;         // Best first.
  std::atomic<bool> has_outside = false;  // Lets a call skip the lock on outside kernels.
};

}  // namespace dk
