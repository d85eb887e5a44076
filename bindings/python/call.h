// One call of an op from Python: reads its arguments, then plans it and runs it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "common/call.h"
#include "framework.h"

namespace dk::python {

// Arguments come by position, which parses far faster than thirty keywords.
using Arguments = std::span<PyObject* const>;
inline constexpr size_t kMostArguments = 64;

inline nb::handle item(Arguments arguments, size_t position) {
  if (position >= arguments.size()) throw nb::index_error("expected more arguments");
  return arguments[position];
}

// A plan repeats all of a call's checks, and a call that is refused for want of a workspace costs
// an exception. So an op plans first only if it has lately needed one. A wrong guess costs time
// alone.
class WorkspaceGuess {
 public:
  [[nodiscard]] bool needed() const { return recent_ != 0; }
  void note(bool needed) { recent_ = recent_ << 1U | (needed ? 1U : 0U); }

 private:
  uint32_t recent_ = 1;  // A bit for each plan, the newest lowest.
};

class BoundOp {
 public:
  explicit BoundOp(const bindings::Op& op) : op_(op) {}

  // `backend` is None for the process's request. The warnings of a call that ran are left for
  // `issue_warnings`, which raises if a filter makes them errors.
  void call(Framework& framework, Arguments arguments, nb::handle backend) const;

 private:
  bindings::Op op_;
  mutable WorkspaceGuess guess_;  // Needs the GIL.
};

// Each reader takes the next argument.
class Call final : public bindings::Call {
 public:
  // `backend` is nullptr for the process's request.
  Call(const char* op, Framework& framework, Arguments arguments, const char* backend,
       WorkspaceGuess& guess);
  ~Call() override;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const dk_tensor* tensor(const char* name) override;
  const double* number(const char* name) override;
  int64_t integer(const char* name) override;
  bool flag(const char* name) override;
  int32_t choice(const char* name, std::initializer_list<const char*> values) override;
  void skip(const char* name) override { next(name); }

  // For kernels written in Python: the innermost call on this thread, its arguments by name, and
  // a way for the exception being handled to cross the C ABI.
  static Call& current();
  [[nodiscard]] nb::dict arguments() const;
  void keep_exception();
  [[nodiscard]] bool has_exception() const { return static_cast<bool>(exception_); }
  const char* keep_text(std::string text);

 private:
  using EntryPoints = bindings::EntryPoints;

  void run(const EntryPoints& op) override;
  nb::handle next(const char* name);
  [[noreturn]] void refuse(dk_status status, const char* expected) const;
  int32_t* read_error_flag();
  const char* read_kernel();
  dk_plan plan(const EntryPoints& op, const dk_call& call);
  void provide_workspace(const EntryPoints& op, dk_call& call);
  void conclude(dk_status status);

  const char* op_;
  Framework& framework_;
  Arguments arguments_;
  const char* backend_;
  WorkspaceGuess& guess_;
  Call* outer_;
  size_t count_ = 0;
  // Indexed by position, and unset from `count_` on.
  std::array<const char*, kMostArguments> names_;
  std::array<dk_tensor, kMostArguments> tensors_;
  std::array<double, kMostArguments> numbers_;
  std::vector<nb::object> owners_;
  std::exception_ptr exception_;
  std::string text_;
};

// Whether a kernel written in Python is registered.
bool has_python_kernels();

// Adds DK_CALL_INVARIANT to every call.
void set_invariant(bool invariant);
bool get_invariant();

// While on, this thread's calls raise deltakern._errors.Planned and run nothing. Returns the
// previous value.
bool set_explaining(bool explaining);
bool get_explaining();

}  // namespace dk::python
