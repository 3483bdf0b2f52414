/* A block's shared memory, and the list of device allocations. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "grid.h"
#include "threads.h"

/* Dynamic shared memory ends at pages that fault. Before it, and in what alignment leaves after it, is a fence. */
enum { MOST_DYNAMIC = 227 << 10, WINDOW = 256 << 10, GUARD = 1 << 20, ALIGNMENT = 128, POISON = 0xff };
/* Where each kind starts among 32-bit shared addresses. A kernel cannot count on zero. */
enum { DYNAMIC_BASE = 1 << 10, STATIC_BASE = 1 << 24 };

unsigned char *dynamic_shared;
static unsigned char *window_end, *static_shared;
static size_t dynamic_size, static_size;
/* Dynamic shared memory as the async proxy sees it. */
static unsigned char published[MOST_DYNAMIC];
static int is_published;

static int lies_in(uintptr_t start, size_t size, uintptr_t area, size_t area_size) {
  return start >= area && size <= area_size && start - area <= area_size - size;
}

int place_shared_memory(unsigned dynamic_bytes, unsigned char *static_start, unsigned char *static_end) {
  if (!window_end) {
    unsigned char *pages = mmap(NULL, WINDOW + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + GUARD, WINDOW, PROT_READ | PROT_WRITE)) return 0;
    window_end = pages + GUARD + WINDOW;
  }
  if (dynamic_bytes > MOST_DYNAMIC) return 0;
  dynamic_shared = window_end - (dynamic_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, dynamic_size = dynamic_bytes;
  static_shared = static_start, static_size = static_end - static_start;
  return 1;
}

/* All ones is a NaN in every floating-point type. */
void poison_shared_memory(void) {
  memset(dynamic_shared - ALIGNMENT, POISON, window_end - dynamic_shared + ALIGNMENT);
  if (static_size) memset(static_shared, POISON, static_size);
  is_published = 0;
}

void check_shared_fences(void) {
  unsigned char fence = POISON;
  for (unsigned char *byte = dynamic_shared - ALIGNMENT; byte < dynamic_shared; byte++) fence &= *byte;
  for (unsigned char *byte = dynamic_shared + dynamic_size; byte < window_end; byte++) fence &= *byte;
  if (fence != POISON) kernel_fault(ILLEGAL_ADDRESS, 0, "access outside shared memory");
}

int is_near_dynamic_shared(const void *pointer) {
  return lies_in((uintptr_t)pointer, 1, (uintptr_t)window_end - WINDOW - GUARD, WINDOW + 2 * GUARD);
}

uint32_t shared_address(const void *pointer, int line) {
  const unsigned char *byte = pointer;
  if (is_near_dynamic_shared(byte)) return DYNAMIC_BASE + (byte - dynamic_shared);
  if (lies_in((uintptr_t)byte, 0, (uintptr_t)static_shared, static_size)) return STATIC_BASE + (byte - static_shared);
  kernel_fault(ILLEGAL_ADDRESS, line, "pointer outside shared memory");
}

unsigned char *shared_pointer(uint32_t address, unsigned size, int line) {
  if (address % size) kernel_fault(MISALIGNED_ADDRESS, line, "misaligned shared address");
  if (lies_in(address, size, DYNAMIC_BASE, dynamic_size)) return dynamic_shared + (address - DYNAMIC_BASE);
  if (lies_in(address, size, STATIC_BASE, static_size)) return static_shared + (address - STATIC_BASE);
  kernel_fault(ILLEGAL_ADDRESS, line, "access outside shared memory, at byte %d of %zu", address - DYNAMIC_BASE,
               dynamic_size);
}

void publish_shared_memory(void) { memcpy(published, dynamic_shared, dynamic_size), is_published = 1; }

const unsigned char *published_chunk(uint32_t address, int line) {
  const unsigned char *chunk = shared_pointer(address, 16, line);
  if (!is_published || memcmp(chunk, published + (address - DYNAMIC_BASE), 16))
    kernel_fault(LAUNCH_FAILED, line, "wgmma reads what was written since the last fence.proxy.async");
  return chunk;
}

static struct { uintptr_t start; size_t size; } *allocations;
static size_t allocation_count;
static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;

void add_device_memory(const void *start, size_t size) {
  pthread_mutex_lock(&allocating);
  allocations = realloc(allocations, (allocation_count + 1) * sizeof *allocations);
  allocations[allocation_count].start = (uintptr_t)start, allocations[allocation_count++].size = size;
  pthread_mutex_unlock(&allocating);
}

void remove_device_memory(const void *start) {
  pthread_mutex_lock(&allocating);
  for (size_t i = 0; i < allocation_count; i++)
    if (allocations[i].start == (uintptr_t)start) allocations[i] = allocations[--allocation_count];
  pthread_mutex_unlock(&allocating);
}

int is_device_memory(const void *start, size_t size) {
  int found = 0;
  pthread_mutex_lock(&allocating);
  for (size_t i = allocation_count; i-- && !found;)
    found = lies_in((uintptr_t)start, size, allocations[i].start, allocations[i].size);
  pthread_mutex_unlock(&allocating);
  return found;
}
