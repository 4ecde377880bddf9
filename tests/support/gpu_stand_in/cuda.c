// Stands in for libcuda.so. STAND_IN_GPUS lists the GPUs, as in "sm_89,sm_80". It loads only PTX.
#include "driver.h"
#include <cuda.h>

// The number in the name of a GPU, or 0 if there is no such GPU.
static int capability(long device) {
  const char *name = getenv("STAND_IN_GPUS");
  while (name && device--) name = strchr(name, ',') ? strchr(name, ',') + 1 : NULL;
  return name ? atoi(name + 3) : 0;
}

// A context is its device's index plus one. Unlike HIP, CUDA has none in a thread that has not set one.
static __thread long contexts[16], depth;
#define IN_CONTEXT(call) (contexts[depth] ? (call) : refuse(INVALID_CONTEXT, "this thread has no context"))

API(cuInit) { return start(); }
API(cuDriverGetVersion, int *version) { return *version = setting("STAND_IN_CUDA", 12040), 0; }
API(cuDeviceGetCount, int *count) {
  for (*count = 0; capability(*count);) ++*count;
  return 0;
}
API(cuDeviceGet, int *device, int index) { return *device = index, 0; }
API(cuDeviceGetName, char *name, int size) { return snprintf(name, size, "Stand-in"), 0; }
API(cuDeviceGetUuid, CUuuid *uuid, int device) { return memset(uuid, 1 + device, sizeof *uuid), 0; }
API(cuDeviceGetAttribute, int *value, CUdevice_attribute attribute, int device) {
  int number = capability(device);
  if (!number) return CUDA_ERROR_INVALID_DEVICE;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = number / 10, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = number % 10, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = (number == 80 ? 163 : 99) << 10, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X ... CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return *value = 1024, 0;
    default: return *value = 0, 0;
  }
}
API(cuMemGetInfo_v2, size_t *free, size_t *total) {
  return *free = (*total = total_bytes(contexts[depth])) - held_bytes[contexts[depth]], IN_CONTEXT(0);
}
API(cuGetErrorName, int code, const char **name) {
  return *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN", 0;
}
API(cuGetErrorString, int code, const char **text) { return *text = "the stand-in refused", 0; }

API(cuDevicePrimaryCtxRetain, long *context, int device) { return *context = device + 1, 0; }
API(cuCtxSetCurrent, long context) { return contexts[depth] = context, 0; }
API(cuCtxPushCurrent, long context) { return contexts[++depth] = context, 0; }
API(cuCtxPopCurrent, long *context) { return context ? *context = contexts[depth] : 0, depth--, 0; }

API(cuMemAlloc, void **result, size_t size) { return IN_CONTEXT(allocate(result, size, contexts[depth])); }
API(cuMemHostAlloc, void **result, size_t size) { return IN_CONTEXT(allocate(result, size, 0)); }
API(cuMemAllocManaged) { return refuse(NOT_SUPPORTED, "managed memory is slow, and can hang a GPU"); }
API(cuMemHostGetDevicePointer, void **result, void *host) { return *result = host, 0; }
API(cuMemFree, void *address) { return release(address); }
API(cuMemFreeHost, void *address) { return release(address); }
API(cuMemcpyAsync, void *target, void *source, size_t size) { return copy(target, source, size, contexts[depth]); }
API(cuMemcpyHtoDAsync, void *target, void *source, size_t size) { return copy(target, source, size, contexts[depth]); }
API(cuMemsetD8Async, void *target, uint8_t value, size_t count) { return fill(target, value, 1, count, contexts[depth]); }
API(cuMemsetD16Async, void *target, uint16_t value, size_t count) { return fill(target, value, 2, count, contexts[depth]); }
API(cuMemsetD32Async, void *target, uint32_t value, size_t count) { return fill(target, value, 4, count, contexts[depth]); }

