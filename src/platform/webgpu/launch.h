// Records one dispatch of a WGSL shader. ops/gated_norm/webgpu is a short example.
//
// A shader defines `fn run(group: i32, thread: i32)`. It sees prelude.wgsl, the files that it names
// in `#include "path under src"` lines, and what the launch declares:
//
//   constant("WIDTH", 4)   const WIDTH: i32, or a bool. THREADS is the workgroup's size.
//   param("rows", n)       params.rows, an i32 or an f32
//   input("x", ...)        x_present(), x_dtype(), params.x_stride0, params.x_stride1, ...
//                          x_at(i, j, ...)  the position of an element, which the rest take:
//                          x_load(at) -> f32, x_load4(at) -> vec4f     floating dtypes
//                          x_integer(at) -> i32                        int64 saturates
//                          x_word(at) -> u32, x_word4(at) -> vec4u     4-byte dtypes
//   output("x", ...)       those, and x_store(at, f32), x_store4(at, vec4f),
//                          x_store_integer(at, i32)
//
// The functions that end in 4 take four neighbours on the last axis, from an index that is a
// multiple of 4. An absent tensor loads zeros and ignores stores.
//
// Each set of constants and kFixed tensors is a pipeline of its own, built on first use. Launches
// run in order, and each sees what earlier ones wrote. If a call throws, none of its launches runs,
// so a row may be refused at any of them.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/kernel.h"
#include "core/sequences.h"
#include "core/view.h"
#include "platform/webgpu/limits.h"

namespace dk::webgpu {

enum class Access {
  kAny,    // One pipeline takes every dtype and layout, and an absent tensor.
  kFixed,  // Those are compiled in, aligned rows move as vectors, and absence takes no binding.
};

using Shape = std::initializer_list<int64_t>;

class Launch {
 public:
  // `shader` is a path under src. Every adapter takes 256 threads.
  Launch(const Context& context, std::string_view shader, int threads);

  Launch& constant(std::string_view name, std::integral auto value) {
    return add_constant(name, static_cast<int64_t>(value), std::same_as<decltype(value), bool>);
  }

  Launch& param(std::string_view name, std::integral auto value) {
    return add_integer(name, static_cast<int64_t>(value));
  }
  Launch& param(std::string_view name, std::floating_point auto value) {
    return add_float(name, static_cast<float>(value));
  }

  // `shape` has one size for each axis, and bounds what the shader touches. To split work that is
  // past Limits::binding_bytes, launch on parts of the view.
  template <int kRank>
  Launch& input(std::string_view name, const View<kRank>& view, Shape shape,
                Access access = Access::kAny) {
    return add_tensor(name, view.data, view.dtype, view.stride, shape, access, false);
  }
  template <int kRank>
  Launch& output(std::string_view name, const View<kRank>& view, Shape shape,
                 Access access = Access::kAny) {
    return add_tensor(name, view.data, view.dtype, view.stride, shape, access, true);
  }

  // What platform/webgpu/sequences.wgsl needs. It takes five bindings.
  Launch& sequences(const Sequences& sequences);

  // Any count below 2^31, whatever the adapter's limit for one dimension. 0 does nothing.
  // Throws DK_ERROR_UNSUPPORTED, with the limit's name, if the adapter cannot run the launch.
  void run(int64_t groups);

  struct Constant {
    std::string name;
    int32_t value;
    bool is_bool;
  };
  struct Param {
    std::string name;
    uint32_t bits;
    bool is_float;
  };
  struct Tensor {
    std::string name;
    dk_dtype dtype;
    int rank;
    int32_t strides[DK_MAX_DIMS];
    uintptr_t first, begin, end;  // Addresses: of element 0, and the span. All 0 if it is empty.
    bool fixed, vectors, output;
    bool writable;  // An output, or in the same buffer as one.

    [[nodiscard]] bool bound() const { return !fixed || dtype != 0; }
  };
  // All that the shader's source depends on.
  struct Declarations {
    std::string shader;
    int threads;
    std::vector<Constant> constants;
    std::vector<Param> params;
    std::vector<Tensor> tensors;
  };

 private:
  Launch& add_constant(std::string_view name, int64_t value, bool is_bool);
  Launch& add_integer(std::string_view name, int64_t value);
  Launch& add_float(std::string_view name, float value);
  Launch& add_tensor(std::string_view name, const void* data, dk_dtype dtype,
                     std::span<const int64_t> strides, Shape shape, Access access, bool output);

  Context context_;
  Declarations declared_;
};

// Whether one binding can hold the view.
bool fits_binding(dk_device device, dk_dtype dtype, std::span<const int64_t> strides, Shape shape);

template <int kRank>
bool fits_binding(dk_device device, const View<kRank>& view, Shape shape) {
  return fits_binding(device, view.dtype, view.stride, shape);
}

}  // namespace dk::webgpu
