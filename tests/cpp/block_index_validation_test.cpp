// Bad input to the block index gets a clear error, and changes nothing.
#include <cmath>

#include "abi_fixture.h"

namespace dk::abi_test {
namespace {

class BlockIndexValidation : public AbiFixture {
 protected:
  // `valid` runs, and is refused once `change` has edited it.
  template <class Args, class Change>
  void refuses(dk_status (*op)(const Args*, const dk_call*), Args valid, dk_status status,
               const char* text, Change change) {
    EXPECT_EQ(op(&valid, nullptr), DK_OK) << dk_last_error();
    change(valid);
    EXPECT_TRUE(fails([&] { return op(&valid, nullptr); }, status, text));
  }

  dk_block_centroids_args centroids() {
    return {.struct_size = sizeof(dk_block_centroids_args),
            .keys = reals({1, 5, 2}),
            .centroids = reals({1, 3, 2}),
            .block_size = 2};
  }

  dk_superposition_args superposition() {
    return {.struct_size = sizeof(dk_superposition_args),
            .local = reals({1, 2, 4, 5}),
            .sparse = reals({1, 2, 4, 5}),
            .compressed = reals({1, 2, 4, 5}),
            .logits = reals({1, 4, 3}),
            .output = reals({1, 2, 4, 5})};
  }
};

TEST_F(BlockIndexValidation, Centroids) {
  const auto bad = [&](dk_status status, const char* text, auto change) {
    refuses(dk_block_centroids, centroids(), status, text, change);
  };
  bad(DK_ERROR_VALUE, "keys: expected a tensor", [](auto& a) { a.keys = nullptr; });
  bad(DK_ERROR_SHAPE, "keys: expected shape [B, T, D]", [&](auto& a) { a.keys = reals({5, 2}); });
  bad(DK_ERROR_VALUE, "block_size: expected 1 to", [](auto& a) { a.block_size = 0; });
  bad(DK_ERROR_VALUE, "offset: expected 0 to", [](auto& a) { a.offset = -2; });
  bad(DK_ERROR_SHAPE, "centroids: expected N >= 4", [](auto& a) { a.offset = 2; });
  bad(DK_ERROR_VALUE, "initial_state: expected a tensor", [](auto& a) { a.offset = 1; });
  bad(DK_ERROR_VALUE, "a tensor with offsets", [&](auto& a) { a.offsets = indices({0}); });
  bad(DK_ERROR_SHAPE, "[B, 2, D] = [1, 2, 2]", [&](auto& a) { a.final_state = reals({1, 2}); });
  bad(DK_ERROR_VALUE, "overlaps keys", [&](auto& a) { a.centroids = view(a.keys, 0, {1, 3, 2}); });

  dk_block_centroids_args forward = centroids();
  const dk_block_centroids_backward_args grads = {sizeof(grads), &forward, reals({1, 3, 2}),
                                                  reals({1, 5, 2})};
  refuses(dk_block_centroids_backward, grads, DK_ERROR_SHAPE, "grad_centroids: expected N >= 3",
          [&](auto& a) {
            a.grad_centroids = reals({1, 2, 2});
          });
  refuses(dk_block_centroids_backward, grads, DK_ERROR_VALUE, "offset: expected none in a backward",
          [&](auto&) { forward.offset = 2; });
}

TEST_F(BlockIndexValidation, Topk) {
  const auto bad = [&](dk_status status, const char* text, auto change) {
    const dk_block_topk_args args = {.struct_size = sizeof(args),
                                     .q = reals({1, 2, 2}),
                                     .centroids = reals({1, 1, 2}),
                                     .indices = indices({0, 0, 0, 0}, {1, 2, 2}),
                                     .block_size = 2};
    refuses(dk_block_topk, args, status, text, change);
  };
  const double infinity = INFINITY;
  bad(DK_ERROR_SHAPE, "[B, N, D] = [1, any, 2]", [&](auto& a) { a.centroids = reals({1, 1, 3}); });
  bad(DK_ERROR_DTYPE, "indices: expected a dtype", [&](auto& a) { a.indices = reals({1, 2, 2}); });
  bad(DK_ERROR_SHAPE, "[B, T, N] = [1, 2, 1]", [&](auto& a) { a.scores = reals({1, 2, 2}); });
  bad(DK_ERROR_SHAPE, "offsets: expected shape", [&](auto& a) { a.offsets = indices({0, 0}); });
  bad(DK_ERROR_VALUE, "at most 2^56", [&](auto& a) { a.offsets = indices({INT64_MAX}); });
  bad(DK_ERROR_VALUE, "scale: expected a finite", [&](auto& a) { a.scale = &infinity; });
  bad(DK_ERROR_VALUE, "in float32's range", [](auto& a) { a.distance_penalty = 1e39; });
  bad(DK_ERROR_VALUE, "distance_penalty: expected a", [](auto& a) { a.distance_penalty = NAN; });
  bad(DK_ERROR_SHAPE, "expected K <= N = 1", [](auto& a) { a.fill_future = 1; });
  bad(DK_ERROR_DTYPE, "indices: expected int64 for block 2147483648", [](auto& a) {
    edit(a.indices).dtype = DK_INT32;
    a.strict = 1;
    a.offset = int64_t{1} << 32;
  });
}

TEST_F(BlockIndexValidation, Superposition) {
  const auto bad = [&](dk_status status, const char* text, auto change) {
    refuses(dk_superposition, superposition(), status, text, change);
  };
  bad(DK_ERROR_VALUE, "weights: expected none beside", [](auto& a) { a.weights = a.logits; });
  bad(DK_ERROR_SHAPE, "[B, T, 3] or [B, H, T, 3]", [&](auto& a) { a.logits = reals({4, 3}); });
  bad(DK_ERROR_SHAPE, "[B, T, 3] = [1, 4, 3]", [&](auto& a) { a.logits = reals({1, 2, 3}); });
  bad(DK_ERROR_SHAPE, "sparse: expected shape", [&](auto& a) { a.sparse = reals({1, 2, 4, 4}); });
  bad(DK_ERROR_DTYPE, "the dtype of local", [](auto& a) { edit(a.sparse).dtype = DK_FLOAT32; });
  bad(DK_ERROR_VALUE, "overlaps sparse", [](auto& a) { a.output = a.sparse; });

  dk_superposition_args forward = superposition();
  const dk_superposition_backward_args grads = {.struct_size = sizeof(grads),
                                                .forward = &forward,
                                                .grad_output = reals({1, 2, 4, 5}),
                                                .grad_logits = reals({1, 4, 3})};
  refuses(dk_superposition_backward, grads, DK_ERROR_SHAPE, "grad_logits: expected shape [B, T, 3]",
          [&](auto& a) {
            a.grad_logits = reals({1, 2, 4, 3});
          });
  refuses(dk_superposition_backward, grads, DK_ERROR_VALUE, "grad_logits: expected none without",
          [&](auto&) { forward.logits = nullptr; });
  forward = superposition();
  refuses(dk_superposition_backward, grads, DK_ERROR_VALUE, "grad_weights: expected none without",
          [](auto& a) { a.grad_weights = a.grad_logits; });
}

}  // namespace
}  // namespace dk::abi_test
