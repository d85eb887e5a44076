/* deltakern: kernels for linear-recurrent attention. This file includes the whole C ABI.
 *
 * Conventions
 * - Zero-initialise a struct, set `struct_size` to its sizeof, then set what you need. Zero and
 *   NULL always mean "absent" or "the default". Structs only ever grow at the end.
 * - Set fields by name, but never a `reserved` one: a later release may give it a use and a name.
 * - An op's switches are integer fields, which any value but 0 turns on.
 * - The caller owns every tensor, the workspace and the stream.
 * - A CUDA call neither allocates, synchronises nor reads device memory on the host, so it can be
 *   captured in a CUDA graph.
 * - WebGPU calls ignore the stream, and webgpu.h says when they run.
 * - Strings that the library returns last as long as the process, unless noted.
 * - A refused call has written nothing. Every function is thread-safe.
 * - The state and layer objects own memory, and their headers say where they differ from this.
 */
#ifndef DELTAKERN_DELTAKERN_H_
#define DELTAKERN_DELTAKERN_H_

#include "deltakern/affine_matmul.h"
#include "deltakern/base.h"
#include "deltakern/block_index.h"
#include "deltakern/causal_conv.h"
#include "deltakern/delta_rule.h"
#include "deltakern/gated_norm.h"
#include "deltakern/layer.h"
#include "deltakern/linear_attention.h"
#include "deltakern/mixer.h"
#include "deltakern/runtime.h"
#include "deltakern/state.h"
#include "deltakern/webgpu.h"

#endif /* DELTAKERN_DELTAKERN_H_ */
