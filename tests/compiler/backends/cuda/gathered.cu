// This kernel gave right values on an H100, in every tile that the tests take, so it is the emulator's
// yardstick. Do not change it without a GPU to run it on.
// out[M, N] = left[M, K] x weights[N, K]^T + bias, in fp16 with fp32 sums. N is a multiple of the tile, and K of 64.
extern __shared__ __align__(1024) unsigned char shared[];  // the swizzle repeats every 1,024 bytes
#define INLINE __device__ __forceinline__
using Word = unsigned;

struct Problem {
  const half *left, *weights, *bias;
  half *out;
  int m, n, k;
};

INLINE Word address(int offset) { return Word(__cvta_generic_to_shared(shared)) + offset; }
INLINE int swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// Programmatic dependent launch. Before the wait, a kernel may read only what no kernel writes, and write no global memory.
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int ROWS, int THREADS> INLINE void copy_slab(int slab, const half *matrix, int first, int rows, int depth, int step) {
#pragma unroll
  for (int i = 0; i < ROWS * 8 / THREADS; i++) {
    int row = i * THREADS / 8 + threadIdx.x / 8, chunk = threadIdx.x % 8;
    const half *source = matrix + min(first + row, rows - 1) * depth + step * 64 + chunk * 8;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(slab + swizzled(row, chunk))), "l"(source) : "memory");
  }
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Start address, an unused leading offset, 1,024 bytes between groups of 8 rows, and the 128-byte swizzle.
INLINE uint64_t descriptor(int offset) { return (address(offset) & 0x3FFFF) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

#define F8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define F32(i) F8(i), F8(i + 8), F8(i + 16), F8(i + 24)
#define R10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" R10()
#define OPERANDS : "l"(a), "l"(b)
// Warp w of the warpgroup holds rows 16w to 16w + 15, as mma.sync would: d[4j .. 4j + 3] is the fragment at column 8j.
template <int N> INLINE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b) {
  if constexpr (N == 16) asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, 1, 1, 1, 0, 0;" : F8(0) OPERANDS);
  if constexpr (N == 32) asm volatile(WGMMA(32) "%10,%11,%12,%13,%14,%15}, %16, %17, 1, 1, 1, 0, 0;" : F8(0), F8(8) OPERANDS);
  if constexpr (N == 64) asm volatile(WGMMA(64) R10(1) R10(2) "%30,%31}, %32, %33, 1, 1, 1, 0, 0;" : F32(0) OPERANDS);
  if constexpr (N == 128)
    asm volatile(WGMMA(128) R10(1) R10(2) R10(3) R10(4) R10(5) "%60,%61,%62,%63}, %64, %65, 1, 1, 1, 0, 0;" : F32(0), F32(32) OPERANDS);
  if constexpr (N == 192)
    asm volatile(WGMMA(192) R10(1) R10(2) R10(3) R10(4) R10(5) R10(6) R10(7) R10(8) "%90,%91,%92,%93,%94,%95}, %96, %97, 1, 1, 1, 0, 0;"
                 : F32(0), F32(32), F32(64) OPERANDS);
  if constexpr (N == 256)
    asm volatile(WGMMA(256) R10(1) R10(2) R10(3) R10(4) R10(5) R10(6) R10(7) R10(8) R10(9) R10(10) R10(11)
                 "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, 0, 0;" : F32(0), F32(32), F32(64), F32(96) OPERANDS);
}

// A warpgroup's 64 rows by N columns over one slab. A step of 16 along K is 32 bytes further into the swizzled rows.
template <int N> INLINE void start_multiply(float (&sums)[N / 2], int left, int right) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < 4; k++) wgmma<N>(sums, descriptor(left + 32 * k), descriptor(right + 32 * k));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING> INLINE void await_multiplies() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Keeps the compiler from reading the sums before the wait.
template <int COUNT> INLINE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Straight from registers. Four lanes trade their pairs of columns, so that each stores 16 bytes.
template <int N> INLINE void store(const float (&sums)[N / 2], const Problem &p, int top, int leftmost) {
  int t = threadIdx.x % 4, first = top + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int j = 0; j < N / 8; j += 2) {
    Word w[4];  // (row, fragment j), (row, j + 1), (row + 8, j), (row + 8, j + 1)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 bias = __half22float2(*(const half2 *)(p.bias + leftmost + 8 * (j + i % 2) + 2 * t));
      const float *pair = sums + 4 * (j + i % 2) + i / 2 * 2;
      *(half2 *)&w[i] = __floats2half2_rn(pair[0] + bias.x, pair[1] + bias.y);
    }
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (!(i & bit)) {
          Word got = __shfl_xor_sync(~0u, t & bit ? w[i] : w[i | bit], bit);
          w[i] = t & bit ? got : w[i], w[i | bit] = t & bit ? w[i | bit] : got;
        }
    int row = first + t / 2 * 8;
    if (row < p.m) *(uint4 *)(p.out + row * p.n + leftmost + 8 * (j + t % 2)) = make_uint4(w[0], w[1], w[2], w[3]);
  }
}

// Every thread copies with cp.async, so an operand may be any gather of 16-byte chunks, as a convolution's is.
template <int M, int N, int STAGES> __global__ __launch_bounds__(2 * M) void gathered(Problem p) {
  constexpr int THREADS = 2 * M, SLOT = (M + N) * 128, AHEAD = STAGES - 2;  // one slot is multiplied, and one may still be
  int across = p.n / N, top = blockIdx.x / across * M, leftmost = blockIdx.x % across * N, steps = p.k / 64;
  let_next_kernel_start();
  for (int s = 0; s < min(AHEAD, steps); s++) copy_slab<N, THREADS>(s * SLOT + M * 128, p.weights, leftmost, p.n, p.k, s);
  await_previous_kernel();
  for (int s = 0; s < AHEAD; s++, commit_copies())
    if (s < steps) copy_slab<M, THREADS>(s * SLOT, p.left, top, p.m, p.k, s);
  float sums[N / 2] = {};
  pin(sums), __builtin_assume(steps > 0);  // or ptxas serialises the wgmmas, and says so in note C7515
  for (int step = 0; step < steps; step++) {
    await_copies<AHEAD - 1>();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    int slot = step % STAGES * SLOT, next = step + AHEAD;
    start_multiply<N>(sums, slot + threadIdx.x / 128 * 64 * 128, slot + M * 128);
    if (next < steps) {
      copy_slab<M, THREADS>(next % STAGES * SLOT, p.left, top, p.m, p.k, next);
      copy_slab<N, THREADS>(next % STAGES * SLOT + M * 128, p.weights, leftmost, p.n, p.k, next);
    }
    commit_copies();
    await_multiplies<1>();
  }
  await_multiplies<0>(), pin(sums);
  store<N>(sums, p, top + threadIdx.x / 128 * 64, leftmost);
}
