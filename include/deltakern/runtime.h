/* Back ends, threads, fallback and the kernel tables. */
#ifndef DELTAKERN_RUNTIME_H_
#define DELTAKERN_RUNTIME_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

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
  const char* op; /* Its function's name without dk_, such as "delta_rule". */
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
 * the op's argument struct, already validated and at the loaded library's size. */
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

#endif /* DELTAKERN_RUNTIME_H_ */
