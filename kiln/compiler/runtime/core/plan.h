/* The tables that describe each partition; emit_c.py writes them. A size is named by its instruction's number. */
#pragma once
#include <stdint.h>

typedef int32_t Kernel(const int64_t *arguments, int64_t task, char *scratch);
enum { INDEX_OUT_OF_BOUNDS = 1, DIVISION_BY_ZERO = 2 }; /* flags, in the first int32 of a kernel's scratch */

/* READ takes axis `right` of input `left`. The first instructions read the symbols, one for each range.
 * COUNT counts the kept tokens, or with `left` those of the longest row. `right` is the size that is the anchor. */
typedef struct { enum { CONSTANT, READ, ADD, MUL, DIV, MIN, MAX, STRETCH, COUNT, THREADS } op; int64_t left, right; } Instruction;
/* It has no bytes if only its shape is read. One that stays on the host does so even where the others are on a GPU. */
typedef struct { int element_type, stays_on_host, bytes, rank; const int *sizes; } Port;
typedef struct { int64_t low, high, step; } Range;
typedef struct { int input, has_live; double pad, live; } Padding; /* as in ir/padding.py */
typedef struct { int count; const int *sizes; } Slot;
typedef struct { enum { INPUT, OUTPUT, SLOT, WEIGHTS, SIZE, ITERATION } space; int64_t index; } Operand;
/* `kernel` is a Kernel on the CPU, and the name of one on a GPU, where `tasks` counts blocks of `threads` threads,
 * and `scratch` is a block's dynamic shared memory, a constant. `threads` is a count, and not a size's number. */
typedef struct { void *kernel; int first_operand, operand_count, tasks, work, scratch, threads; } Step;
/* The next `step_count` steps run in order, `iterations` times over. Outside a loop that is one step, once. */
/* Where `input` is not -1, the run copies it into `output`, which a caller may have bound to the same memory. */
typedef struct { int step_count, iterations, input, output; } Run;

typedef struct {
  const char *op_type;
  int awaits_faults; /* a kernel may raise a flag after its launch has returned */
  const Padding *padding; /* null if no size is counted */
  int input_count; const Port *inputs; /* the last is the weights */
  int output_count; const Port *outputs;
  int range_count; const Range *ranges;
  int requirement_count; const int *requirements; /* sizes that must be zero */
  int slot_count; const Slot *slots;
  int operand_count; const Operand *operands;
  int step_count; const Step *steps;
  int run_count; const Run *runs;
  int instruction_count; const Instruction *instructions;
} Plan;

/* What a processor may have, as kiln/target/features.py names it. */
enum {
  SSE4 = 1 << 0, AVX2 = 1 << 1, AVX_VNNI = 1 << 2, AVX512 = 1 << 3, AVX512_VNNI = 1 << 4, AVX512_BF16 = 1 << 5,
  NEON = 1 << 8, DOTPROD = 1 << 9, I8MM = 1 << 10, BF16 = 1 << 11,
  WGMMA = 1 << 16
};
/* Every partition's plan for one target. The plans of all targets have the same ports, ranges and requirements. */
typedef struct {
  const char *name, *feature_names;
  unsigned features;
  int plan_count; const Plan *plans;
  const unsigned char *image; /* a GPU's kernels */
  int overlaps_launches;      /* each of those waits for the kernel before it, and so may be started early */
} Target;
typedef struct {
  const char *domain;
  const Plan *guard; /* only its ports and ranges; null if the model has no guard */
  int target_count; const Target *targets; /* the best last */
} Library;
extern const Library kiln_library;
