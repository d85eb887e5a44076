// One call of an op, as the front ends share it: ops.cpp asks for each argument, and a front end
// says where it comes from and how the op is run.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "deltakern/base.h"

namespace dk::bindings {

// The two entry points of an op, bound to its argument struct.
struct EntryPoints {
  const void* args;
  dk_status (*plan)(const void* args, const dk_call* call, dk_plan* plan);
  dk_status (*run)(const void* args, const dk_call* call);
};

// Each reader throws, naming the argument, if it does not fit. An absent one gives nullptr.
class Call {
 public:
  Call() = default;
  virtual ~Call() = default;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  virtual const dk_tensor* tensor(const char* name) = 0;
  virtual const double* number(const char* name) = 0;
  virtual int64_t integer(const char* name) = 0;
  virtual bool flag(const char* name) = 0;
  // Returns the value's index.
  virtual int32_t choice(const char* name, std::initializer_list<const char*> values) = 0;
  virtual void skip(const char* name) = 0;  // An option that only shapes a new result.

  // Reads error_flag and kernel, which end every op's arguments, and runs.
  template <auto kPlan, auto kRun, class Args>
  void finish(const Args& bound) {
    run({.args = &bound,
         .plan = [](const void* args, const dk_call* call,
                    dk_plan* plan) { return kPlan(static_cast<const Args*>(args), call, plan); },
         .run = [](const void* args,
                   const dk_call* call) { return kRun(static_cast<const Args*>(args), call); }});
  }

 protected:
  virtual void run(const EntryPoints& op) = 0;

  static std::string one_of(std::initializer_list<const char*> values) {
    std::string text;
    for (const char* value : values) text.append(text.empty() ? "one of '" : "', '").append(value);
    return text + "'";
  }
};

template <class Args>
Args make() {
  return {.struct_size = sizeof(Args)};
}

struct Op {
  const char* name;
  void (*read_and_run)(Call& call);
};

std::span<const Op> ops();

}  // namespace dk::bindings
