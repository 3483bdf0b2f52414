/* Moves a call's tensors through pinned memory, which the GPU reads and writes without the driver's help.
 *
 * All inputs go over as one transfer, and all outputs come back as one. Past a chunk's size they are cut up, so that
 * the GPU moves one chunk while the caller's threads copy the next. One thread copies far slower than PCIe does. */
#include <string.h>

#include "workspace.h"

enum {
  CHUNK = 4 << 20,
  MOST_STAGING = 16 * CHUNK, /* pinned memory cannot be paged out, so larger transfers go round it as a ring */
  PIECE = 256 << 10,         /* what one thread copies at a time */
  LEAST_SHARED_COPY = 1 << 20,
};

/* The bytes from `start` to `end` of device memory, and their place in pinned memory. */
typedef struct {
  const Frame *frame;
  bool is_upload;
  int64_t start, end;
  char *staged;
} Chunk;

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t upload_end(const Workspace *space) { return space->flags_offset + sizeof(int32_t); }

Status *reserve_staging(Workspace *space) {
  int64_t needed = lesser(greater(upload_end(space), space->arena_offset - space->flags_offset), MOST_STAGING);
  if (needed <= space->lane->staging_size) return NULL;
  int64_t size = PIECE;
  while (size < needed) size *= 2; /* pinning is slow, so shapes that keep growing should seldom need it */
  free_staging(space->lane);
  void *staging;
  TRY(CUDA(cuMemHostAlloc, &staging, size, 0));
  space->lane->staging = staging;
  space->lane->staging_size = size;
  return NULL;
}

static Chunk chunk_at(const Frame *frame, bool is_upload, int64_t start) {
  const Workspace *space = frame->workspace;
  int64_t first = is_upload ? 0 : space->flags_offset, end = is_upload ? upload_end(space) : space->arena_offset;
  return (Chunk){frame, is_upload, start, lesser(start + CHUNK, end), space->lane->staging + (start - first) % MOST_STAGING};
}

/* Copies what lies in one piece of a chunk between the caller's tensors and pinned memory. */
static void copy_piece(void *data, size_t piece) {
  const Chunk *chunk = data;
  const Frame *frame = chunk->frame;
  const Plan *plan = frame->plan;
  const Workspace *space = frame->workspace;
  bool is_upload = chunk->is_upload;
  int64_t piece_start = chunk->start + piece * PIECE, piece_end = lesser(piece_start + PIECE, chunk->end);
  for (int i = 0; i < (is_upload ? plan->input_count - 1 : plan->output_count); i++) {
    int64_t offset = space->port_offsets[is_upload ? i : plan->input_count + i];
    int64_t size = frame->sizes[(is_upload ? plan->inputs : plan->outputs)[i].bytes];
    int64_t start = greater(offset, piece_start), end = lesser(offset + size, piece_end);
    if (start >= end) continue;
    char *tensor = (char *)(is_upload ? frame->inputs : frame->outputs)[i] + (start - offset);
    char *staged = chunk->staged + (start - chunk->start);
    memcpy(is_upload ? staged : tensor, is_upload ? tensor : staged, end - start);
  }
}

static Status *copy_chunk(Chunk *chunk, Call *call) {
  int64_t size = chunk->end - chunk->start, pieces = (size + PIECE - 1) / PIECE;
  if (size >= LEAST_SHARED_COPY) return call_in_parallel(call, copy_piece, pieces, chunk);
  for (int64_t piece = 0; piece < pieces; piece++) copy_piece(chunk, piece);
  return NULL;
}

Status *upload_inputs(Frame *frame, Call *call) {
  Workspace *space = frame->workspace;
  for (int64_t start = 0; start < upload_end(space); start += CHUNK) {
    Chunk chunk = chunk_at(frame, true, start);
    if (start && chunk.staged == space->lane->staging) TRY(CUDA(cuStreamSynchronize, space->stream)); /* the ring is full */
    TRY(copy_chunk(&chunk, call));
    if (chunk.end == upload_end(space)) memset(chunk.staged + (space->flags_offset - start), 0, sizeof(int32_t));
    TRY(CUDA(cuMemcpyHtoDAsync_v2, space->memory + start, chunk.staged, chunk.end - start, space->stream));
  }
  return NULL;
}

static Status *fetch(const Workspace *space, Chunk chunk) {
  return CUDA(cuMemcpyDtoHAsync_v2, chunk.staged, space->memory + chunk.start, chunk.end - chunk.start, space->stream);
}

Status *download_outputs(Frame *frame, Call *call, int32_t *faults) {
  Workspace *space = frame->workspace;
  TRY(fetch(space, chunk_at(frame, false, space->flags_offset)));
  for (int64_t start = space->flags_offset; start < space->arena_offset; start += CHUNK) {
    Chunk chunk = chunk_at(frame, false, start);
    TRY(CUDA(cuStreamSynchronize, space->stream));
    if (chunk.end < space->arena_offset) TRY(fetch(space, chunk_at(frame, false, chunk.end)));
    if (start == space->flags_offset) memcpy(faults, chunk.staged, sizeof *faults);
    TRY(copy_chunk(&chunk, call));
  }
  return NULL;
}
