// The readers of linear attention and of the block index, for the table in ops.cpp.
#pragma once

#include "common/call.h"

namespace dk::bindings {

void linear_attention(Call& call);
void linear_attention_backward(Call& call);
void block_centroids(Call& call);
void block_centroids_backward(Call& call);
void block_topk(Call& call);
void superposition(Call& call);
void superposition_backward(Call& call);

}  // namespace dk::bindings
