/* The two loops whose speed no kernel can pass: multiply-adds in registers, and a read from memory. */
#include <stddef.h>

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
enum { SUMS = 12 };
/* Left to itself, clang splits the vectors of AVX-512 in two. */
#define LOOP __attribute__((visibility("default"), min_vector_width(32 * LANES)))

static float total(const Vector *sums, int count) {
  float result = 0;
  for (int i = 0; i < count; i++)
    for (int lane = 0; lane < LANES; lane++) result += sums[i][lane];
  return result;
}

/* Returns the number of floating-point operations done. */
LOOP double multiply_add(size_t iterations, float *value) {
  Vector sums[SUMS], factor = (Vector){0} + *value;
  for (int i = 0; i < SUMS; i++) sums[i] = factor + (float)i;
  for (size_t iteration = 0; iteration < iterations; iteration++)
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
  *value = total(sums, SUMS);
  return 2.0 * LANES * SUMS * iterations;
}

/* Returns the number of bytes read. Four streams keep more misses in flight than one. */
LOOP double read_memory(size_t count, float *values) {
  Vector sums[4] = {0};
  size_t length = count / LANES / 4;
  for (size_t at = 0; at < length; at++)
    for (int i = 0; i < 4; i++) sums[i] += ((const Vector *)values)[i * length + at];
  *values = total(sums, 4);
  return 16.0 * LANES * length;
}
