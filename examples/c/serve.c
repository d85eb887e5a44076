/* Serves two sequences on the CPU: prefill, draft tokens, a roll-back, then batched decode. The
 * outputs must be those of the reference back end on the accepted text alone. */
#define _POSIX_C_SOURCE 200112L /* posix_memalign */

#include <deltakern/deltakern.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KEY_HEADS = 2, HEADS = 4, DIM = 16, WIDTH = 4 };
enum { CHANNELS = (2 * KEY_HEADS + HEADS) * DIM, OUTPUTS = HEADS * DIM };
enum { SEQUENCES = 2, SLOTS = 3, JOURNAL = 4, DRAFTS = 3, STEPS = 6, MAX_TOKENS = 64 };

/* Ids of tokens, packed one sequence after another, and the mixer's output for each. */
typedef struct Batch {
  int32_t sequences;
  int32_t cu_seqlens[SEQUENCES + 1];
  int32_t tokens[MAX_TOKENS];
  float y[MAX_TOKENS][OUTPUTS];
} Batch;

static void check(dk_status status) {
  if (status == DK_OK) return;
  fprintf(stderr, "deltakern: %s\n", dk_last_error());
  exit(1);
}

static void* allocate(size_t bytes) {
  void* memory = NULL;
  if (posix_memalign(&memory, DK_WORKSPACE_ALIGNMENT, bytes + 1)) abort(); /* Never empty. */
  return memset(memory, 0, bytes);
}

