// The builds of the chunked kernel. Each is instantiated in a file of its own, to compile in
// parallel.
#pragma once

#include <algorithm>
#include <array>

#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/box.h"

namespace dk::delta_rule::chunked {

// kPremixed is per channel too, with the schedule's Mixes.
enum class Gates { kPerHead, kPerChannel, kPremixed };

template <class T, Gates kGates>
void launch_portable(Scans scans, const Context& context, const Schedule& schedule,
                     bool summarises);

template <Gates kGates, int kValues>
void launch_hopper(Scans scans, const Context& context, const Schedule& schedule, bool summarises);

// Fills the Mixes, on Hopper.
void launch_mixes(const Problem& p, const Context& context, const Mixes& mixes);

// What the Hopper kernels move by TMA. Gates given per head are not among it.
struct BoxedTensors {
  BoxedTensors(const Problem& p, int tokens) {
    const auto box = [&](const View<4>& view, int64_t heads, int64_t channels) {
      return cuda::BoxedTensor{
          view, {p.sequences.batch, p.sequences.tokens, heads, channels}, tokens};
    };
    q = box(p.q, p.key_heads, p.key_dim);
    k = box(p.k, p.key_heads, p.key_dim);
    v = box(p.v, p.value_heads, p.value_dim);
    o = box(p.o, p.value_heads, p.value_dim);
    if (p.g_per_channel) g = box(p.g, p.value_heads, p.key_dim);
    if (p.erase_per_channel) erase = box(p.erase, p.value_heads, p.key_dim);
    if (p.write_per_channel) write = box(p.write, p.value_heads, p.value_dim);
  }

  [[nodiscard]] bool are_addressable() const {
    return std::ranges::all_of(std::array{&q, &k, &v, &o, &g, &erase, &write}, [](auto* tensor) {
      return !tensor->view || tensor->is_addressable();
    });
  }

  cuda::BoxedTensor q{}, k{}, v{}, o{}, g{}, erase{}, write{};
};

}  // namespace dk::delta_rule::chunked
