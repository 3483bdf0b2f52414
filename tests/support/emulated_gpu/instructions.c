/* PTX instructions, with the fragment layouts of the PTX manual's "Matrix Fragments" sections. */
#include <string.h>

#include "threads.h"
#include "elements.h"

/* A conflict is a 16-byte access to banks that another of the same eight lanes has already used. */
int mma_instructions, bank_conflicts, copied_chunks;

uint32_t round_to(enum Element element, uint32_t bits) {
  if (isnan(as_float(bits))) return element == TF32 ? 0x7fffe000 : 0x7fff;
  if (element == TF32) return (bits + 0x1000) & ~0x1fffu; /* ties away from zero */
  if (element == BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return (union { _Float16 value; uint16_t bits; }){(_Float16)as_float(bits)}.bits;
}

uint32_t widen_half(uint32_t bits) {
  uint32_t sign = (bits & 0x8000) << 16, size = bits & 0x7fff;
  if (size < 0x400) return sign | as_bits(size * 0x1p-24f);
  return sign | ((size << 13) + (size < 0x7c00 ? 112 << 23 : 224 << 23));
}

/* Two in each word. A double holds the product exactly. */
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  union { _Float16 halves[2]; uint32_t bits; } result;
  for (int i = 0; i < 2; i++, a >>= 16, b >>= 16, c >>= 16)
    result.halves[i] = (double)as_float(widen_half(a)) * as_float(widen_half(b)) + as_float(widen_half(c));
  return result.bits;
}

uint32_t approximate_exp2(uint32_t bits) {
  float power = exp2f(as_float(bits));
  return power < FLT_MIN ? 0 : as_bits(power);
}

/* in: the value, the lane to read */
void shuffle(Operands *const lanes[LANES], int variant, int line) {
  for (int lane = 0; lane < LANES; lane++) lanes[lane]->out[0] = lanes[lanes[lane]->in[1]]->in[0];
}

/* in: the registers of A, B and C */
void mma(Operands *const lanes[LANES], int variant, int line) {
  const int rows = variant >> 24, depth = variant >> 16 & 0xff;
  const enum Element left = variant >> 8 & 0xff, right = variant & 0xff;
  const int integers = left == S8 || left == U8, packed = integers ? 4 : left == TF32 ? 1 : 2;
  const int halves = rows / 8, steps = depth / (4 * packed);
  typedef double Row __attribute__((vector_size(8 * sizeof(double))));
  double a[16][32];
  union { Row row; double at[8]; } b[32], c[16];
  for (int lane = 0; lane < LANES; lane++) {
    const int group = lane / 4, member = lane % 4;
    const uint64_t *in = lanes[lane]->in;
    for (int step = 0; step < steps; step++)
      for (int half = 0; half < halves; half++)
        unpack(left, *in++, &a[group + 8 * half][(4 * step + member) * packed], 1);
    for (int step = 0; step < steps; step++)
      unpack(right, *in++, (double *)b + (4 * step + member) * packed * 8 + group, 8);
    for (int i = 0; i < 2 * halves; i++)
      c[group + i / 2 * 8].at[2 * member + i % 2] = integers ? (double)(int32_t)in[i] : as_float(in[i]);
  }
  for (int row = 0; row < rows; row++) {
    Row sums = c[row].row;
    for (int k = 0; k < depth; k++) sums += a[row][k] * b[k].row;
    c[row].row = sums;
  }
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 2 * halves; i++) {
      double sum = c[lane / 4 + i / 2 * 8].at[lane % 4 * 2 + i % 2];
      lanes[lane]->out[i] = integers ? (uint32_t)(int64_t)sum : truncated(sum);
    }
  mma_instructions++;
}

static unsigned banks_of(uint32_t address) { return 1u << address / 16 % 8; }

/* Lanes 8m to 8m + 7 give the addresses of matrix m's rows. */
static void read_matrix(Operands *const lanes[8], uint16_t rows[8][8], int line) {
  unsigned used = 0;
  for (int row = 0; row < 8; row++) {
    uint32_t address = lanes[row]->in[0];
    memcpy(rows[row], shared_pointer(address, 16, line), 16);
    if (used & banks_of(address)) {
      int broadcast = 0;
      for (int other = 0; other < row; other++) broadcast |= (uint32_t)lanes[other]->in[0] == address;
      bank_conflicts += !broadcast;
    }
    used |= banks_of(address);
  }
}

