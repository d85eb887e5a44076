/* The WebGPU back end: adapters, and buffers that stay on them. */
#ifndef DELTAKERN_WEBGPU_H_
#define DELTAKERN_WEBGPU_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "deltakern/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Adapters ------------------------------------------------------------------------------- */

/* wgpu-native is loaded when the back end is first needed: from DELTAKERN_WGPU_LIBRARY, else from
 * this path, else by its name. Fails once an adapter has been found. */
DK_API dk_status dk_webgpu_set_library(const char* path);

typedef int32_t dk_webgpu_adapter_kind;
enum {
  DK_WEBGPU_DISCRETE = 0,
  DK_WEBGPU_INTEGRATED = 1,
  DK_WEBGPU_OTHER = 2,
  DK_WEBGPU_SOFTWARE = 3
};

typedef struct dk_webgpu_adapter_info {
  size_t struct_size;
  const char* name;
  const char* api; /* "Vulkan" or "Metal" */
  dk_webgpu_adapter_kind kind;
  int32_t subgroups; /* From here on, as lowered by dk_webgpu_set_limits. */
  int32_t f16;
  int32_t reserved;
  int64_t buffer_bytes;  /* The largest buffer. */
  int64_t binding_bytes; /* The most that one tensor of a launch may span. */
  int64_t bindings;      /* The most tensors of one launch. */
  int64_t pipelines;     /* Counts since the adapter was opened. */
  int64_t dispatches;
  int64_t submissions;
} dk_webgpu_adapter_info;

/* Adapter i is the device {DK_DEVICE_WEBGPU, i}. They are in the order of their kinds. With no
 * library or no adapter, the count is 0 and dk_last_error says why. */
DK_API int32_t dk_webgpu_adapter_count(void);
DK_API dk_status dk_webgpu_get_adapter_info(int32_t adapter, dk_webgpu_adapter_info* info);

/* Chooses the adapter that host tensors run on: an index, a part of a name in any letter case, or
 * "auto", which is the first that is not software. NULL returns to DELTAKERN_WEBGPU_ADAPTER, or to
 * "auto" where that is unset. */
DK_API dk_status dk_webgpu_set_adapter(const char* choice);
DK_API dk_status dk_webgpu_get_adapter(int32_t* adapter);

/* Makes every adapter act as a smaller one, as in "subgroups=0,f16=0,binding_bytes=65536". The
 * other names are buffer_bytes, bindings, groups, threads and workgroup_bytes. NULL returns to
 * DELTAKERN_WEBGPU_LIMITS. */
DK_API dk_status dk_webgpu_set_limits(const char* limits);

/* ---- Resident buffers ----------------------------------------------------------------------- */

/* A buffer of zeros. `*data` serves as a tensor's data, a workspace or an error flag on that
 * adapter, at any offset, but the host cannot dereference it. It is NULL for 0 bytes. */
DK_API dk_status dk_webgpu_allocate(int32_t adapter, size_t bytes, void** data);
/* Calls that were made before still run. NULL does nothing. */
DK_API dk_status dk_webgpu_free(void* data);

/* Calls and copies on one adapter take effect in the order they were made. Host memory may be
 * reused on return. A download waits for the GPU, as may a copy off 4-byte boundaries. */
DK_API dk_status dk_webgpu_upload(void* target, const void* host, size_t bytes);
DK_API dk_status dk_webgpu_download(void* host, const void* source, size_t bytes);
DK_API dk_status dk_webgpu_copy(void* target, const void* source, size_t bytes);

/* Calls are gathered, and submitted when there are many or a result is needed. These submit them
 * now, and the second waits until they have run. */
DK_API dk_status dk_webgpu_flush(int32_t adapter);
DK_API dk_status dk_webgpu_synchronize(int32_t adapter);

#ifdef __cplusplus
} /* extern "C" */
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif /* DELTAKERN_WEBGPU_H_ */
