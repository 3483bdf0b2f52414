// A warp's tile of accumulators: M fragments of 16 rows by N of 8 columns, as accumulators[M][N][4]. N is even.
// Both operands are slabs with the depth along their rows. Offsets name the warp's first row.
namespace kiln {

template <int COUNT, class Sum> KILN_INLINE void clear(Sum *accumulators) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) accumulators[i] = 0;
}

template <int M, int N, int CHUNKS, class Instruction, class Sum>
KILN_INLINE void multiply_slab(Instruction, Sum *accumulators, int left, int right) {
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
    int left_lane = left + swizzled(lane % 16, chunk + lane / 16);
    int right_lane = right + swizzled(lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2);
    Word a[M][4], b[N / 2][4];
#pragma unroll
    for (int m = 0; m < M; m++) load_matrices(a[m], left_lane + m * 16 * ROW_BYTES);
#pragma unroll
    for (int n = 0; n < N / 2; n++) load_matrices(b[n], right_lane + n * 16 * ROW_BYTES);
#pragma unroll
    for (int i = 0; i < 4 * M; i++) a[i / 4][i % 4] = Instruction::left(a[i / 4][i % 4]);
#pragma unroll
    for (int i = 0; i < 2 * N; i++) b[i / 4][i % 4] = Instruction::right(b[i / 4][i % 4]);
#pragma unroll
    for (int i = 0; i < M * N; i++) Instruction::mma(accumulators + 4 * i, a[i / N], b[i % N / 2] + i % 2 * 2);
  }
}

template <int M, int N, int CHUNKS> KILN_INLINE void multiply_slab(Fma, float *accumulators, int left, int right) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  // Unrolled whole, a large tile would outgrow the instruction cache.
#pragma unroll 2
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    float a[2 * M][4], b[4];
#pragma unroll
    for (int row = 0; row < 2 * M; row++)
      load<16>(a[row], shared_at(left + swizzled(g, chunk) + row * 8 * ROW_BYTES));
#pragma unroll
    for (int column = 0; column < 2 * N; column++) {
      load<16>(b, shared_at(right + swizzled(2 * t + column % 2, chunk) + column / 2 * 8 * ROW_BYTES));
#pragma unroll
      for (int i = 0; i < 8 * M; i++) {
        int k = i / (2 * M), row = i % (2 * M);
        float &sum = accumulators[(row / 2 * N + column / 2) * 4 + row % 2 * 2 + column % 2];
        sum = fmaf(a[row][k], b[k], sum);
      }
    }
  }
}

// Into a row-major tile in shared memory, from which the epilogue reads whole vectors.
template <int M, int N, int PITCH, class Sum> KILN_INLINE void store_accumulators(const Sum *accumulators, int corner) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Sum *first = static_cast<Sum *>(shared_at(corner)) + g * PITCH + 2 * t;
#pragma unroll
  for (int i = 0; i < 2 * M * N; i++)
    store<8>(first + (i / 2 / N * 16 + i % 2 * 8) * PITCH + i / 2 % N * 8, accumulators + 2 * i);
}

}  // namespace kiln
