/* Errors, tensors, and what every call shares. deltakern.h has the conventions. */
#ifndef DELTAKERN_BASE_H_
#define DELTAKERN_BASE_H_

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
  DK_ERROR_MEMORY = 9,      /* Memory ran out, on the host or on a device. */
  DK_ERROR_INTERNAL = 10
};

/* A status's name, such as "DK_ERROR_SHAPE", or "unknown". Later releases may add statuses. */
DK_API const char* dk_status_name(dk_status status);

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
  DK_BOOL = 7, /* One byte; any value but 0 is true. */
  DK_UINT32 = 8
};

typedef int32_t dk_device_type;
enum { DK_DEVICE_CPU = 0, DK_DEVICE_CUDA = 1, DK_DEVICE_WEBGPU = 2 };

typedef struct dk_device {
  dk_device_type type;
  int32_t index;
} dk_device;

enum { DK_MAX_DIMS = 6 };

/* A strided view of memory. The first element is at `data` + `byte_offset`. It never grows. */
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

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_BASE_H_ */
