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