void load_matrices(Operands *const lanes[LANES], int count, int line) {
  for (int matrix = 0; matrix < count; matrix++) {
    uint16_t rows[8][8];
    read_matrix(lanes + 8 * matrix, rows, line);
    for (int lane = 0; lane < LANES; lane++)
      lanes[lane]->out[matrix] = rows[lane / 4][lane % 4 * 2] | (uint32_t)rows[lane / 4][lane % 4 * 2 + 1] << 16;
  }
}

void load_matrices_transposed(Operands *const lanes[LANES], int count, int line) {
  for (int matrix = 0; matrix < count; matrix++) {
    uint16_t rows[8][8];
    read_matrix(lanes + 8 * matrix, rows, line);
    for (int lane = 0; lane < LANES; lane++)
      lanes[lane]->out[matrix] = rows[lane % 4 * 2][lane / 4] | (uint32_t)rows[lane % 4 * 2 + 1][lane / 4] << 16;
  }
}

/* An asynchronous copy poisons its destination at once, and lands only when its thread waits for it. */
enum { MOST_COPIES = 256 };
typedef struct { unsigned char *to; const void *from; unsigned size, read, group; } Copy;
static Copy copies[MOST_THREADS][MOST_COPIES + 1]; /* rings, with padding against cache conflicts */
static struct { unsigned issued, landed, groups; } queues[MOST_THREADS];
/* Lanes run one at a time, so each lane's nth copy since the warp last met counts as the same instruction. */
static struct { unsigned any; uint8_t by_lane[LANES], banks[LANES / 8][256]; } recent;

void forget_copies(void) { memset(queues, 0, blockDim.x * sizeof *queues); }

void start_counting_banks(void) {
  if (recent.any) memset(&recent, 0, sizeof recent);
}

static void count_banks(uint32_t address) {
  unsigned lane = threadIdx.x % LANES;
  uint8_t *used = &recent.banks[lane / 8][recent.by_lane[lane]++];
  bank_conflicts += !!(*used & banks_of(address));
  *used |= banks_of(address), recent.any = 1;
}

/* in: the destination, the source, the bytes to write, the bytes to read */
void copy_async(const Operands *operands, int line) {
  const uint64_t *in = operands->in;
  Copy copy = {shared_pointer(in[0], in[2], line), (const void *)in[1], in[2], in[3], queues[threadIdx.x].groups};
  if (in[1] % copy.size) kernel_fault(MISALIGNED_ADDRESS, line, "misaligned source of cp.async");
  if (copy.read > copy.size) kernel_fault(LAUNCH_FAILED, line, "cp.async reads more than it writes");
  if (copy.read) note_global_read(copy.from), copied_chunks++;
  if (copy.read && !is_device_memory(copy.from, copy.read))
    kernel_fault(ILLEGAL_ADDRESS, line, "cp.async reads outside device memory");
  if (queues[threadIdx.x].issued - queues[threadIdx.x].landed == MOST_COPIES)
    kernel_fault(LAUNCH_FAILED, line, "more copies are in flight than the emulator can hold");
  if (copy.size == 16) count_banks(in[0]);
  memset(copy.to, 0xff, copy.size);
  copies[threadIdx.x][queues[threadIdx.x].issued++ % MOST_COPIES] = copy;
}

void commit_copies(void) { queues[threadIdx.x].groups++; }

void wait_for_copies(unsigned groups_left) {
  for (typeof(*queues) *queue = &queues[threadIdx.x]; queue->landed < queue->issued; queue->landed++) {
    const Copy *copy = &copies[threadIdx.x][queue->landed % MOST_COPIES];
    if (copy->group + groups_left >= queue->groups) break;
    memset(copy->to, 0, copy->size);
    if (copy->read) memcpy(copy->to, copy->from, copy->read);
  }
}
