/* Hopper's wgmma, after the PTX manual's "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
 *
 * Each warp works out its own 16 rows. Until it has waited, its accumulators hold poison, and what it read of
 * shared memory must not change. It reads a copy of that memory, which only fence.proxy.async brings up to date.
 */
#include <string.h>

#include "threads.h"
#include "elements.h"

enum { GROUP_WARPS = 4, ROWS = 16, MOST_COLUMNS = 256, MOST_DEPTH = 32, MOST_READS = 256, MOST_TILES = 8 };
enum { POISON = 0x7fffdead }; /* a NaN, and far from any sum of bytes */

/* `count` rows or columns of a matrix in shared memory, from `first` on. */
typedef struct { uint64_t descriptor; int first, count, is_transposed; } Operand;
typedef struct { Operand operand; uint64_t checksum; unsigned group; } Read;
typedef struct { uint32_t *registers[LANES], values[LANES][MOST_COLUMNS / 2]; int count; unsigned group; } Tile;
typedef struct { unsigned is_open, groups, issued, finished, tiles; uint64_t history; } Progress;

int wgmma_instructions;
static Progress progress[MOST_THREADS / LANES];
static Read reads[MOST_THREADS / LANES][MOST_READS]; /* rings */
static Tile tiles[MOST_THREADS / LANES][MOST_TILES];

#define REQUIRE(holds, ...) if (!(holds)) kernel_fault(LAUNCH_FAILED, line, __VA_ARGS__)
#define WARP (threadIdx.x / LANES)

static uint64_t mixed(uint64_t hash, uint64_t word) { return hash = (hash ^ word) * 0x9e3779b97f4a7c15u, hash ^ hash >> 29; }
static uint32_t field(uint64_t descriptor, int bit) { return (descriptor >> bit & 0x3fff) << 4; }

/* An operand is 2 * count chunks of 16 bytes. They run along the depth, or if it is transposed along the columns. */
static uint32_t chunk_address(const Operand *operand, int chunk) {
  uint32_t leading = field(operand->descriptor, 16), stride = field(operand->descriptor, 32);
  int row = operand->is_transposed ? chunk % 16 : operand->first + chunk / 2;
  int along = operand->is_transposed ? chunk / 16 : chunk % 2;
  uint32_t address = field(operand->descriptor, 0) + row / 8 * stride + row % 8 * 128 + along / 8 * leading + along % 8 * 16;
  return address ^ (address >> 7 & 7) << 4;
}

static uint64_t checksum(const Operand *operand, int line) {
  uint64_t hash = 0, words[2];
  for (int chunk = 0; chunk < 2 * operand->count; chunk++) {
    memcpy(words, shared_pointer(chunk_address(operand, chunk), 16, line), 16);
    hash = mixed(mixed(hash, words[0]), words[1]);
  }
  return hash;
}

/* Into to[depth][MOST_COLUMNS]. */
static void read_operand(Operand operand, enum Element element, int packed, double *to, int line) {
  Progress *self = &progress[WARP];
  const uint64_t descriptor = operand.descriptor;
  REQUIRE((descriptor & ~0x3fff3fff3fffu) == 1ull << 62, "the emulator knows only descriptors of the 128-byte swizzle");
  if (field(descriptor, 0) % 1024 > (operand.is_transposed ? 0 : 96) || field(descriptor, 0) % 32 || field(descriptor, 32) % 1024)
    kernel_fault(MISALIGNED_ADDRESS, line, "misaligned slab of wgmma");
  REQUIRE(!operand.is_transposed || operand.count % 64 == 0, "the emulator transposes only whole slabs");
  REQUIRE(self->issued - self->finished < MOST_READS, "more wgmmas are in flight than the emulator can hold");
  for (int chunk = 0; chunk < 2 * operand.count; chunk++) {
    uint32_t words[4];
    memcpy(words, published_chunk(chunk_address(&operand, chunk), line), 16);
    for (int i = 0; i < 4; i++)
      if (operand.is_transposed) unpack(element, words[i], to + chunk % 16 * MOST_COLUMNS + chunk / 16 * 8 + 2 * i, 1);
      else unpack(element, words[i], to + (chunk % 2 * 4 + i) * packed * MOST_COLUMNS + chunk / 2, MOST_COLUMNS);
  }
  reads[WARP][self->issued++ % MOST_READS] = (Read){operand, checksum(&operand, line), self->groups};
  self->history = mixed(self->history, descriptor);
}

static void require_untouched(const Tile *tile, int line) {
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < tile->count; i++)
      REQUIRE(tile->registers[lane][i] == POISON, "accumulators were written while a wgmma had them");
}

