// The entry points that list, reset and extend the kernel tables.
#include <cstring>
#include <string>

#include "abi/ops.h"
#include "abi/platforms.h"
#include "abi/status.h"
#include "core/describe.h"
#include "core/error.h"
#include "core/fallback.h"
#include "core/registry.h"
#include "core/structs.h"
#include "deltakern/runtime.h"

namespace dk::abi {
namespace {

Op& find_op(const char* name) {
  std::string valid;
  for (Op* op : all_ops()) {
    if (name != nullptr && std::strcmp(op->name, name) == 0) return *op;
    append_item(valid, op->name);
  }
  fail(DK_ERROR_VALUE, "op: expected one of ", valid, ", got ", describe_text(name));
}

template <class Visit>
void for_each_row(Visit visit) {
  for (const Op* op : all_ops()) {
    const Rows rows(*op);
    for (size_t i = 0; i < rows.size(); ++i) visit(*op, rows[i]);
  }
}

// nullptr if the row is enabled and some device of this machine can run it.
const char* why_unavailable(Row& row) {
  if (const char* failure = row.state().failure.load()) return failure;
  if (const char* reason = why_not_started(row.backend())) return reason;
  const dk_device_type type = device_type_of(row.backend());
  const char* reason = row.unavailable({type, 0});
  for (int index = 1; reason != nullptr && index < device_count(row.backend()); ++index) {
    reason = row.unavailable({type, index});
  }
  return reason;
}

void get_kernel_info(size_t index, dk_kernel_info* info) {
  check_struct("info", info);
  size_t count = 0;
  for_each_row([&](const Op& op, Row& row) {
    if (count++ != index) return;
    write_struct({.op = op.name,
                  .name = row.name(),
                  .backend = backend_name(row.backend()),
                  .unavailable = why_unavailable(row),
                  .launches = row.state().launches.load(),
                  .dispatch_ns = row.state().dispatch_ns.load()},
                 info);
  });
  if (index >= count) fail(DK_ERROR_VALUE, "index: expected less than ", count, ", got ", index);
}

}  // namespace
}  // namespace dk::abi

using dk::abi::find_op;
using dk::abi::for_each_row;
using dk::abi::guard;

size_t dk_kernel_count() {
  size_t count = 0;
  for (const dk::Op* op : dk::abi::all_ops()) count += dk::Rows(*op).size();
  return count;
}

dk_status dk_get_kernel_info(size_t index, dk_kernel_info* info) {
  return guard("get_kernel_info", [&] { dk::abi::get_kernel_info(index, info); });
}

void dk_reset_fallbacks() {
  for_each_row([](const dk::Op& /*op*/, dk::Row& row) {
    row.state().failure = nullptr;
    row.state().failure_reported = false;
  });
  dk::forget_misses();
}

void dk_reset_counters() {
  for_each_row([](const dk::Op& /*op*/, dk::Row& row) {
    row.state().launches = 0;
    row.state().dispatch_ns = 0;
  });
}

dk_status dk_register_kernel(const dk_kernel* kernel) {
  return guard("register_kernel", [&] {
    const dk_kernel copy = dk::read_struct("kernel", kernel);
    dk::register_kernel(find_op(copy.op), copy);
  });
}

dk_status dk_unregister_kernel(const char* op, const char* name) {
  return guard("unregister_kernel", [&] { dk::unregister_kernel(find_op(op), name); });
}
