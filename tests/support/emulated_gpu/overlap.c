/* Programmatic dependent launch. Kernels still run in turn, and this notes what one does before it has waited. */
#include "grid.h"
#include "threads.h"

static int has_waited[MOST_THREADS];
Overlap overlap;

void let_next_kernel_start(void) { has_waited[threadIdx.x] = 0, overlap.started++; }
void await_previous_kernel(void) { overlap.waited += !has_waited[threadIdx.x]++; }

void note_global_read(const void *source) {
  if (!overlap.started || has_waited[threadIdx.x]) return;
  if (!overlap.early_reads++ || (const char *)source < overlap.lowest) overlap.lowest = source;
  if ((const char *)source > overlap.highest) overlap.highest = source;
}
