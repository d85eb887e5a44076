#include "support/elements.h"

#include <type_traits>

#include "core/dtype.h"

namespace dk::test {
namespace {

// Calls `visit` with a value of the dtype's type, so that its loop is compiled for that type.
template <class Visit>
void with_type(dk_dtype dtype, Visit visit) {
  if (dtype == DK_FLOAT32) visit(float{});
  if (dtype == DK_BFLOAT16) visit(BFloat16{});
  if (dtype == DK_FLOAT16) visit(Float16{});
  if (dtype == DK_FLOAT64) visit(double{});
  if (dtype == DK_INT32) visit(int32_t{});
  if (dtype == DK_INT64) visit(int64_t{});
  if (dtype == DK_BOOL) visit(uint8_t{});
  if (dtype == DK_UINT32) visit(uint32_t{});
}

template <class T>
DK_INLINE T narrow(double value) {
  if constexpr (std::is_class_v<T>) {
    return from_float<T>(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

template <class T>
DK_INLINE double widen(T element) {
  if constexpr (std::is_class_v<T>) {
    return to_float(element);
  } else {
    return static_cast<double>(element);
  }
}

}  // namespace

const char* name_of_dtype(dk_dtype dtype) {
  constexpr const char* kNames[] = {"none",  "fp32",  "bf16", "fp16",  "fp64",
                                    "int32", "int64", "bool", "uint32"};
  return kNames[dtype];
}

bool is_floating(dk_dtype dtype) { return dtype >= DK_FLOAT32 && dtype <= DK_FLOAT64; }

void encode(std::span<const double> values, dk_dtype dtype, std::byte* row, int64_t stride) {
  with_type(dtype, [=]<class T>(T) {
    T* elements = reinterpret_cast<T*>(row);
    for (int64_t i = 0; i < std::ssize(values); ++i) elements[i * stride] = narrow<T>(values[i]);
  });
}

void decode(const std::byte* row, int64_t stride, dk_dtype dtype, std::span<double> values) {
  with_type(dtype, [=]<class T>(T) {
    const T* elements = reinterpret_cast<const T*>(row);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = widen(elements[i * stride]);
  });
}

void round_to(dk_dtype dtype, std::span<double> values) {
  with_type(dtype, [=]<class T>(T) {
    for (double& value : values) value = widen(narrow<T>(value));
  });
}

}  // namespace dk::test
