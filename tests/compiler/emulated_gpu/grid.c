/* Runs a kernel's blocks one after another, and a block's threads as coroutines. */
#include "grid.h"

#include <ucontext.h>

enum { THREADS = 1024, STACK = 1 << 16 };
struct { unsigned x; } threadIdx, blockIdx;
char grid_fault[256];
static int finished[THREADS];
static ucontext_t scheduler, threads[THREADS];
static Launcher *kernel;
static const int64_t *kernel_arguments;

void __syncthreads(void) { swapcontext(&threads[threadIdx.x], &scheduler); }

uint64_t exchange_with_lane(uint64_t value, int distance) {
  static uint64_t offered[THREADS];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

static void thread_main(void) { kernel(kernel_arguments), finished[threadIdx.x] = 1; }

static void run_block(int size) {
  static char stacks[THREADS][STACK];
  for (int t = 0; t < size; t++) {
    getcontext(&threads[t]);
    threads[t].uc_stack = (stack_t){.ss_sp = stacks[t], .ss_size = STACK};
    threads[t].uc_link = &scheduler;
    makecontext(&threads[t], thread_main, 0);
    finished[t] = 0;
  }
  /* Each thread runs alone up to its next barrier, in alternating order, so a missing barrier shows. */
  for (int round = 0, busy = 1; busy; round++) {
    busy = 0;
    for (int t = 0; t < size; t++)
      if (!finished[threadIdx.x = round % 2 ? t : size - 1 - t]) busy = 1, swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}

int run_grid(Launcher *launcher, unsigned blocks, unsigned size, unsigned shared_bytes, const int64_t *arguments) {
  if (!blocks || !size || size % 32 || size > THREADS) return 1;
  kernel = launcher, kernel_arguments = arguments;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block(size);
  return 0;
}

void add_device_memory(const void *start, size_t size) {}
void remove_device_memory(const void *start) {}
