#include "core/positions.h"

#include "core/arguments.h"
#include "core/error.h"
#include "core/sequence_checks.h"

namespace dk {

Positions read_positions(Arguments& arguments, int64_t batch, int64_t block_size, int64_t offset,
                         const dk_tensor* offsets) {
  if (block_size < 1 || block_size > Positions::kLargest) {
    fail(DK_ERROR_VALUE, "block_size: expected 1 to 2^56, got ", block_size);
  }
  if (offset < 0 || offset > Positions::kLargest) {
    fail(DK_ERROR_VALUE, "offset: expected 0 to 2^56, got ", offset);
  }
  check_sequence_count("B", batch);
  Positions positions = {.block_size = block_size, .offset = offset};
  View<1>& view = positions.offsets;
  arguments.input(view, "offsets", offsets, {kIndices, "B", {batch}});
  if (!view || arguments.device().type != DK_DEVICE_CPU) return positions;
  for (int64_t row = 0; row < batch; ++row) {
    if (const int64_t own = view.load_integer(view.offset(row)); own > Positions::kLargest) {
      fail(DK_ERROR_VALUE, "offsets: expected at most 2^56, got ", own, " for row ", row);
    }
  }
  return positions;
}

}  // namespace dk
