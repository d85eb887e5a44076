// Turns the library's exceptions into a status and a message.
#pragma once

#include "deltakern/base.h"
#include "platform/cpu/steady_count.h"

namespace dk::abi {

// Records the exception being handled as this thread's last error, with `subject` in front.
dk_status record_exception(const char* subject);

template <class Body>
dk_status guard(const char* subject, Body body) {
  const cpu::SteadyThreadCount steady;
  try {
    body();
    return DK_OK;
  } catch (...) {
    return record_exception(subject);
  }
}

}  // namespace dk::abi
