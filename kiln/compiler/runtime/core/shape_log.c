/* Calls are counted in memory, and now and then merged into the file under a lock, so processes can share it.
 * The file has one line for each dimension, which kiln/spec/shape_log.py describes. Trouble with it never fails a call. */
#include "shape_log.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "frame.h"

#define HEADING "# Kiln shape log: dimension, least size, greatest size, size:calls\n"
enum { EXACT_BITS = 4, BUCKETS = 8 * 62 };
static const int64_t PAUSE = 1000000000; /* between merges, unless a size is new */

typedef struct { int64_t size, calls; } Bucket; /* the size is the last that fell into it */
typedef struct { int position; char *key; int64_t least, greatest; Bucket buckets[BUCKETS]; } Dimension;

struct ShapeLog {
  struct ShapeLog *next;
  Lock lock;
  char *path;
  bool has_warned;
  int64_t unmerged, merged_at;
  int count;
  Dimension dimensions[];
};

static Lock open_logs_lock;
static ShapeLog *open_logs;

/* One for each size below 16, and then eight for each doubling. */
static Bucket *bucket_of(Dimension *dimension, int64_t size) {
  int dropped = size < 1 << EXACT_BITS ? 0 : 64 - __builtin_clzll(size) - EXACT_BITS;
  return &dimension->buckets[8 * dropped + (size >> dropped)];
}

/* True if the range has grown. */
static bool count(Dimension *dimension, int64_t size, int64_t calls) {
  if (size < 0) return false;
  Bucket *bucket = bucket_of(dimension, size);
  if (calls > 0 && !__builtin_add_overflow(bucket->calls, calls, &calls)) *bucket = (Bucket){size, calls};
  bool is_new = size < dimension->least || size > dimension->greatest;
  if (size < dimension->least) dimension->least = size;
  if (size > dimension->greatest) dimension->greatest = size;
  return is_new;
}

/* Adds a line of the file to its dimension. False if it is another's. */
static bool absorb(ShapeLog *log, char *line) {
  for (Dimension *dimension = log->dimensions; dimension < log->dimensions + log->count; dimension++) {
    size_t length = strlen(dimension->key);
    if (strncmp(line, dimension->key, length) || line[length] != '\t') continue;
    for (char *rest = line + length; *rest == '\t';) {
      int64_t size = strtoll(rest + 1, &rest, 10);
      count(dimension, size, *rest == ':' ? strtoll(rest + 1, &rest, 10) : 0);
    }
    return true;
  }
  return false;
}

static void print_counts(const ShapeLog *log, FILE *text) {
  for (const Dimension *dimension = log->dimensions; dimension < log->dimensions + log->count; dimension++) {
    fprintf(text, "%s\t%" PRId64 "\t%" PRId64, dimension->key, dimension->least, dimension->greatest);
    for (const Bucket *bucket = dimension->buckets; bucket < dimension->buckets + BUCKETS; bucket++)
      if (bucket->calls) fprintf(text, "\t%" PRId64 ":%" PRId64, bucket->size, bucket->calls);
    fputc('\n', text);
  }
}

static const char *merge_into(void *log, char *old, FILE *text) {
  if (*old && strncmp(old, HEADING, strlen(HEADING))) return "it holds something else";
  if (!*old) fputs(HEADING, text);
  while (*old) {
    char *line = take_line(&old);
    if (*line && !absorb(log, line)) fprintf(text, "%s\n", line);
  }
  print_counts(log, text);
  return NULL;
}

static void forget_calls(ShapeLog *log) {
  for (int i = 0; i < log->count; i++) memset(log->dimensions[i].buckets, 0, sizeof log->dimensions[i].buckets);
  log->unmerged = 0;
}

/* A call does not wait for another process's lock: its counts stay for the next merge. */
static void merge(ShapeLog *log, int attempts) {
  const char *problem;
  if (!os_edit_file(log->path, attempts, merge_into, log, &problem)) return;
  if (problem && !log->has_warned) fprintf(stderr, "Kiln: the file in KILN_SHAPE_LOG is not used: %s.\n", problem);
  log->has_warned |= problem != NULL;
  forget_calls(log);
  log->merged_at = os_now();
}

ShapeLog *shape_log_open(const Plan *plan, const char *axes) {
  const char *path = os_setting("KILN_SHAPE_LOG");
  if (!path || !*path || !*axes) return NULL;
  size_t lines = 0;
  for (const char *c = axes; *c; c++) lines += *c == '\n';
  ShapeLog *log = calloc(1, sizeof *log + lines * sizeof(Dimension));
  if (!log) return NULL;
  /* The process may change its folder later. */
  if (!(log->path = os_absolute_path(path))) return free(log), NULL;
  for (char *end; (end = strchr(axes, '\n')); axes = end + 1) {
    char *key;
    long input = strtol(axes, &key, 10), axis = strtol(key, &key, 10);
    if (key >= end || input < 0 || input >= plan->input_count || axis < 0 || axis >= plan->inputs[input].rank) continue;
    Dimension *dimension = &log->dimensions[log->count];
    dimension->position = shape_length(plan, input) + axis, dimension->least = INT64_MAX, dimension->greatest = -1;
    if (!(dimension->key = calloc(1, end - key))) continue;
    memcpy(dimension->key, key + 1, end - key - 1);
    log->count++;
  }
  os_lock(&open_logs_lock);
  log->next = open_logs, open_logs = log;
  os_unlock(&open_logs_lock);
  return log;
}

void shape_log_add(ShapeLog *log, const int64_t *shapes) {
  os_lock(&log->lock);
  bool is_due = false;
  for (int i = 0; i < log->count; i++) is_due |= count(&log->dimensions[i], shapes[log->dimensions[i].position], 1);
  log->unmerged++;
  if (is_due || os_now() - log->merged_at > PAUSE) merge(log, 1);
  os_unlock(&log->lock);
}

static void merge_the_rest(ShapeLog *log) {
  os_lock(&log->lock);
  if (log->unmerged) merge(log, 200);
  os_unlock(&log->lock);
}

void shape_log_close(ShapeLog *log) {
  if (!log) return;
  os_lock(&open_logs_lock);
  ShapeLog **link = &open_logs;
  while (*link != log) link = &(*link)->next;
  *link = log->next;
  os_unlock(&open_logs_lock);
  merge_the_rest(log);
  for (int i = 0; i < log->count; i++) free(log->dimensions[i].key);
  free(log->path);
  free(log);
}

/* Many programs exit without closing their sessions. */
__attribute__((destructor)) static void merge_open_logs(void) {
  os_lock(&open_logs_lock);
  for (ShapeLog *log = open_logs; log; log = log->next) merge_the_rest(log);
  os_unlock(&open_logs_lock);
}
