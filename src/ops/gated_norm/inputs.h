// The part of the norm's validation that its backward pass shares.
#pragma once

#include "core/arguments.h"
#include "ops/gated_norm/problem.h"

namespace dk::gated_norm {

// Reads the tensors that have x's shape, each into a view of four axes.
class RowArguments {
 public:
  // Checks the options and inputs of a forward call, and fills them in.
  RowArguments(const dk_gated_norm_args& args, Arguments& arguments, Problem& p);

  void input(View<4>& view, const char* name, const dk_tensor* tensor, DTypes dtypes);
  void output(View<4>& view, const char* name, const dk_tensor* tensor, DTypes dtypes,
              const char* in_place = nullptr);

 private:
  template <class Read>
  void read(View<4>& view, DTypes dtypes, Read action) const;

  Arguments& arguments_;
  int rank_ = 0;
  int64_t shape_[4] = {kAnySize, kAnySize, kAnySize, kAnySize};  // x's, at the end
};

}  // namespace dk::gated_norm
