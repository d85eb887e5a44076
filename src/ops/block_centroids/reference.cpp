// The block centroids and their gradient in float64. Every other kernel is tested against them.
#include <algorithm>
#include <cmath>

#include "ops/block_centroids/kernels.h"

namespace dk::block_centroids {
namespace {

double maximum(double a, double b) { return a > b || std::isnan(a) ? a : b; }

void run_channel(const Problem& p, int64_t row, int64_t d) {
  const int64_t size = p.positions.block_size;
  const int64_t first = p.positions.first(row);
  if (first < 0) return;
  int64_t count = first % size;
  double sum = count == 0 ? 0 : p.initial_state.load<double>(p.initial_state.offset(row, 0, d));
  double most = count == 0 ? 0 : p.initial_state.load<double>(p.initial_state.offset(row, 1, d));
  for (int64_t t = 0; t < p.tokens; ++t) {
    const auto key = p.keys.load<double>(p.keys.offset(row, t, d));
    sum += key;
    most = ++count == 1 ? key : maximum(most, key);
    if (count < size && t + 1 < p.tokens) continue;
    const bool padded = p.pad_zeros && count < size;
    const double mean = sum / static_cast<double>(padded ? size : count);
    p.centroids.store(p.centroids.offset(row, (first + t) / size, d),
                      (mean + (padded ? maximum(most, 0) : most)) / 2);
    if (count == size) count = 0, sum = most = 0;
  }
  if (!p.final_state) return;
  p.final_state.store(p.final_state.offset(row, 0, d), sum);
  p.final_state.store(p.final_state.offset(row, 1, d), most);
}

void run(const Problem& p, const Context& /*context*/) {
  for (int64_t row = 0; row < p.batch; ++row) {
    for (int64_t d = 0; d < p.channels; ++d) run_channel(p, row, d);
  }
}

void differentiate(const backward::Problem& p, int64_t row, int64_t block, int64_t d) {
  const Problem& f = p.forward;
  const int64_t size = f.positions.block_size;
  const int64_t begin = block * size;
  const int64_t end = std::min(begin + size, f.tokens);
  const int64_t zeros = f.pad_zeros ? begin + size - end : 0;
  const auto key = [&](int64_t t) { return f.keys.load<double>(f.keys.offset(row, t, d)); };
  double most = zeros > 0 ? 0 : -INFINITY;
  for (int64_t t = begin; t < end; ++t) most = maximum(most, key(t));
  double ties = most == 0 ? static_cast<double>(zeros) : 0;
  for (int64_t t = begin; t < end; ++t) ties += key(t) == most ? 1 : 0;
  const auto grad = p.grad_centroids.load<double>(p.grad_centroids.offset(row, block, d));
  const auto count = static_cast<double>(end - begin + zeros);
  for (int64_t t = begin; t < end; ++t) {
    p.grad_keys.store(p.grad_keys.offset(row, t, d),
                      grad / 2 * (1 / count + (key(t) == most ? 1 : 0) / ties));
  }
}

void run_backward(const backward::Problem& p, const Context& /*context*/) {
  const Problem& f = p.forward;
  for (int64_t row = 0; row < f.batch; ++row) {
    for (int64_t block = 0; block < ceil_div(f.tokens, f.positions.block_size); ++block) {
      for (int64_t d = 0; d < f.channels; ++d) differentiate(p, row, block, d);
    }
  }
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

constinit const Kernel<backward::Problem> backward::kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run_backward};

}  // namespace dk::block_centroids
