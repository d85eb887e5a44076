// What lies behind a dk_state, and what the layer shares with it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/error.h"
#include "core/structs.h"
#include "deltakern/state.h"
#include "platform/array.h"

namespace dk::objects {

// Throws the thread's last error again, after a dk_ call.
inline void check_status(dk_status status) {
  if (status != DK_OK) throw Error(status, dk_last_error());
}

// Checks the sizes, and returns C.
int64_t checked_channels(const dk_state_config& config);

// Throws unless the two have the same sizes, B aside. `source` names the owner of `expected`.
void check_same_heads(const char* name, const dk_state_config& given, const char* source,
                      const dk_state_config& expected);

}  // namespace dk::objects

struct dk_state {  // NOLINT(readability-identifier-naming)
  explicit dk_state(const dk_state_config& given);

  // The offset after that many more tokens. Throws if it overflows.
  [[nodiscard]] int64_t offset_after(int64_t tokens) const;

  // Gives `call` a workspace, which lasts at least as long as the result.
  [[nodiscard]] dk::Block lend_workspace(size_t bytes, dk_call& call);

  // Puts the state's tensors into an op's arguments.
  void attach(dk_causal_conv_args& args) const;
  void attach(dk_delta_rule_args& args) const;
  void attach(dk_mixer_args& args) const;

  dk_state_config config;
  dk::Array recurrent;
  dk::Array history;
  int64_t offset = 0;
  // In rising sizes. The outgrown ones stay, as a captured graph may point to them.
  std::vector<dk::Block> workspaces;
};
