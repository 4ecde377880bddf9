// Stands in for libamdhip64.so. STAND_IN_GPUS lists the GPUs, as in "gfx1036+,gfx942". A plus means integrated.
#include "driver.h"
#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <hip/hip_runtime_api.h>

static __thread int current;

// The visible GPU `index`, or NULL. As in ROCm, HIP's variable picks among those that ROCr's leaves.
static char *gpu(int index) {
  const char *lists[] = {getenv("HIP_VISIBLE_DEVICES"), getenv("ROCR_VISIBLE_DEVICES"), getenv("STAND_IN_GPUS")};
  char *item = NULL;
  for (int i = 0; i < 3; i++) {
    char *rest = lists[i] ? strdup(lists[i]) : NULL;
    for (int skipped = 0; lists[i] && skipped <= index; skipped++) item = strsep(&rest, ",");
    if (lists[i] && (!item || !*item || (index = i < 2 ? atoi(item) : index) < 0)) return NULL;
  }
  return item;
}

API(hipInit) { return start(); }
API(hipRuntimeGetVersion, int *version) { return *version = 60443482, 0; }
API(hipGetDeviceCount, int *count) {
  for (*count = 0; gpu(*count);) ++*count;
  return *count ? 0 : hipErrorNoDevice;
}
API(hipDeviceGet, int *device, int index) { return *device = index, 0; }
API(hipDeviceCanAccessPeer, int *can) { return *can = 0, 0; }
API(hipSetDevice, int index) { return current = index, 0; }
API(hipDeviceGetName, char *name, int size, int device) { return snprintf(name, size, "Stand-in"), 0; }
API(hipDeviceGetUuid, hipUUID *uuid, int device) { return memset(uuid, device, sizeof *uuid), 0; }
API(hipGetDevicePropertiesR0600, hipDeviceProp_tR0600 *properties, int index) {
  char *name = gpu(index);
  *properties = (hipDeviceProp_tR0600){.name = "Stand-in", .integrated = strchr(name, '+') != NULL};
  return sprintf(properties->gcnArchName, "%s:xnack-", strsep(&name, "+")), 0;
}
API(hipDeviceGetAttribute, int *value, hipDeviceAttribute_t attribute, int device) {
  int dimension = attribute >= hipDeviceAttributeMaxBlockDimX && attribute <= hipDeviceAttributeMaxBlockDimZ;
  int shared = (strcmp(gpu(device), "gfx950") ? 64 : 160) << 10;
  return *value = attribute == hipDeviceAttributeMaxSharedMemoryPerBlock ? shared : 1024 * dimension, 0;
}
API(hipMemGetInfo, size_t *free, size_t *total) { return *free = (*total = total_bytes(current + 1)) - held_bytes[current + 1], 0; }
const char *error_text(int code) __asm__("hipGetErrorString");
const char *error_name(int code) __asm__("hipGetErrorName");
const char *error_name(int code) { return code == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }
const char *error_text(int code) { return "the stand-in refused"; }

// A context is its device's index plus one.
static __thread long contexts[16], depth;
static long owner(void) { return contexts[depth] ?: current + 1; }
API(hipDevicePrimaryCtxRetain, long *context, int device) { return *context = device + 1, 0; }
API(hipCtxSetCurrent, long context) { return contexts[depth] = context, 0; }
API(hipCtxGetCurrent, long *context) { return *context = contexts[depth], 0; }
API(hipCtxPushCurrent, long context) { return contexts[++depth] = context, 0; }
API(hipCtxPopCurrent, long *context) { return context ? *context = contexts[depth] : 0, depth--, 0; }