static dk_tensor dense(void* data, dk_dtype dtype, const int64_t* shape, int32_t ndim) {
  dk_tensor tensor = {.data = data, .dtype = dtype, .ndim = ndim};
  int64_t stride = 1;
  for (int32_t axis = ndim - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}
#define DENSE(data, dtype, ...) \
  dense(data, dtype, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* Stands in for a model's weights and projections: values in [-1, 1) that depend on the seed. */
static void fill(float* values, int count, uint32_t seed) {
  for (int i = 0; i < count; ++i) {
    seed = (seed ^ (seed >> 15)) * 2654435761U + 1;
    values[i] = (float)(seed >> 8) / (1 << 23) - 1;
  }
}

/* Runs the mixer on a batch. `args` has the states, if any. */
static void mix(Batch* batch, dk_mixer_args args, const char* backend) {
  static float qkv[MAX_TOKENS][CHANNELS], z[MAX_TOKENS][OUTPUTS];
  static float a[MAX_TOKENS][HEADS], b[MAX_TOKENS][HEADS];
  const int32_t count = batch->cu_seqlens[batch->sequences];
  for (int t = 0; t < count; ++t) {
    const uint32_t seed = 4 * batch->tokens[t];
    fill(qkv[t], CHANNELS, seed);
    fill(z[t], OUTPUTS, seed + 1);
    fill(a[t], HEADS, seed + 2);
    fill(b[t], HEADS, seed + 3);
  }
  float conv_weight[CHANNELS * WIDTH], a_log[HEADS] = {-4, -3, -2, -1}, dt_bias[HEADS] = {0};
  fill(conv_weight, CHANNELS * WIDTH, 12345);

  const dk_tensor tensors[] = {DENSE(qkv, DK_FLOAT32, 1, count, CHANNELS),
                               DENSE(z, DK_FLOAT32, 1, count, HEADS, DIM),
                               DENSE(a, DK_FLOAT32, 1, count, HEADS),
                               DENSE(b, DK_FLOAT32, 1, count, HEADS),
                               DENSE(conv_weight, DK_FLOAT32, CHANNELS, WIDTH),
                               DENSE(a_log, DK_FLOAT32, HEADS),
                               DENSE(dt_bias, DK_FLOAT32, HEADS),
                               DENSE(batch->cu_seqlens, DK_INT32, batch->sequences + 1),
                               DENSE(batch->y, DK_FLOAT32, 1, count, HEADS, DIM)};
  args.struct_size = sizeof args;
  args.qkv = &tensors[0];
  args.z = &tensors[1];
  args.g = &tensors[2];
  args.beta = &tensors[3];
  args.conv_weight = &tensors[4];
  args.a_log = &tensors[5];
  args.dt_bias = &tensors[6];
  args.cu_seqlens = &tensors[7];
  args.y = &tensors[8];
  args.key_heads = KEY_HEADS;
  args.decay_form = DK_DECAY_SOFTPLUS;
  args.gate_form = DK_GATE_SIGMOID;

  dk_call call = {.struct_size = sizeof call, .backend = backend};
  dk_plan plan = {.struct_size = sizeof plan};
  check(dk_mixer_plan(&args, &call, &plan));
  call.workspace = allocate(plan.workspace_bytes); /* An engine would keep it. */
  call.workspace_bytes = plan.workspace_bytes;
  check(dk_mixer(&args, &call));
  free(call.workspace);
}

/* Gives each sequence `lengths[n]` new tokens, and adds the first `kept[n]` to its text. */
static void advance(Batch* texts, dk_mixer_args states, const int32_t* lengths,
                    const int32_t* kept) {
  static int32_t next_token = 1;
  Batch batch = {.sequences = SEQUENCES};
  for (int n = 0; n < SEQUENCES; ++n) batch.cu_seqlens[n + 1] = batch.cu_seqlens[n] + lengths[n];
  for (int t = 0; t < batch.cu_seqlens[SEQUENCES]; ++t) batch.tokens[t] = next_token++;
  mix(&batch, states, NULL);
  for (int n = 0; n < SEQUENCES; ++n) {
    const int32_t from = batch.cu_seqlens[n], to = texts[n].cu_seqlens[1];
    memcpy(&texts[n].tokens[to], &batch.tokens[from], kept[n] * sizeof batch.tokens[0]);
    memcpy(texts[n].y[to], batch.y[from], kept[n] * sizeof batch.y[0]);
    texts[n].cu_seqlens[1] += kept[n];
  }
}

/* The relative error of a text's outputs, against one call of the reference with no state. */
static double error_of(const Batch* text) {
  Batch expected = *text;
  mix(&expected, (dk_mixer_args){0}, "reference");
  double difference = 0, norm = 0;
  for (int t = 0; t < text->cu_seqlens[1]; ++t) {
    for (int i = 0; i < OUTPUTS; ++i) {
      difference += pow(text->y[t][i] - expected.y[t][i], 2);
      norm += pow(expected.y[t][i], 2);
    }
  }
  return sqrt(difference / norm);
}

int main(void) {
  static float state[SLOTS][HEADS][DIM][DIM], history[SLOTS][CHANNELS][WIDTH - 1];
  int64_t width = 0;
  check(dk_mixer_journal_width(KEY_HEADS, HEADS, DIM, DIM, 0, &width));
  float* journal = allocate(sizeof(float) * SLOTS * KEY_HEADS * JOURNAL * width);
  int32_t slot_of_sequence[SEQUENCES] = {2, 0}, rejected[SEQUENCES] = {0};

  const dk_tensor state_pool = DENSE(state, DK_FLOAT32, SLOTS, HEADS, DIM, DIM);
  const dk_tensor history_pool = DENSE(history, DK_FLOAT32, SLOTS, CHANNELS, WIDTH - 1);
  const dk_tensor journal_pool = DENSE(journal, DK_FLOAT32, SLOTS, KEY_HEADS, JOURNAL, width);
  const dk_tensor slot_tensor = DENSE(slot_of_sequence, DK_INT32, SEQUENCES);
  const dk_tensor rejected_tensor = DENSE(rejected, DK_INT32, SEQUENCES);
  const dk_slots slots = {.struct_size = sizeof slots, .read = &slot_tensor};
  const dk_mixer_args states = {.state = &state_pool,
                                .conv_state = &history_pool,
                                .slots = &slots,
                                .journal = &journal_pool,
                                .rejected = &rejected_tensor};

  static Batch texts[SEQUENCES] = {{.sequences = 1}, {.sequences = 1}};
  const int32_t prompts[] = {37, 13}, drafts[] = {DRAFTS, DRAFTS}, accepted[] = {2, 0};
  const int32_t ones[] = {1, 1};
  advance(texts, states, prompts, prompts);
  advance(texts, states, drafts, accepted);
  /* The roll-back is an argument of the next call. */
  for (int n = 0; n < SEQUENCES; ++n) rejected[n] = drafts[n] - accepted[n];
  for (int step = 0; step < STEPS; ++step) {
    advance(texts, states, ones, ones);
    memset(rejected, 0, sizeof rejected);
  }
  free(journal);

  int failed = 0;
  for (int n = 0; n < SEQUENCES; ++n) {
    const double error = error_of(&texts[n]);
    printf("sequence %d: %d tokens, relative error %.1e\n", n, texts[n].cu_seqlens[1], error);
    failed |= !(error < 1e-5);
  }
  return failed;
}
