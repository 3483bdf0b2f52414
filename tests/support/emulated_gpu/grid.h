/* What the stand-in driver needs in order to run kernels. */
#include <stddef.h>
#include <stdint.h>

/* Runs one thread of a kernel. With NULL it runs nothing. Returns how many 8-byte arguments the kernel takes. */
typedef int Launcher(const int64_t *arguments);

/* Returns 0, or CUDA's code for a bad launch or for a fault in the kernel, which `grid_fault` then describes. */
int run_grid(Launcher *launcher, unsigned blocks, unsigned threads, unsigned shared_bytes, const int64_t *arguments);
extern char grid_fault[];

/* Asynchronous copies may read only memory that is announced here. */
void add_device_memory(const void *start, size_t size);
void remove_device_memory(const void *start);

/* Since it was last cleared: the threads that let the next kernel start and that waited, and what they read before. */
typedef struct { long started, waited, early_reads; const char *lowest, *highest; } Overlap;
extern Overlap overlap;
