/* deltakern.h compiles as C99, and the call in docs/c-api.md gives the result shown there. */
#include <stdio.h>

#include "deltakern/deltakern.h"

int main(void) {
  float x[3] = {1, 2, 3};
  float w[2] = {10, 1};
  float y[3] = {0};
  dk_tensor xt = {
      .data = x, .dtype = DK_FLOAT32, .ndim = 3, .shape = {1, 3, 1}, .strides = {3, 1, 1}};
  dk_tensor wt = {.data = w, .dtype = DK_FLOAT32, .ndim = 2, .shape = {1, 2}, .strides = {2, 1}};
  dk_tensor yt = xt;
  yt.data = y;
  dk_causal_conv_args args = {.struct_size = sizeof args, .x = &xt, .weight = &wt, .y = &yt};
  if (dk_causal_conv(&args, NULL) != DK_OK) {
    puts(dk_last_error());
    return 1;
  }
  printf("y = %g %g %g\n", y[0], y[1], y[2]);
  return y[0] == 1 && y[1] == 12 && y[2] == 23 ? 0 : 1;
}