/* The accumulators of a wgmma that is in flight, or else these, which it takes from their threads. */
static Tile *tile_of(Operands *const lanes[LANES], int count, int line) {
  Progress *self = &progress[WARP];
  Tile *tile = tiles[WARP];
  for (; tile < tiles[WARP] + self->tiles; tile++)
    if (tile->registers[0] == lanes[0]->sums[0] && tile->count == count) return require_untouched(tile, line), tile;
  REQUIRE(self->tiles++ < MOST_TILES, "more accumulators are in flight than the emulator can hold");
  tile->count = count;
  for (int lane = 0; lane < LANES; lane++) {
    uint32_t *registers = tile->registers[lane] = lanes[lane]->sums[0];
    for (int i = 0; i < count; i++) {
      REQUIRE(lanes[lane]->sums[i] == registers + i, "the emulator takes only accumulators that lie in order");
      tile->values[lane][i] = registers[i], registers[i] = POISON;
    }
  }
  return tile;
}

/* in: the left operand's descriptor or four registers, the right one's descriptor, and the flags */
static void multiply(Operands *const lanes[LANES], int variant, int in_registers, int line) {
  const int columns = 8 * (variant >> 24), depth = variant >> 16 & 0xff, packed = depth / 8;
  const enum Element left = variant >> 8 & 0xff, right = variant & 0xff;
  const int integers = packed == 4, second = in_registers ? 4 : 1;
  const uint64_t *in = lanes[0]->in;
  static double a[MOST_DEPTH][MOST_COLUMNS], b[MOST_DEPTH][MOST_COLUMNS];
  REQUIRE(blockDim.x % (GROUP_WARPS * LANES) == 0, "wgmma needs whole warpgroups");
  REQUIRE(progress[WARP].is_open, "a group of wgmmas did not start with wgmma.fence");
  for (int lane = 0; lane < LANES; lane++) {
    const uint64_t *own = lanes[lane]->in;
    REQUIRE(own[second] == in[second] && (in_registers || own[0] == in[0]), "lanes gave wgmma different descriptors");
    for (int i = 0; in_registers && i < 4; i++)
      unpack(left, own[i], &a[(i / 2 * 4 + lane % 4) * packed][lane / 4 + i % 2 * 8], MOST_COLUMNS);
  }
  if (!in_registers) read_operand((Operand){in[0], WARP % GROUP_WARPS * ROWS, ROWS}, left, packed, *a, line);
  read_operand((Operand){in[second], 0, columns, packed == 2 && in[in_registers ? 8 : 6]}, right, packed, *b, line);

  Tile *tile = tile_of(lanes, columns / 2, line);
  tile->group = progress[WARP].groups;
  for (int row = 0; row < ROWS; row++) {
    double products[MOST_COLUMNS];
    memset(products, 0, columns * sizeof *products);
    for (int k = 0; k < depth; k++)
      for (int column = 0; column < columns; column++) products[column] += a[k][row] * b[k][column];
    for (int column = 0; column < columns; column++) {
      uint32_t *sum = &tile->values[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
      *sum = integers ? *sum + (uint32_t)(int64_t)products[column] : truncated(as_float(*sum) + products[column]);
    }
  }
  wgmma_instructions++;
}

void wgmma(Operands *const lanes[LANES], int variant, int line) { multiply(lanes, variant, 0, line); }
void wgmma_from_registers(Operands *const lanes[LANES], int variant, int line) { multiply(lanes, variant, 1, line); }

/* A GPU needs no fence before a group that only adds to the last one's sums. This asks for one all the same. */
void open_multiplies(Operands *const lanes[LANES], int variant, int line) { progress[WARP].is_open = 1; }
void commit_multiplies(Operands *const lanes[LANES], int variant, int line) { progress[WARP].is_open = 0, progress[WARP].groups++; }

void wait_for_multiplies(Operands *const lanes[LANES], int groups_left, int line) {
  Progress *self = &progress[WARP];
  for (; self->finished < self->issued; self->finished++) {
    const Read *read = &reads[WARP][self->finished % MOST_READS];
    if (read->group + groups_left >= self->groups) break;
    REQUIRE(checksum(&read->operand, line) == read->checksum, "a slab was overwritten while a wgmma read it");
  }
  for (unsigned nth = self->tiles; nth--;) {
    Tile *tile = &tiles[WARP][nth];
    if (tile->group + groups_left >= self->groups) continue;
    require_untouched(tile, line);
    for (int lane = 0; lane < LANES; lane++) memcpy(tile->registers[lane], tile->values[lane], 4 * tile->count);
    if (nth != --self->tiles) *tile = tiles[WARP][self->tiles];
  }
}

void fence_async_proxy(Operands *const lanes[LANES], int variant, int line) { publish_shared_memory(); }

void forget_multiplies(void) { memset(progress, 0, sizeof progress); }

void check_multiplies(void) {
  const int line = 0;
  for (unsigned warp = 0; warp < blockDim.x / LANES; warp++) {
    REQUIRE(!progress[warp].tiles, "a warp ended while its wgmmas were in flight");
    REQUIRE(progress[warp].history == progress[warp - warp % GROUP_WARPS].history, "a warp diverged from its warpgroup's wgmmas");
  }
}
