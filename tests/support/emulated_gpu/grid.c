/* Runs a kernel's blocks one after another, and a block's threads as coroutines.
 *
 * A warp runs alone from one block barrier to the next, and a lane from one warp-wide instruction to the next.
 * The order of blocks, warps and lanes keeps changing, so a missing barrier gives wrong values.
 */
#include "grid.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <ucontext.h>

#include "threads.h"

/* Stacks that were a power of two apart would all fall in the same sets of the cache. */
enum { STACK = (1 << 17) + 832, INVALID_VALUE = 1 };
typedef struct {
  enum { EXITED, READY, AT_WARP, AT_BLOCK } state;
  int line, variant;
  WarpInstruction *instruction;
  /* Unlike swapcontext, _longjmp makes no system call. */
  jmp_buf *next, start, paused;
} Thread;

Index threadIdx, blockIdx, blockDim = {0, 1, 1}, gridDim = {0, 1, 1};
char grid_fault[256];

static Thread threads[MOST_THREADS];
static Operands *offered[LANES];
static jmp_buf scheduler, launch;
static int lane_step;
static Launcher *kernel;
static const int64_t *kernel_arguments;
static _Thread_local struct { unsigned most_threads; unsigned char *shared, *shared_end; } declared;
static pthread_t launching_thread;

void kernel_fault(int code, int line, const char *format, ...) {
  char what[160], where[32] = "";
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  if (line) snprintf(where, sizeof where, ", line %d", line);
  snprintf(grid_fault, sizeof grid_fault, "%s (block %u, thread %u%s)", what, blockIdx.x, threadIdx.x, where);
  fprintf(stderr, "Emulated GPU: %s\n", grid_fault); /* repair would otherwise hide it */
  _longjmp(launch, code);
}

void declare_kernel(unsigned most_threads, unsigned char *shared, unsigned char *shared_end) {
  declared.most_threads = most_threads, declared.shared = shared, declared.shared_end = shared_end;
}

__attribute__((noreturn)) static void resume_from(int lane) {
  unsigned first = threadIdx.x / LANES * LANES;
  for (; 0 <= lane && lane < LANES; lane += lane_step)
    if (threads[first + lane].state == READY) _longjmp(*threads[threadIdx.x = first + lane].next, 1);
  _longjmp(scheduler, 1);
}

static void pause_thread(int state, int line) {
  Thread *self = &threads[threadIdx.x];
  self->state = state, self->line = line, self->next = &self->paused;
  if (!_setjmp(self->paused)) resume_from(threadIdx.x % LANES + lane_step);
}

void meet_block(int line) { pause_thread(AT_BLOCK, line); }

void meet_warp(WarpInstruction *instruction, Operands *operands, int variant, int line) {
  threads[threadIdx.x].instruction = instruction, threads[threadIdx.x].variant = variant;
  offered[threadIdx.x % LANES] = operands;
  pause_thread(AT_WARP, line);
}

/* Never returns, so every block can enter its frame again at `start`. */
static void thread_main(void) {
  if (!_setjmp(threads[threadIdx.x].start)) _longjmp(scheduler, 1);
  kernel(kernel_arguments);
  threads[threadIdx.x].state = EXITED;
  resume_from(threadIdx.x % LANES + lane_step);
}

static void create_threads(unsigned count) {
  static _Alignas(64) char stacks[MOST_THREADS][STACK];
  static unsigned created;
  for (; created < count; created++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[threadIdx.x = created], .ss_size = STACK};
    context.uc_link = NULL;
    makecontext(&context, thread_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

/* The same sequence for every launch, so a failure repeats. */
static uint64_t random_state;
static unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 33) % limit;
}

static void run_lanes(unsigned first) {
  start_counting_banks();
  threadIdx.x = first, lane_step = random_below(2) ? 1 : -1;
  if (!_setjmp(scheduler)) resume_from(lane_step > 0 ? 0 : LANES - 1);
}

