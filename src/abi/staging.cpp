#include "abi/staging.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "core/dispatch.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/relocation.h"
#include "ops/affine_matmul/kernels.h"
#include "platform/array.h"
#include "platform/webgpu/adapters.h"
#include "platform/webgpu/memory.h"

namespace dk::abi {
namespace {

// Copies keep the host's alignment to this many bytes, so that a plan holds for the call.
constexpr uintptr_t kKeptAlignment = 16;

// Host memory from `begin`, which is `bytes` long.
struct Span {
  std::byte* begin;
  size_t bytes;
};

Span span_of(const Footprint& footprint) {
  auto* first = static_cast<std::byte*>(footprint.tensor->data) + footprint.tensor->byte_offset;
  return {first - (reinterpret_cast<uintptr_t>(first) - footprint.begin),
          footprint.end - footprint.begin};
}

// Counts the tensors as being on the chosen adapter. A validation before upload() records them, and
// one after it places them in the copies.
class Staging final : public Relocation {
 public:
  [[nodiscard]] dk_device device() const override { return device_; }

  void* place(const Footprint& footprint, void* first) override {
    if (uploaded_) return copy_of(static_cast<std::byte*>(first));
    const Span span = span_of(footprint);
    if (span.bytes > binding_bytes_) {
      fail(DK_ERROR_UNSUPPORTED, footprint.name, " needs ", span.bytes,
           ", past the adapter's maxStorageBufferBindingSize of ", binding_bytes_);
    }
    spans_.push_back(span);
    return first;
  }

  void note_output(const Footprint& footprint) override {
    if (!uploaded_) outputs_.push_back({*footprint.tensor, span_of(footprint)});
  }

  // A launch would refuse a larger tensor too, but only after gigabytes had been uploaded.
  void refuse_what_no_binding_holds() { binding_bytes_ = webgpu::limits_of(device_).binding_bytes; }

  // Tensors that overlap share a copy. Outputs go too, as a kernel may write only a part of one.
  void upload() {
    std::ranges::sort(spans_, {}, &Span::begin);
    for (const Span& span : spans_) {
      Span* last = copies_.empty() ? nullptr : &copies_.back().host;
      if (last == nullptr || span.begin >= last->begin + last->bytes) {
        copies_.push_back({span, {}});
      } else {
        last->bytes = std::max<size_t>(last->bytes, span.begin + span.bytes - last->begin);
      }
    }
    for (Copy& copy : copies_) {
      copy.block = Block(device_, margin(copy) + copy.host.bytes);
      webgpu::upload(copy_of(copy.host.begin), copy.host.begin, copy.host.bytes);
    }
    uploaded_ = true;
  }

  // Only the outputs' own elements are written: what lies between them may be in other use.
  void download() const {
    std::vector<Block> images;
    for (const auto& [tensor, span] : outputs_) {
      webgpu::download(images.emplace_back(dk_device{}, span.bytes).data(), copy_of(span.begin),
                       span.bytes);
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const auto& [tensor, span] = outputs_[i];
      auto bytes = static_cast<size_t>(size_of(tensor.dtype));
      for (const int64_t size : shape_of(tensor)) bytes *= size;
      if (bytes == span.bytes) {
        std::memcpy(span.begin, images[i].data(), bytes);
        continue;
      }
      dk_tensor image = tensor;
      image.data = images[i].data();
      image.byte_offset += static_cast<std::byte*>(tensor.data) - span.begin;
      convert(tensor, image);
    }
  }

 private:
  struct Copy {
    Span host;
    Block block;
  };
  struct Output {
    dk_tensor tensor;
    Span span;
  };

  static size_t margin(const Copy& copy) {
    return reinterpret_cast<uintptr_t>(copy.host.begin) % kKeptAlignment;
  }

  [[nodiscard]] void* copy_of(const std::byte* host) const {
    const Copy* copy = copies_.data();
    while (host >= copy->host.begin + copy->host.bytes) ++copy;
    return static_cast<std::byte*>(copy->block.data()) + margin(*copy) + (host - copy->host.begin);
  }

  dk_device device_ = {DK_DEVICE_WEBGPU, webgpu::chosen_adapter()};
  size_t binding_bytes_ = SIZE_MAX;
  bool uploaded_ = false;
  std::vector<Span> spans_;
  std::vector<Output> outputs_;
  std::vector<Copy> copies_;
};

// Hands `action` the call as `staging` places it, with options that it may change.
void relocate(const Call& call, Revalidate revalidate, Staging& staging,
              const std::function<void(Call&, dk_call&)>& action) {
  std::optional<RelocationScope> scope(staging);
  std::function<void(const void*)> use = [&](const void* problem) {
    scope.reset();
    // Lengths and slots were checked on the host, so no kernel has a flag to raise.
    dk_call options = {.struct_size = sizeof(options),
                       .backend = call.options->backend,
                       .kernel = call.options->kernel,
                       .flags = call.options->flags};
    Call moved = {problem, call.args, &options, make_context(options, staging.device())};
    action(moved, options);
  };
  revalidate(
      call, [](void* self, const void* problem) { (*static_cast<decltype(use)*>(self))(problem); },
      &use);
}

dk_plan record_and_plan(const Op& op, const Call& call, Revalidate revalidate, Staging& staging) {
  if (&op != &affine_matmul::op) staging.refuse_what_no_binding_holds();  // That one splits them.
  dk_plan result = {};
  relocate(call, revalidate, staging,
           [&](Call& moved, dk_call& /*options*/) { result = plan(op, moved); });
  return result;
}

}  // namespace

bool needs_staging(const Op& op, const Call& call) {
  if (call.context.device.type != DK_DEVICE_CPU) return false;
  const dk_call& options = *call.options;
  if (options.kernel != nullptr) {
    return std::ranges::any_of(op.built_in, [&](const Row* row) {
      return row->backend() == Backend::kWebGpu && std::strcmp(row->name(), options.kernel) == 0;
    });
  }
  return Backend::kWebGpu == (options.backend != nullptr ? parse_backend("backend", options.backend)
                                                         : requested_backend());
}

dk_plan plan_staged(const Op& op, const Call& call, Revalidate revalidate) {
  Staging staging;
  dk_plan result = record_and_plan(op, call, revalidate, staging);
  result.workspace_bytes = 0;
  return result;
}

void dispatch_staged(const Op& op, const Call& call, Revalidate revalidate,
                     const CallProfile& profile) {
  Staging staging;
  // The plan refuses what it can before anything is uploaded.
  const Block workspace(staging.device(),
                        record_and_plan(op, call, revalidate, staging).workspace_bytes);
  staging.upload();
  relocate(call, revalidate, staging, [&](Call& moved, dk_call& options) {
    moved.context.workspace = options.workspace = workspace.data();
    options.workspace_bytes = workspace.size();
    const webgpu::CallScope scope(staging.device().index);
    dispatch(op, moved, profile);
  });
  staging.download();
}

}  // namespace dk::abi
