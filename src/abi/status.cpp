#include "abi/status.h"

#include <cxxabi.h>

#include <exception>
#include <iterator>
#include <new>
#include <string>

#include "core/error.h"

namespace dk::abi {
namespace {

thread_local std::string message_buffer;
thread_local const char* last_error = "";

dk_status record(dk_status status, const char* subject, const char* text) {
  try {
    last_error = message_buffer.assign(subject).append(": ").append(text).c_str();
  } catch (const std::bad_alloc&) {
    last_error = "out of memory for the error message";
  }
  return status;
}

}  // namespace

dk_status record_exception(const char* subject) {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), subject, error.what());
  } catch (const std::bad_alloc&) {
    return record(DK_ERROR_MEMORY, subject, "out of host memory");
  } catch (const std::exception& error) {
    return record(DK_ERROR_INTERNAL, subject, error.what());
#ifdef __GLIBCXX__
  } catch (const __cxxabiv1::__forced_unwind&) {
    throw;  // A callback is ending its thread. Stopping that would abort the process.
#endif
  } catch (...) {
    return record(DK_ERROR_INTERNAL, subject, "unknown exception");
  }
}

}  // namespace dk::abi

const char* dk_status_name(dk_status status) {
  static constexpr const char* kNames[] = {
      "DK_OK",           "DK_ERROR_SHAPE",       "DK_ERROR_DTYPE",     "DK_ERROR_DEVICE",
      "DK_ERROR_VALUE",  "DK_ERROR_UNSUPPORTED", "DK_ERROR_WORKSPACE", "DK_ERROR_FALLBACK",
      "DK_ERROR_LAUNCH", "DK_ERROR_MEMORY",      "DK_ERROR_INTERNAL"};
  return status >= 0 && status < std::ssize(kNames) ? kNames[status] : "unknown";
}

const char* dk_last_error() { return dk::abi::last_error; }
