/* What the executor needs from the program that calls it. ort/ implements this. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Status Status;         /* a failure; null means success */
typedef struct Call Call;             /* one call of a node, with its tensors and threads */
typedef struct Attributes Attributes; /* a node's */
typedef struct Allocator Allocator;   /* the one that the caller's own tensors come from */
typedef enum { FAILED, BAD_INPUT } Failure;

Status *fail(Failure kind, const char *format, ...);
#define out_of_memory() fail(FAILED, "out of memory.")
#define TRY(call) do { Status *failure = (call); if (failure) return failure; } while (0)

Status *read_attribute(const Attributes *attributes, const char *name, char **text); /* which the reader frees */
/* `given_rank` is -1 for an input that is missing. Only if it is `rank` are `shape` and `data` filled in. */
Status *call_input(Call *call, int input, int rank, int *given_rank, int64_t *shape, void **data);
Status *call_input_data(Call *call, int input, void **data); /* faster, where the shape does not matter */
Status *call_output(Call *call, int output, int rank, const int64_t *shape, void **data);
Status *call_stream(Call *call, void **stream); /* on which its tensors are ready, if they are on a GPU */
Status *call_in_parallel(Call *call, void (*body)(void *data, size_t nth), size_t count, void *data);

Status *call_allocator(Call *call, Allocator **allocator); /* which the taker releases */
void allocator_release(Allocator *allocator);
void *allocator_take(Allocator *allocator, size_t size); /* null if there is no memory */
void allocator_give_back(Allocator *allocator, void *block);
