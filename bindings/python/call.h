// One call of an op from Python: reads its arguments, then plans it and runs it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <string>
#include <vector>

#include "common/call.h"
#include "framework.h"

namespace dk::python {

// Arguments come as one tuple, which parses far faster than thirty keywords. Each reader takes the
// next item.
class Call final : public bindings::Call {
 public:
  // `backend` is nullptr for the process's request.
  Call(const char* op, Framework& framework, nb::handle arguments, const char* backend);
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
  static constexpr size_t kMostArguments = 64;

  using EntryPoints = bindings::EntryPoints;

  void run(const EntryPoints& op) override;
  nb::handle next(const char* name);
  [[noreturn]] void refuse(dk_status status, const char* expected) const;
  int32_t* read_error_flag();
  const char* read_kernel();
  dk_plan plan(const EntryPoints& op, const dk_call& call);
  void provide_workspace(size_t bytes, dk_call& call);
  void conclude(dk_status status);

  const char* op_;
  Framework& framework_;
  nb::handle arguments_;
  const char* backend_;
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

// Adds DK_CALL_INVARIANT to every call.
void set_invariant(bool invariant);
bool get_invariant();

// While on, this thread's calls raise deltakern._errors.Planned and run nothing. Returns the
// previous value.
bool set_explaining(bool explaining);
bool get_explaining();

}  // namespace dk::python