/* Until each lane has exited or is at a block barrier. */
static void run_warp(unsigned first) {
  for (Thread *lanes = &threads[first];;) {
    run_lanes(first);
    const Thread *leader = lanes;
    while (leader->state != AT_WARP)
      if (++leader == lanes + LANES) return;
    for (Thread *lane = lanes; lane < lanes + LANES; lane++) {
      if (lane->state == EXITED && !leader->instruction) continue;
      if (lane->state != AT_WARP || lane->line != leader->line || lane->instruction != leader->instruction ||
          lane->variant != leader->variant) {
        threadIdx.x = lane - threads;
        kernel_fault(LAUNCH_FAILED, leader->line, "a lane diverged from a warp-wide instruction");
      }
      lane->state = READY;
    }
    if (leader->instruction) leader->instruction(offered, leader->variant, leader->line);
  }
}

/* Whether any thread was waiting. As on a GPU, threads that have exited are not waited for. */
static int release_barrier(void) {
  int line = 0;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
    Thread *thread = &threads[threadIdx.x];
    if (thread->state == EXITED) continue;
    if (line && thread->line != line)
      kernel_fault(LAUNCH_FAILED, thread->line, "deadlock: other threads wait at the barrier on line %d", line);
    line = thread->line, thread->state = READY;
  }
  return line;
}

int blocks_run;

static void run_block(void) {
  blocks_run++;
  poison_shared_memory();
  forget_copies();
  forget_multiplies();
  for (unsigned t = 0; t < blockDim.x; t++) threads[t].state = READY, threads[t].next = &threads[t].start;
  unsigned warps = blockDim.x / LANES;
  do {
    unsigned start = random_below(warps), step = random_below(2) ? 1 : warps - 1;
    for (unsigned i = 0; i < warps; i++) run_warp((start + i * step) % warps * LANES);
  } while (release_barrier());
  check_shared_fences();
  check_multiplies();
}

static void on_bad_access(int number, siginfo_t *details, void *context) {
  if (!pthread_equal(pthread_self(), launching_thread)) return (void)signal(number, SIG_DFL);
  const char *memory = is_near_dynamic_shared(details->si_addr) ? "shared" : "device";
  kernel_fault(ILLEGAL_ADDRESS, 0, "access outside %s memory", memory);
}

static int run_blocks(void) {
  switch (_setjmp(launch)) {
    case 0: break;
    case ILLEGAL_ADDRESS: return ILLEGAL_ADDRESS;
    case MISALIGNED_ADDRESS: return MISALIGNED_ADDRESS;
    default: return LAUNCH_FAILED;
  }
  random_state = 0;
  /* Odd blocks go up and then even ones come down, so no block can count on being first or last. */
  for (unsigned i = 0, odd = gridDim.x / 2; i < gridDim.x; i++) {
    blockIdx.x = i < odd ? 2 * i + 1 : 2 * (gridDim.x - 1 - i);
    run_block();
  }
  return 0;
}

int run_grid(Launcher *launcher, unsigned blocks, unsigned size, unsigned shared_bytes, const int64_t *arguments) {
  static pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_launch);
  *grid_fault = 0;
  launcher(NULL);
  int error = INVALID_VALUE;
  if (blocks && size && size % LANES == 0 && size <= MOST_THREADS && size <= declared.most_threads &&
      place_shared_memory(shared_bytes, declared.shared, declared.shared_end)) {
    kernel = launcher, kernel_arguments = arguments, gridDim.x = blocks, blockDim.x = size;
    launching_thread = pthread_self();
    create_threads(size);
    struct sigaction ours = {.sa_sigaction = on_bad_access, .sa_flags = SA_SIGINFO | SA_NODEFER}, theirs;
    sigaction(SIGSEGV, &ours, &theirs);
    error = run_blocks();
    sigaction(SIGSEGV, &theirs, NULL);
  }
  pthread_mutex_unlock(&one_launch);
  return error;
}
