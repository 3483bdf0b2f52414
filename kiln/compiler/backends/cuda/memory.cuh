// Vector accesses, and the slabs in shared memory that feed the multiplications.
// The swizzle repeats every 1,024 bytes, and wgmma reckons it from the address.
extern __shared__ __align__(1024) unsigned char shared_memory[];

#define KILN_INLINE __device__ __forceinline__

namespace kiln {

using Word = unsigned;

template <int BYTES> struct Vector;
template <> struct Vector<2> { using Type = unsigned short; };
template <> struct Vector<4> { using Type = Word; };
template <> struct Vector<8> { using Type = uint2; };
template <> struct Vector<16> { using Type = uint4; };

template <int BYTES> KILN_INLINE void load(void *registers, const void *memory) {
  auto vector = *static_cast<const typename Vector<BYTES>::Type *>(memory);
  memcpy(registers, &vector, BYTES);
}

template <int BYTES> KILN_INLINE void store(void *memory, const void *registers) {
  typename Vector<BYTES>::Type vector;
  memcpy(&vector, registers, BYTES);
  *static_cast<typename Vector<BYTES>::Type *>(memory) = vector;
}

// Programmatic dependent launch. Until it has waited, a kernel reads only weights, and writes no global memory.
KILN_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KILN_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

KILN_INLINE void *shared_at(int offset) { return shared_memory + offset; }
KILN_INLINE Word shared_address(int offset) { return Word(__cvta_generic_to_shared(shared_memory)) + offset; }

// A slab's rows are eight chunks of 16 bytes, which span the 32 banks once. The row permutes its chunks,
// so that a column of eight rows spans them once too.
constexpr int CHUNK_BYTES = 16, ROW_CHUNKS = 8, ROW_BYTES = CHUNK_BYTES * ROW_CHUNKS;

KILN_INLINE int swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ (row & 7)) * CHUNK_BYTES; }

// Starts to copy this thread's chunk of the rows at `slab`, or zeros. Eight threads take each row.
KILN_INLINE void copy_chunk(int slab, const void *source, bool is_inside) {
  int offset = slab + swizzled(threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS);
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(offset)), "l"(source), "r"(is_inside ? CHUNK_BYTES : 0)
               : "memory");
#else
  uint4 chunk = make_uint4(0, 0, 0, 0);
  if (is_inside) chunk = *static_cast<const uint4 *>(source);
  *static_cast<uint4 *>(shared_at(offset)) = chunk;
#endif
}

KILN_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

// After this the thread sees all its committed copies but the last PENDING groups.
template <int PENDING> KILN_INLINE void await_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

// And after this the block does.
template <int PENDING> KILN_INLINE void await_copies() {
  await_own_copies<PENDING>();
  __syncthreads();
}

// Four matrices of eight chunks. Lane l names row l % 8 of matrix l / 8, and gets word l % 4 of row l / 4.
KILN_INLINE void load_matrices(Word (&m)[4], int offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(offset))
               : "memory");
}

KILN_INLINE void load_transposed_matrices(Word (&m)[4], int offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(offset))
               : "memory");
}

}  // namespace kiln
