#include "core/arguments.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "core/describe.h"
#include "core/error.h"
#include "core/relocation.h"

namespace dk {
namespace {

constinit thread_local Relocation* current_relocation = nullptr;

// Kernels can add a few sizes or offsets of this magnitude, in bytes, without overflow.
constexpr int64_t kLargestSize = int64_t{1} << 56;

[[noreturn]] __attribute__((cold)) void fail_dtype(const char* name, dk_dtype dtype,
                                                   DTypes expected) {
  std::string names;
  for (dk_dtype allowed = DK_FLOAT32; allowed <= DK_UINT32; ++allowed) {
    if ((expected.mask >> allowed & 1U) != 0) append_item(names, describe_dtype(allowed));
  }
  const std::string wanted = expected.source == nullptr
                                 ? concat("a dtype among ", names)
                                 : concat("the dtype of ", expected.source, " (", names, ")");
  fail(DK_ERROR_DTYPE, name, ": expected ", wanted, ", got ", describe_dtype(dtype));
}

[[noreturn]] __attribute__((cold)) void fail_shape(const char* name, const dk_tensor& tensor,
                                                   const Expected& expected) {
  std::string sizes;
  bool known = false;
  for (const int64_t size : expected.shape) {
    append_item(sizes, size == kAnySize ? "any" : std::to_string(size));
    known = known || size != kAnySize;
  }
  fail(DK_ERROR_SHAPE, name, ": expected shape [", expected.axes, "]",
       known ? concat(" = [", sizes, "]") : "", ", got ", describe_shape(tensor));
}

[[noreturn]] __attribute__((cold)) void fail_strides(const char* name, const dk_tensor& tensor,
                                                     const char* expected) {
  fail(DK_ERROR_SHAPE, name, ": expected ", expected, ", got shape ", describe_shape(tensor),
       " with strides ", describe_list({tensor.strides, static_cast<size_t>(tensor.ndim)}));
}

// How far a tensor reaches on each side of its first element, in elements.
struct Reach {
  int64_t below = 0;
  int64_t above = 0;
  bool empty = false;
};

// Checks the shape, and copies the strides with those of size-1 axes at 0.
Reach measure(const char* name, const dk_tensor& tensor, const Expected& expected,
              std::span<int64_t> strides) {
  if (tensor.ndim != static_cast<int32_t>(expected.shape.size())) {
    fail_shape(name, tensor, expected);
  }
  Reach reach;
  int64_t count = 1;
  int axis = -1;
  for (const int64_t wanted : expected.shape) {
    const int64_t size = tensor.shape[++axis];
    if (size < 0 || (size != wanted && wanted != kAnySize)) fail_shape(name, tensor, expected);
    if (size == 1) continue;
    if (size == 0) {
      reach.empty = true;
      continue;
    }
    int64_t extent = 0;
    if (__builtin_mul_overflow(count, size, &count) || count > kLargestSize ||
        __builtin_mul_overflow(tensor.strides[axis], size - 1, &extent) || extent > kLargestSize ||
        extent < -kLargestSize) {
      fail_strides(name, tensor, "sizes and offsets that do not overflow");
    }
    strides[axis] = tensor.strides[axis];
    reach.below -= std::min(extent, int64_t{0});
    reach.above += std::max(extent, int64_t{0});
  }
  return reach;
}

}  // namespace

RelocationScope::RelocationScope(Relocation& relocation) { current_relocation = &relocation; }

RelocationScope::~RelocationScope() { current_relocation = nullptr; }

void* Arguments::add(const char* name, const dk_tensor& tensor, const Expected& expected,
                     std::span<int64_t> strides) {
  if (tensor.dtype < DK_FLOAT32 || tensor.dtype > DK_UINT32 ||
      (expected.dtypes.mask >> tensor.dtype & 1U) == 0) {
    fail_dtype(name, tensor.dtype, expected.dtypes);
  }
  check_device(name, tensor);
  const Reach reach = measure(name, tensor, expected, strides);
  if (reach.empty) return nullptr;
  if (tensor.data == nullptr) {
    fail(DK_ERROR_VALUE, name, ": expected data for shape ", describe_shape(tensor), ", got NULL");
  }

  const int64_t element = size_of(tensor.dtype);
  Footprint footprint = {.name = name, .tensor = &tensor};
  uintptr_t first = 0;
  if (__builtin_add_overflow(reinterpret_cast<uintptr_t>(tensor.data), tensor.byte_offset,
                             &first) ||
      __builtin_sub_overflow(first, reach.below * element, &footprint.begin) ||
      footprint.begin == 0 ||  // A view at NULL would pass for an absent one.
      __builtin_add_overflow(first, (reach.above + 1) * element, &footprint.end)) {
    fail_strides(name, tensor, "a byte_offset and strides that do not overflow the address");
  }
  if (const uintptr_t excess = first & static_cast<uintptr_t>(element - 1); excess != 0) {
    fail(DK_ERROR_VALUE, name, ": expected data aligned to ", element, " bytes, got an address ",
         excess, " past that");
  }
  footprints_.at(count_++) = footprint;
  void* data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  return current_relocation != nullptr ? current_relocation->place(footprint, data) : data;
}

inline void Arguments::check_device(const char* name, const dk_tensor& tensor) {
  // Frameworks differ in the index that they give the host.
  dk_device device = tensor.device.type == DK_DEVICE_CPU ? dk_device{} : tensor.device;
  if (current_relocation != nullptr) device = current_relocation->device();
  if (device_source_ == nullptr) {
    if (device.type < DK_DEVICE_CPU || device.type > DK_DEVICE_WEBGPU || device.index < 0) {
      fail(DK_ERROR_DEVICE, name, ": expected a cpu, cuda or webgpu device, got ",
           describe_device(device));
    }
    device_ = device;
    device_source_ = name;
  } else if (device.type != device_.type || device.index != device_.index) {
    fail(DK_ERROR_DEVICE, name, ": expected the device of ", device_source_, " (",
         describe_device(device_), "), got ", describe_device(device));
  }
  if (device.type != DK_DEVICE_CPU && tensor.dtype == DK_FLOAT64) {
    fail(DK_ERROR_DTYPE, name, ": expected float32, bfloat16 or float16 on ",
         describe_device(device), ", got float64");
  }
}

void Arguments::check_writable(const char* in_place) {
  const Footprint& output = footprints_[count_ - 1];
  if (current_relocation != nullptr) current_relocation->note_output(output);
  if (!axes_nest(*output.tensor)) {
    fail_strides(output.name, *output.tensor, "an output whose axes do not overlap");
  }
  for (const Footprint& other : std::span(footprints_).first(count_ - 1)) {
    if (other.end <= output.begin || output.end <= other.begin) continue;
    const bool may_be_same = in_place != nullptr && std::strcmp(other.name, in_place) == 0;
    if (may_be_same && same_view(*output.tensor, *other.tensor)) {
      updates_in_place_ = true;
    } else if (share_memory(output, other)) {
      fail(DK_ERROR_VALUE, output.name, ": expected ",
           may_be_same ? concat("the same view as ", in_place, " or ") : "",
           "memory of its own, got memory that overlaps ", other.name);
    }
  }
}

void require(const char* name, const dk_tensor* tensor) {
  if (tensor == nullptr) fail(DK_ERROR_VALUE, name, ": expected a tensor, got none");
}

void forbid(const char* name, bool given, const char* condition) {
  if (given) fail(DK_ERROR_VALUE, name, ": expected none ", condition, ", got one");
}

int64_t size_at_least(const char* name, const dk_tensor& tensor, int axis, const char* axis_name,
                      int64_t least) {
  if (tensor.shape[axis] < least) {
    fail(DK_ERROR_SHAPE, name, ": expected ", axis_name, " >= ", least, " on axis ", axis,
         ", got shape ", describe_shape(tensor));
  }
  return tensor.shape[axis];
}

void check_enum(const char* name, int32_t value, std::initializer_list<const char*> names) {
  if (value >= 0 && static_cast<size_t>(value) < names.size()) return;
  std::string valid;
  for (const char* item : names) append_item(valid, item);
  fail(DK_ERROR_VALUE, name, ": expected one of ", valid, ", got ", value);
}

void check_element_count(const char* name, std::span<const int64_t> sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(count, std::max(size, int64_t{1}), &count) || count > kLargestSize) {
      fail(DK_ERROR_SHAPE, name, ": expected sizes that do not overflow, got ",
           describe_list(sizes));
    }
  }
}

}  // namespace dk
