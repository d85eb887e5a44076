/* deltakern: kernels for linear-recurrent attention. This file is the whole C ABI.
 *
 * Conventions
 * - Zero-initialise a struct, set `struct_size` to its sizeof, then set what you need. Zero and
 *   NULL always mean "absent" or "the default". Structs only ever grow at the end.
 * - The caller owns every tensor, the workspace and the stream.
 * - A CUDA call neither allocates, synchronises nor reads device memory on the host, so it can be
 *   captured in a CUDA graph.
 * - Strings that the library returns last as long as the process, unless noted.
 * - A refused call has written nothing. Every function is thread-safe.
 */
#ifndef DELTAKERN_DELTAKERN_H_
#define DELTAKERN_DELTAKERN_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#define DK_API __attribute__((visibility("default")))

#define DK_VERSION_MAJOR 0
#define DK_VERSION_MINOR 1
#define DK_VERSION_PATCH 0

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors --------------------------------------------------------------------------------- */

typedef int32_t dk_status;
enum {
  DK_OK = 0,
  DK_ERROR_SHAPE = 1,       /* A tensor's rank, size or strides do not fit. */
  DK_ERROR_DTYPE = 2,       /* A tensor's dtype does not fit. */
  DK_ERROR_DEVICE = 3,      /* Tensors on different devices, or on one the back end cannot use. */
  DK_ERROR_VALUE = 4,       /* A missing argument, a bad option or name, a bad length or slot. */
  DK_ERROR_UNSUPPORTED = 5, /* A valid call that the requested kernel or back end cannot take. */
  DK_ERROR_WORKSPACE = 6,   /* The workspace is too small or misaligned. */
  DK_ERROR_FALLBACK = 7,    /* Strict mode forbade a much slower kernel. */
  DK_ERROR_LAUNCH = 8,      /* A kernel could not start. No state has been advanced. */
  DK_ERROR_MEMORY = 9,      /* Host memory ran out. */
  DK_ERROR_INTERNAL = 10
};

/* The message of the calling thread's last error. Valid until that thread's next dk_ call. */
DK_API const char* dk_last_error(void);

/* The version of the loaded library, as "major.minor.patch". */
DK_API const char* dk_version(void);

/* ---- Tensors -------------------------------------------------------------------------------- */

typedef int32_t dk_dtype;
enum {
  DK_FLOAT32 = 1,
  DK_BFLOAT16 = 2,
  DK_FLOAT16 = 3,
  DK_FLOAT64 = 4,
  DK_INT32 = 5,
  DK_INT64 = 6,
  DK_BOOL = 7 /* One byte; any value but 0 is true. */
};

typedef int32_t dk_device_type;
enum { DK_DEVICE_CPU = 0, DK_DEVICE_CUDA = 1, DK_DEVICE_WEBGPU = 2 };

typedef struct dk_device {
  dk_device_type type;
  int32_t index;
} dk_device;

enum { DK_MAX_DIMS = 6 };

/* A strided view of memory. The first element is at `data` + `byte_offset`. */
typedef struct dk_tensor {
  void* data;
  int64_t byte_offset;
  dk_device device;
  dk_dtype dtype;
  int32_t ndim;
  int64_t shape[DK_MAX_DIMS];
  int64_t strides[DK_MAX_DIMS]; /* In elements, of any sign. Only inputs may overlap themselves. */
} dk_tensor;

/* ---- What every call shares ----------------------------------------------------------------- */

/* A thread pool to run CPU kernels on. `parallel_for` calls `task(data, i)` once for each i in
 * [0, count), on any threads, and returns when all have returned. Tasks never wait for each other.
 */
typedef struct dk_thread_pool {
  size_t struct_size;
  void* self;
  int64_t threads;
  void (*parallel_for)(void* self, int64_t count, void (*task)(void* data, int64_t i), void* data);
} dk_thread_pool;

enum {
  /* A sequence's bits do not depend on the rest of the batch or on where the call was split.
   * The state must be handed on as float32, or as float64 with float64 inputs. */
  DK_CALL_INVARIANT = 1
};

/* Bits that a GPU kernel ORs into `dk_call.error_flag`. The sequence at fault is skipped. */
enum { DK_FLAG_BAD_LENGTHS = 1, DK_FLAG_BAD_SLOT = 2 };

enum { DK_WORKSPACE_ALIGNMENT = 256 };

