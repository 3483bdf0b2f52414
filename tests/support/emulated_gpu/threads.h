/* What kernels and instructions need of the scheduler in grid.c. A `line` is one of the CUDA source. */
#include <stddef.h>
#include <stdint.h>

enum { LANES = 32, MOST_THREADS = 1024 };
enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 }; /* CUDA's codes */

typedef struct { unsigned x, y, z; } Index;
extern Index threadIdx, blockIdx, blockDim, gridDim;

/* Ends the launch. */
__attribute__((noreturn, format(printf, 3, 4))) void kernel_fault(int code, int line, const char *format, ...);
void declare_kernel(unsigned most_threads, unsigned char *static_shared, unsigned char *static_shared_end);

/* One thread's operands, in the order in which PTX writes them. */
typedef struct { uint64_t in[10], out[4]; void *const *sums; /* where wgmma's accumulators lie */ } Operands;
typedef void WarpInstruction(Operands *const lanes[LANES], int variant, int line);
/* Waits for the warp's other lanes, and then runs the instruction, if any, once for all of them. */
void meet_warp(WarpInstruction *instruction, Operands *operands, int variant, int line);
void meet_block(int line);

/* overlap.c */
void let_next_kernel_start(void), await_previous_kernel(void);
void note_global_read(const void *source);

/* memory.c */
extern unsigned char *dynamic_shared;
uint32_t shared_address(const void *pointer, int line);
unsigned char *shared_pointer(uint32_t address, unsigned size, int line);
int is_device_memory(const void *start, size_t size);
int is_near_dynamic_shared(const void *pointer);
int place_shared_memory(unsigned dynamic_bytes, unsigned char *static_start, unsigned char *static_end);
void poison_shared_memory(void);
void check_shared_fences(void);
void publish_shared_memory(void);
const unsigned char *published_chunk(uint32_t address, int line);

/* warpgroups.c. A wgmma's variant has its columns / 8 for the rows. */
WarpInstruction wgmma, wgmma_from_registers, open_multiplies, commit_multiplies, wait_for_multiplies, fence_async_proxy;
void forget_multiplies(void), check_multiplies(void);

/* instructions.c */
enum Element { F16, BF16, TF32, S8, U8 };
#define MMA_VARIANT(rows, depth, left, right) ((rows) << 24 | (depth) << 16 | (left) << 8 | (right))
WarpInstruction mma, load_matrices, load_matrices_transposed, shuffle;
void copy_async(const Operands *operands, int line);
void commit_copies(void);
void wait_for_copies(unsigned groups_left);
void forget_copies(void);
void start_counting_banks(void);
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c);
uint32_t round_to(enum Element element, uint32_t bits), widen_half(uint32_t bits), approximate_exp2(uint32_t bits);
