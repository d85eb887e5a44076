// Calls of the block index's ops, with random inputs.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/call.h"

namespace dk::test {

enum class Gates { kSharedLogits, kLogits, kSharedWeights, kWeights, kNone };

inline const char* gradient_name(Gates gates) {
  return gates <= Gates::kLogits ? "grad_logits" : "grad_weights";
}

// Each op reads the fields that it has.
struct BlockIndexCase {
  int64_t batch = 2;
  int64_t heads = 3;
  int64_t tokens = 37;
  int64_t channels = 16;
  int64_t block_size = 4;
  int64_t blocks = -1;  // N. -1: as many as the tokens reach.
  int64_t top_k = 5;
  int64_t offset = 0;
  Integers offsets;
  bool pad_zeros = false;
  bool strict = false;
  bool fill_future = false;
  double penalty = 0.5;
  Gates gates = Gates::kSharedLogits;
  bool coarse = false;  // The inputs are -1, 0 or 1 and the scale is 1/4, so that many results tie.
  dk_dtype dtype = DK_FLOAT32;
  dk_dtype other_dtype = 0;  // Of centroids, gates and their gradients. 0: `dtype`.
  dk_dtype index_dtype = DK_INT64;
  Layout layout = Layout::kDense;
  uint64_t seed = 1;
};

// Tensors go by their names in the ABI. All outputs but the state are in `gradients`.
class BlockIndexCall : public Call {
 public:
  BlockIndexCall(std::string op, const BlockIndexCase& given);

  [[nodiscard]] std::unique_ptr<Call> clone() const override;
  [[nodiscard]] Entry bind(Placer& placer) const override;
  std::vector<Tensor*> token_inputs() override { return {}; }

  Tensor& out(const std::string& name);
  void drop(const std::string& output_name);

  BlockIndexCase spec;  // Its options may be edited.
  std::optional<double> scale;
  std::map<std::string, Tensor> in;

 private:
  [[nodiscard]] Entry bind_centroids(Placer& placer) const;
  [[nodiscard]] Entry bind_topk(Placer& placer) const;
  [[nodiscard]] Entry bind_superposition(Placer& placer) const;
  const dk_tensor* place(Placer& placer, const char* name) const;

  std::string op_;
};

}  // namespace dk::test
