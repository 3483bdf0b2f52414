// Hopper's wgmma. A warpgroup of four warps multiplies 64 rows by COLUMNS, two chunks deep, while its threads go on.
// Warp w holds rows 16w to 16w + 15 as a warp tile of one fragment by COLUMNS / 8, and a left operand in
// registers as mma.sync does. Slabs start on multiples of 1,024 bytes, where theirs is wgmma's 128-byte swizzle.
namespace kiln {

using Descriptor = unsigned long long;

// wgmma.py writes out those that kernels name. Each has `Operands`, `COLUMNS`, and `start(sums, left, right)`.
template <class Instruction, int COLUMNS> struct Wgmma;

// The start, the bytes to the next 64 columns of a transposed operand, the bytes to the next 8 rows, the swizzle.
KILN_INLINE Descriptor descriptor(int offset, int slab_bytes = CHUNK_BYTES) {
  return (shared_address(offset) & 0x3FFFF) >> 4 | Descriptor(slab_bytes >> 4) << 16 |
         Descriptor(8 * ROW_BYTES >> 4) << 32 | 1ull << 62;
}

// wgmma sees what the block's threads wrote to shared memory, or saw their copies write, only after this.
KILN_INLINE void publish_slabs() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
  __syncthreads();
}

KILN_INLINE void pin_register(float &value) { asm volatile("" : "+f"(value) : : "memory"); }
KILN_INLINE void pin_register(int &value) { asm volatile("" : "+r"(value) : : "memory"); }
KILN_INLINE void pin_register(Word &value) { asm volatile("" : "+r"(value) : : "memory"); }

// nvcc does not know that a wgmma outlasts its statement. This keeps it from moving a write of these
// registers below a later `open_multiplies`, or a read above an earlier `await_multiplies`.
template <int COUNT, class Value> KILN_INLINE void pin(Value *registers) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) pin_register(registers[i]);
}

// A group of wgmmas lies between these two. Its sums and slabs are in use until it has been awaited.
KILN_INLINE void open_multiplies() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
KILN_INLINE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

// For all of this warp's groups but the last PENDING.
template <int PENDING> KILN_INLINE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Both operands have the depth along their rows. `left` names the warpgroup's first row.
template <int CHUNKS, class Multiply, class Sum> KILN_INLINE void start_slab(Multiply, Sum *sums, int left, int right) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk += 2)
    Multiply::start(sums, descriptor(left + chunk * CHUNK_BYTES), descriptor(right + chunk * CHUNK_BYTES));
}

// One step of a product's pipeline. Once all but the last group has been awaited, only this step is in flight.
template <class Multiply, class Sum> KILN_INLINE void start_step(Multiply multiply, Sum *sums, int left, int right) {
  open_multiplies();
  start_slab<ROW_CHUNKS>(multiply, sums, left, right);
  commit_multiplies();
}

// wgmma would truncate to tf32, so the left operand passes through registers to be rounded. It does so in
// halves, of which one is loaded while the other is multiplied.
template <bool IS_RIGHT_ROUNDED, int COLUMNS>
KILN_INLINE void start_step(Wgmma<Tfloat32<IS_RIGHT_ROUNDED>, COLUMNS> multiply, float *sums, int left, int right) {
  int lane = threadIdx.x % 32, rows = left + threadIdx.x / 32 % 4 * 16 * ROW_BYTES;
#pragma unroll
  for (int first = 0; first < ROW_CHUNKS; first += 4) {
    if (first) await_multiplies<1>();
    Word a[2][4];
#pragma unroll
    for (int k = 0; k < 2; k++) load_matrices(a[k], rows + swizzled(lane % 16, first + 2 * k + lane / 16));
#pragma unroll
    for (int i = 0; i < 8; i++) pin_register(a[i / 4][i % 4] = Tfloat32<IS_RIGHT_ROUNDED>::left(a[i / 4][i % 4]));
    open_multiplies();
#pragma unroll
    for (int k = 0; k < 2; k++) multiply.start(sums, a[k], descriptor(right + (first + 2 * k) * CHUNK_BYTES));
    commit_multiplies();
  }
}

// A right operand that is no weight is rounded where it lies, by the threads that copied it.
template <int ROWS, int THREADS> KILN_INLINE void round_own_chunks(int slab) {
#pragma unroll
  for (int row = 0; row < ROWS; row += THREADS / ROW_CHUNKS) {
    void *chunk = shared_at(slab + row * ROW_BYTES + swizzled(threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS));
    Word words[4];
    load<CHUNK_BYTES>(words, chunk);
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = Tfloat32<false>::right(words[i]);
    store<CHUNK_BYTES>(chunk, words);
  }
}

// For 16-bit types. The right operand has a row for each of the 16 * STEPS along the depth, and a slab for
// each 64 columns, one after another.
template <int STEPS, class Multiply>
KILN_INLINE void start_transposed(Multiply, float *sums, const Word (&left)[STEPS][4], int right) {
  static_assert(Multiply::COLUMNS % 64 == 0);
#pragma unroll
  for (int step = 0; step < STEPS; step++)
    Multiply::template start<true>(sums, left[step], descriptor(right + step * 16 * ROW_BYTES, STEPS * 16 * ROW_BYTES));
}

}  // namespace kiln
