/* What the parts of the stand-in driver share, with each other and with the stand-in runtime. */
#include "grid.h"

enum { MOST_ARGUMENTS = 64, MOST_DEVICES = 4 };
enum { INVALID = 1, NO_CONTEXT = 201, WRONG_CONTEXT = 400, NOT_FOUND = 500, NOT_READY = 600, NOT_SUPPORTED = 801, CAPTURING = 900 };

typedef struct Function { Launcher *launcher; unsigned shared_limit; int device; struct Function *next; } Function;
typedef struct { Function *function; unsigned grid[3], block[3], shared_bytes; void **arguments, **extra; } KernelNode;
typedef struct {
  enum { KERNEL, COPY, FILL, TIME, WAIT } kind;
  Function *function;
  unsigned blocks, threads, shared_bytes;
  enum { ORDERED, OVERLAPPED, UNORDERED } order; /* after the command before it */
  int64_t arguments[MOST_ARGUMENTS];
} Command;

/* A stream's work, or a graph's. */
typedef struct Queue {
  size_t count;
  Command *commands;
  int device, error, is_the_runtimes;
  size_t done, dropped;  /* of a stream's commands: those that have run, and earlier ones that are no longer held */
  struct Queue *capture; /* the graph that takes a stream's commands meanwhile */
  struct Queue *twin;    /* a graph's executable, and the reverse, while both live */
  struct Queue *next_stream;
} Queue;

typedef struct {
  double milliseconds; /* 0 until a graph has timed it */
  Queue *stream;       /* it happens when this has run so many commands */
  size_t position;
} Event;

extern int live_allocations;
int architecture(void);   /* as in sm_80 */
int current_device(void); /* -1 if this thread has no context */
int is_uploaded(const char *lowest, const char *highest);
int spoils_a_capture(void); /* whether allocating now would */

int append(Queue *queue, Command command);
int describe_kernel(const KernelNode *node, int device, Command *command);
int finish(Queue *stream);
int finish_all(void);

int cuCtxSetCurrent(int *context);
int cuDevicePrimaryCtxRetain(int **context, int device);
int cuDeviceGetCount(int *count);
int cuGraphCreate(Queue **graph, unsigned flags);