API(hipMalloc, void **result, size_t size) { return allocate(result, size, owner()); }
API(hipHostMalloc, void **result, size_t size) { return allocate(result, size, 0); }
API(hipMallocManaged) { return refuse(NOT_SUPPORTED, "managed memory is slow, and can hang a GPU"); }
API(hipHostGetDevicePointer, void **result, void *host) { return *result = host, 0; }
API(hipFree, void *address) { return release(address); }
API(hipHostFree, void *address) { return release(address); }
API(hipMemcpyAsync, void *target, void *source, size_t size) { return copy(target, source, size, owner()); }
API(hipMemcpyHtoDAsync, void *target, void *source, size_t size) { return copy(target, source, size, owner()); }
API(hipMemsetD8Async, void *target, uint8_t value, size_t count) { return fill(target, value, 1, count, owner()); }
API(hipMemsetD16Async, void *target, uint16_t value, size_t count) { return fill(target, value, 2, count, owner()); }
API(hipMemsetD32Async, void *target, uint32_t value, size_t count) { return fill(target, value, 4, count, owner()); }

API(hipModuleLoadDataEx, struct function **module, const char *image) {
  const Elf64_Ehdr *header = (const void *)image;
  size_t size = header->e_shoff + header->e_shnum * header->e_shentsize;
  if (!memmem(image, size, gpu(contexts[depth] - 1), strcspn(gpu(contexts[depth] - 1), "+")))
    return refuse(hipErrorNoBinaryForGpu, "the code object is for another GPU");
  return load(module, image, size, owner());
}
API(hipModuleGetFunction, void **function, void *module) { return *function = module, 0; }
API(hipModuleGetGlobal) { return hipErrorNotFound; }
API(hipFuncGetAttribute, int *value, int attribute, struct function *function) {
  return *value = function->static_shared, attribute == HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? 0 : NOT_SUPPORTED;
}
API(hipModuleLaunchKernel, struct function *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by,
    unsigned bz, unsigned shared, void *stream, void **arguments) {
  struct launch launch = pack(function, (unsigned[]){x, y, z, bx, by, bz, shared}, arguments);
  return run(&launch, owner());
}
API(hipLaunchHostFunc, void *stream, void (*function)(void *), void *data) { return function(data), 0; }

GIVES_HANDLE(hipStreamCreateWithFlags) GIVES_HANDLE(hipEventCreate) GIVES_HANDLE(hipEventCreateWithFlags)
SUCCEEDS(hipDevicePrimaryCtxRelease) SUCCEEDS(hipEventDestroy) SUCCEEDS(hipEventQuery) SUCCEEDS(hipEventRecord)
SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipGetLastError) SUCCEEDS(hipHostRegister) SUCCEEDS(hipHostUnregister)
SUCCEEDS(hipModuleUnload) SUCCEEDS(hipStreamDestroy) SUCCEEDS(hipStreamSynchronize) SUCCEEDS(hipStreamWaitEvent)

// IREE wants these to exist.
#define UNUSED(name) API(name) { return refuse(NOT_SUPPORTED, #name " was called"); }
UNUSED(hipDeviceEnablePeerAccess) UNUSED(hipEventElapsedTime) UNUSED(hipFreeAsync)
UNUSED(hipFuncSetAttribute) UNUSED(hipGraphAddEmptyNode) UNUSED(hipGraphAddEventRecordNode)
UNUSED(hipGraphAddKernelNode) UNUSED(hipGraphAddMemsetNode) UNUSED(hipGraphCreate) UNUSED(hipGraphDestroy)
UNUSED(hipGraphExecDestroy) UNUSED(hipGraphInstantiate) UNUSED(hipGraphLaunch) UNUSED(hipLaunchKernel)
UNUSED(hipMallocAsync) UNUSED(hipMallocFromPoolAsync) UNUSED(hipMemPoolCreate) UNUSED(hipMemPoolDestroy)
UNUSED(hipMemPoolGetAttribute) UNUSED(hipMemPoolSetAttribute) UNUSED(hipMemPoolTrimTo) UNUSED(hipMemPrefetchAsync)
UNUSED(hipMemcpy) UNUSED(hipMemset) UNUSED(hipMemsetAsync) UNUSED(hipModuleLoadData)
