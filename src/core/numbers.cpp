#include "core/numbers.h"

#include <cfloat>
#include <cmath>

#include "core/error.h"

namespace dk {

double read_finite(const char* name, double value) {
  if (std::abs(value) <= FLT_MAX) return value;
  fail(DK_ERROR_VALUE, name, ": expected a finite number in float32's range, got ", value);
}

double read_eps(const char* name, const double* given) {
  const double eps = given != nullptr ? *given : 1e-6;
  if (eps >= 0 && std::isfinite(eps)) return eps;
  fail(DK_ERROR_VALUE, name, ": expected a finite number, 0 or more, got ", eps);
}

double read_scale(const double* given, int64_t channels) {
  if (given != nullptr) return read_finite("scale", *given);
  return 1 / std::sqrt(static_cast<double>(channels));
}

}  // namespace dk
