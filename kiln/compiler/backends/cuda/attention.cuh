// A warp's 16 queries against one block of keys: online softmax, and the weights times the values.
// Scores are a warp tile of N fragments and results one of W. Four neighbouring lanes share two rows.
// The values' rows are keys, in as many slabs of 8 N rows as their width takes.
namespace kiln {

constexpr Word ALL_LANES = 0xffffffff;

KILN_INLINE float exponential(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

// Turns scores into weights under each row's running peak, and rescales what earlier blocks gave.
// fmaxf drops a NaN, but its weight is NaN, and so are the row's total and results.
template <int N, int W> KILN_INLINE void online_softmax(float *scores, float *results, float *peaks, float *totals) {
#pragma unroll
  for (int row = 0; row < 2; row++) {
    float peak = peaks[row];
#pragma unroll
    for (int i = 0; i < 2 * N; i++) peak = fmaxf(peak, scores[i / 2 * 4 + 2 * row + i % 2]);
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
    float shift = peak == -INFINITY ? 0.0f : peak;  // a later block may still have a key to see
    float rescale = exponential(peaks[row] - shift), total = totals[row] * rescale;
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      float &score = scores[i / 2 * 4 + 2 * row + i % 2];
      total += score = exponential(score - shift);
    }
#pragma unroll
    for (int i = 0; i < 2 * W; i++) results[i / 2 * 4 + 2 * row + i % 2] *= rescale;
    peaks[row] = peak;
    totals[row] = total;
  }
}

// Until here each of a row's four lanes has added up its own weights.
KILN_INLINE void gather_totals(float *totals) {
#pragma unroll
  for (int row = 0; row < 2; row++) {
    totals[row] += __shfl_xor_sync(ALL_LANES, totals[row], 1);
    totals[row] += __shfl_xor_sync(ALL_LANES, totals[row], 2);
  }
}

// A row gives zeros if its peak is at most `hidden`, or with `zeroes_nan` if its softmax is NaN.
template <int W>
KILN_INLINE void normalize(float *results, const float *peaks, const float *totals, float hidden, bool zeroes_nan) {
#pragma unroll
  for (int row = 0; row < 2; row++) {
    float total = totals[row];
    bool is_blank = (peaks[row] <= hidden && total == total) || (zeroes_nan && !(total > 0));
    float scale = 1 / total;
#pragma unroll
    for (int i = 0; i < 2 * W; i++) {
      float &result = results[i / 2 * 4 + 2 * row + i % 2];
      result = is_blank ? 0.0f : result * scale;
    }
  }
}

template <int N> KILN_INLINE int value_chunk(int values, int key, int chunk) {
  return values + chunk / ROW_CHUNKS * 8 * N * ROW_BYTES + swizzled(key, chunk % ROW_CHUNKS);
}

// In 16 bits, two fragments of accumulators have the layout of one left operand.
template <int N, int W, class Instruction>
KILN_INLINE void blend(Instruction, float *results, const float *weights, int values) {
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    Word a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = Instruction::pair(weights[4 * n + 2 * i], weights[4 * n + 2 * i + 1]);
#pragma unroll
    for (int w = 0; w < W; w += 2) {
      load_transposed_matrices(b, value_chunk<N>(values, lane % 16, w + lane / 16) + n * 8 * ROW_BYTES);
      Instruction::mma(results + 4 * w, a, b);
      Instruction::mma(results + 4 * w + 4, a, b + 2);
    }
  }
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
// A lane has the weights of keys 2t and 2t + 1 where the instruction wants t and t + 4. The order of a
// sum is free, so it reads the values in its own.
template <int N, int W> KILN_INLINE void blend(Tfloat32<false>, float *results, const float *weights, int values) {
  using Instruction = Tfloat32<false>;
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int n = 0; n < N; n++) {
    Word a[4], b[2];
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = Instruction::left(__float_as_uint(weights[4 * n + i % 2 * 2 + i / 2]));
#pragma unroll
    for (int w = 0; w < W; w++) {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        int chunk = value_chunk<N>(values, 2 * t + i, 2 * w + g / 4) + n * 8 * ROW_BYTES;
        b[i] = Instruction::right(static_cast<const Word *>(shared_at(chunk))[g % 4]);
      }
      Instruction::mma(results + 4 * w, a, b);
    }
  }
}
#endif

// Each of a row's four lanes lends its weights in turn.
template <int N, int W> KILN_INLINE void blend(Fma, float *results, const float *weights, int values) {
  int t = threadIdx.x % 4;
#pragma unroll 1
  for (int lender = 0; lender < 4; lender++) {
    int lane = threadIdx.x % 32 - t + lender;
#pragma unroll
    for (int key = 0; key < 2 * N; key++) {
      float upper = __shfl_sync(ALL_LANES, weights[key / 2 * 4 + key % 2], lane);
      float lower = __shfl_sync(ALL_LANES, weights[key / 2 * 4 + key % 2 + 2], lane);
#pragma unroll
      for (int w = 0; w < W; w++) {
        int chunk = value_chunk<N>(values, 2 * lender + key % 2, 2 * w + t / 2) + key / 2 * 8 * ROW_BYTES;
        float pair[2];
        load<8>(pair, shared_at(chunk + t % 2 * 8));
#pragma unroll
        for (int i = 0; i < 4; i++) results[4 * w + i] = fmaf(i < 2 ? upper : lower, pair[i % 2], results[4 * w + i]);
      }
    }
  }
}

}  // namespace kiln
