#include <algorithm>
#include <limits>

#include "ops/linear_attention/cuda/chunked/job.h"
#include "ops/linear_attention/cuda/wide/pipeline.h"
#include "platform/cuda/device.h"

namespace dk::linear_attention::wide {
namespace {

// Scores cost in proportion to a chunk's length, and states in inverse proportion.
int chunk_size(const Problem& p) {
  const auto [narrower, wider] = std::minmax(p.key_dim, p.value_dim);
  const auto balanced = round_up<int64_t>(lesser(4 * narrower, 2 * wider), kTileRows);
  const auto whole = round_up<int64_t>(greater<int64_t>(p.sequences.tokens, 1), kSide);
  return static_cast<int>(std::min({balanced, whole, int64_t{kMostChunkTokens}}));
}

int64_t positions_of(const Sequences& sequences) {
  return sequences.cu_seqlens ? sequences.tile_count(kSide) * kSide
                              : round_up<int64_t>(sequences.tokens, kSide);
}

int planes_of(dk_dtype dtype) {
  if (dtype == DK_BFLOAT16) return 1;
  return dtype == DK_FLOAT16 ? 2 : 3;
}

// Sets all that follows from the tile's width and the wanted number of parts.
void cut(Product& product, int64_t columns, int tile_columns, int64_t steps, int64_t parts) {
  product.tile_columns = tile_columns;
  product.tiles = product.row_tiles * static_cast<int>(ceil_div<int64_t>(columns, tile_columns));
  if (product.triangular) {
    product.tiles = 0;
    for (int i = 0; i < product.row_tiles; ++i) product.tiles += i * kTileRows / tile_columns + 1;
  }
  const int64_t part_steps = ceil_div(steps, parts);
  product.part_depth = static_cast<int>(part_steps * kSide);
  product.parts = static_cast<int>(ceil_div(steps, part_steps));
  product.jobs = product.chunks.slots * product.chunks.heads * product.parts * product.tiles;
}

// Roughly, on an H100.
int64_t cycles_of(const Product& product, int multiprocessors) {
  constexpr int64_t kLaunch = 5000;
  constexpr int64_t kBytesPerCycle = 1500;
  const int64_t step = product.tile_columns == kBroadTile ? 1100 : 680;
  const int64_t pairs = product.planes * (product.planes + 1) / 2;
  const int64_t job = step * (product.part_depth / kSide * pairs + 1);
  const int64_t part_bytes = int64_t{product.jobs} * kTileRows * product.tile_columns * 4;
  return ceil_div(product.jobs, multiprocessors) * job +
         (product.parts > 1 ? kLaunch + part_bytes / kBytesPerCycle : 0);
}

}  // namespace

Verdict supports(const Problem& p, const Context& context, std::initializer_list<View<4>> others) {
  constexpr double kMostCount = 1 << 30;
  if (p.history) return declines("it keeps no history");
  if (context.invariant) return declines("its sums depend on the batch");
  // Bounds on rows, on one chunk's or state's runs of eight, and on blocks and jobs.
  const int size = chunk_size(p);
  const auto longest = static_cast<double>(std::max({p.key_dim, p.value_dim, int64_t{size}}));
  const double eights = longest * static_cast<double>(greater<int64_t>(p.value_dim, size) + 8) / 8;
  const auto slots = static_cast<double>(greater(p.sequences.tile_count(size), p.sequences.count));
  if (static_cast<double>(positions_of(p.sequences)) > kMostCount || eights > kMostCount ||
      slots * static_cast<double>(p.heads) * (eights / 64 + size) > kMostCount) {
    return declines("its counts have 32 bits");
  }
  // The copy of a packed sequence is padded to a whole square.
  const int64_t fewest_tokens = p.sequences.cu_seqlens ? 16 : 5;
  if (p.sequences.batch * p.sequences.tokens < fewest_tokens * p.sequences.count) {
    return defers("the sequences are short");
  }
  // Measured on an H100.
  const int64_t tokens = p.sequences.tokens;
  const int64_t widest_narrow_key = tokens > size ? 2048 : greater<int64_t>(256, tokens - 1);
  if (p.key_dim <= widest_narrow_key && chunked::supports(p, others).kind == Verdict::kAccepts) {
    return defers("the keys are narrow");
  }
  return accepts();
}

Pipeline::Pipeline(const Problem& p, const Context& context, const Multiplier& multiplier,
                   bool launches)
    : p_(p), context_(context), multiplier_(multiplier), launches_(launches) {
  const int size = chunk_size(p);
  frame_ = {.chunks = {p.sequences, static_cast<int>(p.heads), size,
                       static_cast<int>(p.sequences.tile_count(size)),
                       static_cast<int>(positions_of(p.sequences))},
            .decay = {.per_head = p.decay, .logarithmic = !p.decay, .last = p.decay_last ? 1 : 0},
            .planes = planes_of(p.q.dtype),
            .scale = static_cast<float>(p.scale),
            .strict = p.strict};
  if (p.g_per_token) {
    auto* levels = take<double>(frame_.chunks.slots * p.heads * (size + 1));
    frame_.decay.levels = levels;
    launch(fill_levels, p.g, levels);
  } else if (p.g) {
    frame_.decay.per_head = {p.g.data, p.g.dtype, {p.g.stride[2]}};
  }
}

Matrix Pipeline::take_matrix(dk_dtype dtype, Rows rows, int64_t heads, int64_t channels,
                             int copies) {
  const bool of_states = rows == Rows::kKeys;
  const int64_t batches = of_states ? frame_.chunks.slots : p_.sequences.batch;
  const int64_t count = of_states ? p_.key_dim : frame_.chunks.positions;
  const int64_t each = count * channels;
  void* data = take<char>(copies * batches * heads * each * size_of(dtype));
  return {{{data, dtype, {heads * each, channels, each, 1}},
           {copies * batches, count, heads, channels},
           kSide},
          rows,
          static_cast<int>(batches)};
}

Matrix Pipeline::given_tokens(const View<4>& view, int64_t heads, int64_t channels) const {
  return {{view, {p_.sequences.batch, p_.sequences.tokens, heads, channels}, kSide}, Rows::kTokens};
}

// Only where a sequence is one chunk, and so its number is its slot.
Matrix Pipeline::given_states(const View<4>& view) const {
  const View<4> swapped = {
      view.data, view.dtype, {view.stride[0], view.stride[2], view.stride[1], view.stride[3]}};
  return {{swapped, {p_.sequences.count, p_.key_dim, p_.heads, p_.value_dim}, kSide}, Rows::kKeys};
}

// Packed tokens are always copied: a square past a sequence's end would hold the next one's.
bool Pipeline::is_operand(const Matrix& given) const {
  return frame_.planes == 1 && given.tensor.view.dtype == DK_BFLOAT16 && !p_.sequences.cu_seqlens &&
         given.tensor.is_addressable() && given.tensor.size[3] % 8 == 0;
}

Matrix Pipeline::staged(const View<4>& view, int64_t heads, int64_t channels, Weight weight) {
  const Matrix to = take_matrix(DK_BFLOAT16, Rows::kPositions, heads,
                                round_up<int64_t>(channels, 8), frame_.planes);
  launch(stage, Staging{{view, channels}, weight, to});
  return to;
}

Matrix Pipeline::operand(const View<4>& view, int64_t heads, int64_t channels) {
  const Matrix given = given_tokens(view, heads, channels);
  return is_operand(given) ? given : staged(view, heads, channels, Weight::kNone);
}

Matrix Pipeline::weighted(const View<4>& view, const Matrix& plain, Weight weight) {
  if (!p_.g && !p_.decay && (weight == Weight::kWrite || p_.scale == 1)) return plain;
  return staged(view, p_.heads, p_.value_dim, weight);
}

Product Pipeline::plan(std::initializer_list<Term> terms, Rows rows, int64_t columns,
                       dk_dtype dtype, bool triangular, bool may_split) const {
  Product product = {.chunks = frame_.chunks, .planes = frame_.planes, .triangular = triangular};
  product.row_tiles = static_cast<int>(
      ceil_div<int64_t>(rows == Rows::kKeys ? p_.key_dim : frame_.chunks.size, kTileRows));
  int64_t steps = 0;
  for (const Term& term : terms) {
    if (!term.a) continue;
    product.terms[product.term_count++] = term;
    const int64_t depth =
        term.depth == Depth::kChannels ? term.a.tensor.size[3] : frame_.chunks.size;
    steps += ceil_div<int64_t>(depth, kSide);
  }

  const int multiprocessors = cuda::device_info(context_.device.index).multiprocessors;
  const int widest =
      frame_.planes == 1 && dtype != DK_FLOAT16 ? multiplier_.widest_tile : kNarrowTile;
  int64_t fewest_cycles = std::numeric_limits<int64_t>::max();
  int best_width = kNarrowTile;
  int best_parts = 1;
  for (int width = kNarrowTile; width <= widest; width *= 2) {
    cut(product, columns, width, steps, 1);
    const int whole_jobs = greater(product.jobs, 1);
    for (int waves = 0; waves <= (may_split ? 3 : 0); ++waves) {
      const int parts = greater(waves * multiprocessors / whole_jobs, 1);
      cut(product, columns, width, steps, parts);
      const int64_t cycles = cycles_of(product, multiprocessors);
      if (cycles >= fewest_cycles) continue;
      fewest_cycles = cycles;
      best_width = width;
      best_parts = parts;
    }
  }
  cut(product, columns, best_width, steps, best_parts);
  return product;
}

void Pipeline::run(const Product& product) const {
  if (launches_ && product.jobs > 0 && p_.sequences.tokens > 0) multiplier_.run(product, context_);
}

Matrix Pipeline::into_floats(const Term& term, Rows rows, int64_t columns, bool triangular) {
  columns = round_up<int64_t>(columns, 8);
  Product product =
      plan({term}, rows, columns, DK_FLOAT32, triangular, term.depth == Depth::kChannels);
  const Matrix out = take_matrix(DK_FLOAT32, rows, p_.heads, columns, product.parts);
  product.out = out;
  run(product);
  if (launches_ && product.parts > 1) {
    add_parts(out.pointer<float>({}), product.parts, out.batches * out.tensor.view.stride[0],
              context_);
  }
  return out;
}

Matrix Pipeline::product(const Term& term, Rows rows, int64_t columns) {
  return into_floats(term, rows, columns, false);
}

Matrix Pipeline::scores(const Matrix& a, const Matrix& b) {
  return into_floats({a, b, Form::kABt}, Rows::kPositions, frame_.chunks.size, true);
}

void Pipeline::write_product(std::initializer_list<Term> terms, const View<4>& out,
                             int64_t channels) {
  Product product = plan(terms, Rows::kTokens, channels, out.dtype);
  product.out = given_tokens(out, p_.heads, channels);
  run(product);
}

Matrix Pipeline::carry(Scan scan, const View<4>& start, const View<4>& end, const Matrix& keys,
                       const Matrix& values) {
  const bool one_chunk = !chains() && !p_.sequences.cu_seqlens && p_.sequences.tokens > 0;
  Term sum = {keys, values, Form::kAtB, Depth::kTokens};
  if (!start && !chains() && !end) return {};
  if (!start && one_chunk) {
    Product product = plan({sum}, Rows::kKeys, p_.value_dim, end.dtype);
    product.out = given_states(end);
    run(product);
    return {};
  }

  scan.keys = static_cast<int>(p_.key_dim);
  scan.start = {start, p_.value_dim};
  scan.end = {end, p_.value_dim};
  if (!end) sum.skipped = {.first = scan.reverse, .last = !scan.reverse};
  if (needs_values(end)) scan.sums = product(sum, Rows::kKeys, p_.value_dim);
  const bool in_place = one_chunk && start.data != end.data && is_operand(given_states(start));
  if (!in_place && (start || chains())) {
    scan.states = take_operand(Rows::kKeys, round_up<int64_t>(p_.value_dim, 8));
  }
  if (scan.states || end || scan.dots != nullptr) launch(wide::scan, scan);
  return in_place ? given_states(start) : scan.states;
}

}  // namespace dk::linear_attention::wide
