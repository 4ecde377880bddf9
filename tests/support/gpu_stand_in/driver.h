// What the stand-ins for HIP and CUDA share. Memory is one file that the executor maps too. Every call
// finishes before it returns, so streams and events have nothing to do.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// Exports `name` without clashing with its prototype in the maker's header, which gives us the types.
#define API(name, ...)                               \
  int stand_in_##name(__VA_ARGS__) __asm__(#name); \
  int stand_in_##name(__VA_ARGS__)
#define SUCCEEDS(name) API(name) { return 0; }
#define GIVES_HANDLE(name) API(name, void **handle) { return *handle = &lock, 0; }

// The same numbers in both drivers.
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801 };
enum { MOST_BLOCKS = 16383, MOST_ARGUMENTS = 80, MOST_GPUS = 8, GAP = 4096 };
#define ARENA_BYTES (16L << 30)

// The start of the file. Addresses are never used twice, so a pointer into freed memory matches no block.
static struct arena {
  int64_t address, count;
  // `owner` is a GPU's index plus one, or 0 for the host's pinned memory.
  struct block { int64_t address, size, owner; } blocks[MOST_BLOCKS];
} *arena;
// The executor's answer to a code object.
struct function { int64_t id, static_shared, allowed_shared, count, sizes[MOST_ARGUMENTS], owner; };
struct launch { int64_t id, grid[3], block[3], shared, allowed_shared, values[MOST_ARGUMENTS], owner; };

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int executor;
static int64_t arena_end = sizeof *arena + GAP, held_bytes[1 + MOST_GPUS];

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
// STAND_IN_MEMORY lists the bytes of each GPU. Its last number holds for the rest.
static long total_bytes(long owner) {
  const char *list = getenv("STAND_IN_MEMORY");
  while (list && --owner && strchr(list, ',')) list = strchr(list, ',') + 1;
  return list ? atol(list) : 2L << 30;
}

static int refuse(int code, const char *why) { return fprintf(stderr, "stand-in: %s\n", why), code; }

static int start(void) {
  pthread_mutex_lock(&lock);
  if (!arena) {
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, getenv("STAND_IN_SOCKET"), sizeof address.sun_path - 1);
    int64_t owner[2] = {getpid(), memfd_create("device", 0)};
    executor = socket(AF_UNIX, SOCK_STREAM, 0);
    if (ftruncate(owner[1], ARENA_BYTES) || connect(executor, (void *)&address, sizeof address)) abort();
    arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, owner[1], 0);
    arena->address = (int64_t)arena;
    send(executor, owner, sizeof owner, 0);
  }
  return pthread_mutex_unlock(&lock);
}

// The answer starts with a number that is negative if the executor refused.
static int ask(int64_t kind, const void *question, int64_t size, void *answer, int64_t answer_size) {
  pthread_mutex_lock(&lock);
  send(executor, (int64_t[]){kind, size}, 16, 0);
  send(executor, question, size, 0);
  int failed = recv(executor, answer, answer_size, MSG_WAITALL) != answer_size || *(int64_t *)answer < 0;
  pthread_mutex_unlock(&lock);
  return failed ? LAUNCH_FAILED : 0;
}

static int allocate(void **result, size_t size, long owner) {
  pthread_mutex_lock(&lock);
  int full = arena->count == MOST_BLOCKS || arena_end + size > ARENA_BYTES;
  if (!(full |= owner && held_bytes[owner] + size > total_bytes(owner))) {
    arena_end = (arena_end + GAP - 1) / GAP * GAP;
    *result = (char *)arena + arena_end;
    arena->blocks[arena->count++] = (struct block){(int64_t)*result, size, owner};
    arena_end += size + GAP, held_bytes[owner] += size;
    // All bits set is NaN in the float types, so that reading what nothing wrote shows.
    memset(*result, 0xFF, size < 64 << 20 ? size : 64 << 20);
  }
  pthread_mutex_unlock(&lock);
  return full ? OUT_OF_MEMORY : 0;
}

static int release(void *address) {
  pthread_mutex_lock(&lock);
  struct block *block = arena->blocks, *end = block + arena->count;
  while (block < end && block->address != (int64_t)address) block++;
  if (block < end) {
    madvise(address, block->size, MADV_REMOVE);
    held_bytes[block->owner] -= block->size;
    *block = arena->blocks[--arena->count];
  }
  pthread_mutex_unlock(&lock);
  return block < end || !address ? 0 : refuse(INVALID_VALUE, "freed what was not allocated");
}

// Memory outside the arena is the host's own. No GPU reaches another's, as there is no peer access.
static int reachable(const void *address, size_t size, long owner) {
  int64_t at = (int64_t)address, found = at < arena->address || at >= arena->address + ARENA_BYTES;
  pthread_mutex_lock(&lock);
  for (struct block *block = arena->blocks; block < arena->blocks + arena->count; block++)
    found |= block->address <= at && at + size <= block->address + block->size && (!block->owner || block->owner == owner);
  pthread_mutex_unlock(&lock);
  return found;
}

static int copy(void *target, const void *source, size_t size, long owner) {
  if (!reachable(target, size, owner) || !reachable(source, size, owner))
    return refuse(INVALID_VALUE, "a copy is out of bounds, or in another GPU's memory");
  return memmove(target, source, size), 0;
}

static int fill(void *target, uint32_t value, size_t item, size_t count, long owner) {
  if (!reachable(target, item * count, owner)) return refuse(INVALID_VALUE, "a fill is out of bounds");
  for (size_t i = 0; i < count; i++) memcpy((char *)target + i * item, &value, item);
  return 0;
}

static int load(struct function **function, const char *image, size_t size, long owner) {
  (*function = malloc(sizeof **function))->owner = owner;
  return ask(0, image, size, *function, sizeof **function - sizeof(int64_t));
}

// As a real driver does, this takes as many bytes of each argument as the code object declares.
// `sizes` are the grid, the workgroup and the dynamic shared memory.
static struct launch pack(const struct function *function, const unsigned *sizes, void **arguments) {
  struct launch launch = {function->id, {sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, sizes[6]};
  launch.allowed_shared = function->allowed_shared, launch.owner = function->owner;
  for (int i = 0; i < function->count; i++) memcpy(launch.values + i, arguments[i], function->sizes[i]);
  return launch;
}

static int run(const struct launch *launch, long owner) {
  if (launch->owner != owner) return refuse(INVALID_VALUE, "the kernel was loaded on another GPU");
  return ask(1, launch, sizeof *launch, &(int64_t){0}, 8);
}