/* How to run an op. Pass NULL for the defaults. */
typedef struct dk_call {
  size_t struct_size;
  void* stream;    /* A cudaStream_t for CUDA tensors. */
  void* workspace; /* On the tensors' device, aligned to DK_WORKSPACE_ALIGNMENT. Any contents. */
  size_t workspace_bytes;
  const char* backend;               /* NULL: what dk_set_backend or DELTAKERN_BACKEND chose. */
  const char* kernel;                /* Run this kernel or fail. NULL: the best that accepts. */
  const dk_thread_pool* thread_pool; /* NULL: the library's own. */
  int32_t* error_flag;               /* One int32 that the device can write, or NULL. */
  uint64_t flags;                    /* DK_CALL_ bits. */
} dk_call;

/* What a call would do. `declined` is valid until the thread's next dk_ call, and is empty if the
 * call names its kernel. Planning never warns, and succeeds in strict mode. */
typedef struct dk_plan {
  size_t struct_size;
  const char* kernel;
  size_t workspace_bytes;
  const char* declined; /* One "name: reason\n" line for each kernel that ranks higher. */
} dk_plan;

/* Maps the N sequences of a call to the slots of a state pool. Without it, a state has N slots and
 * sequence n reads and writes slot n. A sequence whose read slot is below `first_valid` is padding:
 * its output is zero and it touches no state. One whose write slot is below `first_valid` is
 * computed but not stored. No slot may be written by one sequence and read or written by another.
 */
typedef struct dk_slots {
  size_t struct_size;
  const dk_tensor* read;  /* [N] int32 or int64. NULL: the write slots. */
  const dk_tensor* write; /* [N] int32 or int64. NULL: the read slots. */
  const dk_tensor* fresh; /* [N] bool or integer. Where true, start from zeros and read nothing. */
  int64_t first_valid;
} dk_slots;

/* ---- Delta rule ----------------------------------------------------------------------------- */

typedef int32_t dk_decay_form;
enum {
  DK_DECAY_LOG = 0,      /* g is the log decay. -inf clears the state. */
  DK_DECAY_SOFTPLUS = 1, /* -exp(a_log) * softplus(g + dt_bias) */
  DK_DECAY_BOUNDED = 2   /* lower_bound * sigmoid(exp(a_log) * (g + dt_bias)) */
};

typedef int32_t dk_gate_form;
enum {
  DK_GATE_ACTIVATED = 0,
  DK_GATE_SIGMOID = 1,
  DK_GATE_TWICE_SIGMOID = 2 /* 2 * sigmoid for beta and erase; sigmoid for write. */
};

typedef int32_t dk_state_layout;
enum { DK_STATE_KV = 0 /* [slots, Hv, K, V] */, DK_STATE_VK = 1 /* [slots, Hv, V, K] */ };

typedef int32_t dk_head_order;
enum {
  DK_HEADS_GROUPED = 0, /* Value heads use key heads 0, 0, 1, 1. */
  DK_HEADS_TILED = 1    /* Value heads use key heads 0, 1, 0, 1. */
};

/* The gated delta rule, for prefill and decode alike. Per token and value head, with S of K x V:
 *
 *     S <- Diag(exp g) S Diag(exp value_decay)
 *     u  = beta * (write * v - S^T (erase * k))
 *     S <- S + k u^T
 *     o  = scale * S^T q
 *
 * GDN has a g per head and beta, KDA a g per channel and beta, GDN-2 a g per channel, erase and
 * write. An absent decay is 0 and an absent gate is 1. Gates may have any floating dtype.
 */
typedef struct dk_delta_rule_args {
  size_t struct_size;
  const dk_tensor* q;             /* [B, T, Hk, K] */
  const dk_tensor* k;             /* [B, T, Hk, K], q's dtype */
  const dk_tensor* v;             /* [B, T, Hv, V], q's dtype; Hk divides Hv */
  const dk_tensor* g;             /* [B, T, Hv] or [B, T, Hv, K] */
  const dk_tensor* beta;          /* [B, T, Hv] or [B, T, Hv, V]; not with erase or write */
  const dk_tensor* erase;         /* [B, T, Hv] or [B, T, Hv, K] */
  const dk_tensor* write;         /* [B, T, Hv] or [B, T, Hv, V] */
  const dk_tensor* value_decay;   /* [B, T, Hv, V], always a log decay */
  const dk_tensor* a_log;         /* [Hv]; raw decay forms only */
  const dk_tensor* dt_bias;       /* [Hv], or [Hv, K] if g is per channel; raw decay forms only */
  const dk_tensor* cu_seqlens;    /* [N + 1] int32 or int64, with B = 1. Without it, N = B. */
  const dk_tensor* initial_state; /* See `state_layout`; any floating dtype. NULL: zeros. */
  const dk_slots* slots;
  const dk_tensor* o;           /* Out: [B, T, Hv, V], q's dtype. Rows of no sequence are zeroed. */
  const dk_tensor* final_state; /* Out, optional. The same view as `initial_state`, or disjoint. */
  const double* scale;          /* NULL: K^-1/2 */
  const double* norm_eps;       /* NULL: 1e-6 */
  double lower_bound;           /* Negative; DK_DECAY_BOUNDED only. */
  dk_decay_form decay_form;
  dk_gate_form gate_form;
  dk_state_layout state_layout;
  dk_head_order head_order;
  int64_t normalize_qk; /* Non-zero: q and k become x / sqrt(sum x^2 + norm_eps). */
} dk_delta_rule_args;

