#include "core/registry.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>

#include "core/describe.h"
#include "core/error.h"
#include "core/shared_state.h"

namespace dk {
namespace {

class OutsideRow final : public Row {
 public:
  OutsideRow(const dk_kernel& kernel, Backend backend)
      : kernel_(kernel), name_(intern(kernel.name)), backend_(backend) {}
  OutsideRow(const OutsideRow&) = delete;
  OutsideRow& operator=(const OutsideRow&) = delete;
  ~OutsideRow() {
    if (registered_ && kernel_.release != nullptr) kernel_.release(kernel_.self);
  }

  void mark_registered() { registered_ = true; }

  [[nodiscard]] const char* name() const override { return name_; }
  [[nodiscard]] Backend backend() const override { return backend_; }
  [[nodiscard]] bool general() const override { return false; }
  // It brings its own runtime, so it does not depend on our back end of that name.
  [[nodiscard]] const char* unavailable(dk_device /*device*/) const override { return nullptr; }
  [[nodiscard]] Verdict supports(const Call& call) const override {
    if (kernel_.supports == nullptr) return accepts();
    const char* reason = kernel_.supports(kernel_.self, call.args, call.options);
    return reason == nullptr ? accepts() : declines(reason);
  }
  [[nodiscard]] size_t workspace_bytes(const Call& call) const override {
    if (kernel_.workspace_bytes == nullptr) return 0;
    return kernel_.workspace_bytes(kernel_.self, call.args, call.options);
  }
  void run(const Call& call) const override {
    const char* message = nullptr;
    const dk_status status = kernel_.run(kernel_.self, call.args, call.options, &message);
    if (status == DK_OK) return;
    if (message == nullptr) message = "it gave no message";
    if (status == DK_ERROR_LAUNCH) fail(status, message);  // Dispatch adds the name.
    fail(status, "kernel ", name_, " failed: ", message);
  }

 private:
  dk_kernel kernel_;
  const char* name_;
  Backend backend_;
  bool registered_ = false;
};

// Needs the lock. A list is replaced, never changed, so that calls can walk theirs without it.
// Never destroyed: at exit, a kernel's `release` may belong to an interpreter that has gone.
std::shared_ptr<const Rows::List>& outside_rows(const Op& op) {
  static auto* const lists = new std::map<const Op*, std::shared_ptr<const Rows::List>>();
  auto& list = (*lists)[&op];
  if (!list) list = std::make_shared<const Rows::List>();
  return list;
}

auto is_named(const char* name) {
  return [name](const auto& row) { return std::strcmp(row->name(), name) == 0; };
}

// Names stand in lists, and before the colon of a plan's lines.
bool is_valid_name(std::string_view name) {
  return !name.empty() && name.find_first_of(" \t\r\n,:") == std::string_view::npos;
}

}  // namespace

void Rows::hold_outside(const Op& op) {
  const auto held = lock_shared_state();
  outside_ = outside_rows(op);
  outside_count_ = outside_->size();
}

Row* Rows::find(const char* name) const {
  for (size_t i = 0; i < size(); ++i) {
    if (std::strcmp((*this)[i].name(), name) == 0) return &(*this)[i];
  }
  return nullptr;
}

std::string Rows::names() const {
  std::string list;
  for (size_t i = 0; i < size(); ++i) append_item(list, (*this)[i].name());
  return list;
}

void register_kernel(Op& op, const dk_kernel& kernel) {
  if (kernel.name == nullptr || !is_valid_name(kernel.name)) {
    fail(DK_ERROR_VALUE, "name: expected a name without spaces, commas or colons, got ",
         describe_text(kernel.name));
  }
  if (kernel.run == nullptr) fail(DK_ERROR_VALUE, "run: expected a function, got NULL");
  const BackendRequest backend = parse_backend("backend", kernel.backend);
  if (!backend) fail(DK_ERROR_VALUE, "backend: expected the back end that it runs on, got 'auto'");
  const auto row = std::make_shared<OutsideRow>(kernel, *backend);

  const auto held = lock_shared_state();
  auto& list = outside_rows(op);
  if (std::any_of(list->begin(), list->end(), is_named(kernel.name)) ||
      std::any_of(op.built_in.begin(), op.built_in.end(), is_named(kernel.name))) {
    fail(DK_ERROR_VALUE, "name: expected one that ", op.name, " does not have yet, got ",
         describe_text(kernel.name));
  }
  Rows::List rows = {row};
  rows.insert(rows.end(), list->begin(), list->end());
  list = std::make_shared<const Rows::List>(std::move(rows));
  row->mark_registered();
  op.has_outside.store(true, std::memory_order_release);
}

void unregister_kernel(Op& op, const char* name) {
  std::shared_ptr<const Rows::List> previous;  // Outlives the lock, as dropping it calls `release`.
  const auto held = lock_shared_state();
  auto& list = outside_rows(op);
  Rows::List rows = *list;
  if (name == nullptr || std::erase_if(rows, is_named(name)) == 0) {
    fail(DK_ERROR_VALUE, "name: expected an outside kernel of ", op.name, ", got ",
         describe_text(name));
  }
  previous = std::exchange(list, std::make_shared<const Rows::List>(std::move(rows)));
  op.has_outside.store(!list->empty(), std::memory_order_release);
}

}  // namespace dk