API(cuModuleLoadDataEx, struct function **module, const char *image) {
  const char *version = strstr(image, ".version "), *target = strstr(image, ".target sm_");
  if (!version || 1000 * (4 + atoi(version + 9)) + 10 * atoi(version + 11) > setting("STAND_IN_CUDA", 12040))
    return refuse(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "this is not PTX that the driver knows");
  if (atoi(target + 11) > capability(contexts[depth] - 1))
    return refuse(CUDA_ERROR_INVALID_PTX, "the PTX is for a later GPU");
  return IN_CONTEXT(load(module, image, strlen(image), contexts[depth]));
}
API(cuModuleGetFunction, struct function **function, struct function *module, const char *name) {
  struct { int64_t id; char name[256]; } question = {module->id};
  strncpy(question.name, name, sizeof question.name - 1);
  (*function = malloc(sizeof **function))->owner = module->owner;
  return ask(2, &question, sizeof question, *function, sizeof **function - sizeof(int64_t));
}
API(cuFuncSetAttribute, struct function *function, int attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return NOT_SUPPORTED;
  return function->allowed_shared = value, 0;
}
API(cuLaunchKernel, struct function *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by,
    unsigned bz, unsigned shared, void *stream, void **arguments) {
  struct launch launch = pack(function, (unsigned[]){x, y, z, bx, by, bz, shared}, arguments);
  return run(&launch, contexts[depth]);
}
API(cuLaunchHostFunc, void *stream, void (*function)(void *), void *data) { return function(data), 0; }

// A graph lists its nodes from the last to the first. A node's level is one more than its dependencies'.
struct node {
  struct node *earlier;
  long level;
  enum { EMPTY, KERNEL, COPY, FILL } kind;
  union { struct launch launch; CUDA_MEMCPY3D copy; CUDA_MEMSET_NODE_PARAMS fill; };
};
#define ADDED struct node **result, struct node **graph, struct node **after, size_t count
static int add(ADDED, struct node node) {
  for (size_t i = 0; i < count; i++)
    if (node.level <= after[i]->level) node.level = after[i]->level + 1;
  node.earlier = *graph;
  return *(*result = *graph = malloc(sizeof node)) = node, 0;
}
API(cuGraphCreate, struct node ***graph) { return *graph = calloc(1, sizeof **graph), 0; }
API(cuGraphAddEmptyNode, ADDED) { return add(result, graph, after, count, (struct node){}); }
API(cuGraphAddKernelNode, ADDED, const CUDA_KERNEL_NODE_PARAMS_v1 *p) {
  struct launch launch = pack((void *)p->func, &p->gridDimX, p->kernelParams);
  return add(result, graph, after, count, (struct node){.kind = KERNEL, .launch = launch});
}
API(cuGraphAddMemcpyNode, ADDED, const CUDA_MEMCPY3D *p) {
  return add(result, graph, after, count, (struct node){.kind = COPY, .copy = *p});
}
API(cuGraphAddMemsetNode, ADDED, const CUDA_MEMSET_NODE_PARAMS *p) {
  return add(result, graph, after, count, (struct node){.kind = FILL, .fill = *p});
}
API(cuGraphInstantiate, struct node **last, struct node **graph) { return *last = *graph, 0; }

static int perform(const struct node *node) {
  const CUDA_MEMCPY3D *c = &node->copy;
  if (node->kind == KERNEL) return run(&node->launch, contexts[depth]);
  if (node->kind == FILL)
    return fill((void *)node->fill.dst, node->fill.value, node->fill.elementSize, node->fill.width, contexts[depth]);
  if (node->kind != COPY) return 0;
  char *source = c->srcMemoryType == CU_MEMORYTYPE_HOST ? (char *)c->srcHost : (char *)c->srcDevice;
  return copy((char *)c->dstDevice + c->dstXInBytes, source + c->srcXInBytes, c->WidthInBytes, contexts[depth]);
}

// Nodes that nothing orders run backwards, so that a missing barrier shows.
API(cuGraphLaunch, struct node *last) {
  for (long level = 0, found = 1, status; found; level++) {
    found = 0;
    for (struct node *node = last; node; node = node->earlier)
      if (node->level == level && (found = 1) && (status = perform(node))) return status;
  }
  return 0;
}

GIVES_HANDLE(cuStreamCreate) GIVES_HANDLE(cuEventCreate)
SUCCEEDS(cuDevicePrimaryCtxRelease) SUCCEEDS(cuEventDestroy) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy) SUCCEEDS(cuMemHostRegister)
SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamDestroy) SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)

static int unused(void) { return refuse(NOT_SUPPORTED, "a function that it lacks was called"); }
API(cuGetProcAddress, const char *name, void **function) {
  Dl_info self;
  dladdr(unused, &self);
  return *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name) ?: unused, 0;
}