DK_API dk_status dk_delta_rule(const dk_delta_rule_args* args, const dk_call* call);
DK_API dk_status dk_delta_rule_plan(const dk_delta_rule_args* args, const dk_call* call,
                                    dk_plan* plan);

/* ---- Delta rule: segment summary ------------------------------------------------------------ */

/* What each sequence does to the delta rule's state, whichever state it starts from:
 *
 *     S_out = transition S_in + offset
 *
 * Inputs and options are those of dk_delta_rule_args. An empty sequence gives the identity and
 * zeros. DK_STATE_VK transposes both results. The call needs a workspace on every device.
 */
typedef struct dk_delta_rule_summary_args {
  size_t struct_size;
  const dk_tensor* k;
  const dk_tensor* v;
  const dk_tensor* g;
  const dk_tensor* beta; /* [B, T, Hv] only: else each value channel has its own transition. */
  const dk_tensor* erase;
  const dk_tensor* write;
  const dk_tensor* value_decay; /* Refused, for the same reason. */
  const dk_tensor* a_log;
  const dk_tensor* dt_bias;
  const dk_tensor* cu_seqlens;
  const dk_tensor* transition; /* Out: [N, Hv, K, K], float32 or float64 */
  const dk_tensor* offset;     /* Out: [N, Hv, K, V] or [N, Hv, V, K], float32 or float64 */
  const double* norm_eps;
  double lower_bound;
  dk_decay_form decay_form;
  dk_gate_form gate_form;
  dk_state_layout state_layout;
  dk_head_order head_order;
  int64_t normalize_qk;
} dk_delta_rule_summary_args;

DK_API dk_status dk_delta_rule_summary(const dk_delta_rule_summary_args* args, const dk_call* call);
DK_API dk_status dk_delta_rule_summary_plan(const dk_delta_rule_summary_args* args,
                                            const dk_call* call, dk_plan* plan);

/* ---- Causal convolution --------------------------------------------------------------------- */

typedef int32_t dk_activation;
enum { DK_ACTIVATION_IDENTITY = 0, DK_ACTIVATION_SILU = 1, DK_ACTIVATION_RELU = 2 };

/* Depthwise causal convolution, for prefill and decode alike:
 *
 *     y[t] = activation(bias + sum_j weight[j] * x[t - W + 1 + j]) + residual[t]
 *
 * A state holds a sequence's last S >= W - 1 inputs, newest last. The final state is the last S
 * columns of (zeros, the initial state, x). The two states may differ in S.
 *
 * With `ring_positions` p, states are rings of one size: the history is at (p - W + 1 ... p - 1)
 * mod S, token i goes to (p + i) mod S, and the other columns keep the initial state's values.
 *
 * With `seq_idx`, a tap counts only where its id is that of the output position, and a negative id
 * gives a zero output. The initial state has the id of the sequence's first token. Columns of the
 * final state whose id is not the last token's are zero.
 *
 * Without `weight` and `y`, the call only computes the final state.
 */
typedef struct dk_causal_conv_args {
  size_t struct_size;
  const dk_tensor* x;              /* [B, T, D]; channel-first memory is a matter of strides */
  const dk_tensor* weight;         /* [D, W], any floating dtype */
  const dk_tensor* bias;           /* [D], any floating dtype */
  const dk_tensor* residual;       /* [B, T, D], x's dtype */
  const dk_tensor* cu_seqlens;     /* [N + 1] int32 or int64, with B = 1. Without it, N = B. */
  const dk_tensor* seq_idx;        /* [B, T] int32 or int64 */
  const dk_tensor* ring_positions; /* [N] int32 or int64 */
  const dk_tensor* initial_state;  /* [slots, D, S], any floating dtype. NULL: zeros. */
  const dk_slots* slots;
  const dk_tensor* y;           /* Out: [B, T, D], x's dtype. Rows of no sequence are zeroed. */
  const dk_tensor* final_state; /* Out, optional. The same view as `initial_state`, or disjoint. */
  dk_activation activation;
  int32_t reserved; /* Must be 0. */
} dk_causal_conv_args;

DK_API dk_status dk_causal_conv(const dk_causal_conv_args* args, const dk_call* call);
DK_API dk_status dk_causal_conv_plan(const dk_causal_conv_args* args, const dk_call* call,
                                     dk_plan* plan);

/* ---- Back ends ------------------------------------------------------------------------------ */

/* Requests "auto", "reference", "cpu", "cuda" or "webgpu", in any letter case, for the process.
 * NULL returns to DELTAKERN_BACKEND, or to "auto" where that is unset. */
DK_API dk_status dk_set_backend(const char* name);

/* The requested back end's name, in lower case. Fails if DELTAKERN_BACKEND names none. */
DK_API dk_status dk_get_backend(const char** name);

typedef struct dk_backend_info {
  size_t struct_size;
  const char* name;
  const char* reason; /* Why it is unavailable, or what it runs on. */
  int32_t available;
  int32_t active; /* Available, and allowed by the request. */
} dk_backend_info;

DK_API size_t dk_backend_count(void);
DK_API dk_status dk_get_backend_info(size_t index, dk_backend_info* info);

/* Threads of the library's own pool. 0 returns to DELTAKERN_NUM_THREADS, or to one per core. */
DK_API dk_status dk_set_num_threads(int64_t threads);
/* 0, with a message in dk_last_error, if DELTAKERN_NUM_THREADS is malformed. */
DK_API int64_t dk_get_num_threads(void);

/* ---- Fallback ------------------------------------------------------------------------------- */

/* 1 makes a fall to a much slower kernel an error, 0 a warning; -1 returns to DELTAKERN_STRICT. */
DK_API dk_status dk_set_strict(int32_t strict);
DK_API int32_t dk_get_strict(void);

/* Called on the calling thread before the kernel runs, once per op and reason. NULL: stderr. */
typedef void (*dk_warning_handler)(void* self, const char* message);
DK_API void dk_set_warning_handler(dk_warning_handler handler, void* self);

/* Enables the kernels that failed to launch, and forgets which warnings have been given. */
DK_API void dk_reset_fallbacks(void);

/* ---- Kernels -------------------------------------------------------------------------------- */

typedef struct dk_kernel_info {
  size_t struct_size;
  const char* op; /* "delta_rule", "delta_rule_summary" or "causal_conv" */
  const char* name;
  const char* backend;
  const char* unavailable; /* Why this machine cannot run it, or why it was disabled; else NULL. */
  uint64_t launches;       /* Counted while profiling is on. */
  uint64_t dispatch_ns;    /* Host time inside those calls. */
} dk_kernel_info;

/* The kernels of every op, each op's best first. */
DK_API size_t dk_kernel_count(void);
DK_API dk_status dk_get_kernel_info(size_t index, dk_kernel_info* info);

/* Counters and NVTX ranges. Off unless DELTAKERN_PROFILE=1. */
DK_API void dk_set_profiling(int32_t enabled);
DK_API int32_t dk_get_profiling(void);
DK_API void dk_reset_counters(void);

/* A kernel from outside the library. It ranks above the built-in ones, the latest first. `args` is
 * the op's argument struct, already validated and at this header's size. */
typedef struct dk_kernel {
  size_t struct_size;
  const char* op;
  const char* name;
  const char* backend;
  void* self;
  /* NULL to accept the call, else the reason. A NULL function accepts everything. */
  const char* (*supports)(void* self, const void* args, const dk_call* call);
  /* A NULL function needs no workspace. */
  size_t (*workspace_bytes)(void* self, const void* args, const dk_call* call);
  /* DK_ERROR_LAUNCH promises that no state was written: the kernel is disabled and the next one
   * runs. Any other error goes to the caller. Either may set `*message`. */
  dk_status (*run)(void* self, const void* args, const dk_call* call, const char** message);
  /* Optional. Called once the kernel is unregistered and no call is using it. */
  void (*release)(void* self);
} dk_kernel;

DK_API dk_status dk_register_kernel(const dk_kernel* kernel);
DK_API dk_status dk_unregister_kernel(const char* op, const char* name);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_DELTAKERN_H_ */
