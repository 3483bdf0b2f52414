/* The two loops whose speed no kernel can pass: multiply-adds in registers, and a read from memory. */
#include <stddef.h>

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
enum { ACCUMULATORS = 12 };
/* Left to itself, clang splits the vectors of AVX-512 in two. */
#define LOOP __attribute__((visibility("default"), min_vector_width(32 * LANES)))

static float total(const Vector *accumulators, int count) {
  float result = 0;
  for (int i = 0; i < count; i++)
    for (int lane = 0; lane < LANES; lane++) result += accumulators[i][lane];
  return result;
}

/* Returns the number of floating-point operations done. */
LOOP double multiply_add(size_t iterations, float *value) {
  Vector accumulators[ACCUMULATORS], factor = (Vector){0} + *value;
  for (int i = 0; i < ACCUMULATORS; i++) accumulators[i] = factor + (float)i;
  for (size_t iteration = 0; iteration < iterations; iteration++)
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i++) accumulators[i] = accumulators[i] * factor + factor;
  *value = total(accumulators, ACCUMULATORS);
  return 2.0 * LANES * ACCUMULATORS * iterations;
}

/* Returns the number of bytes read. Four streams keep more misses in flight than one. */
LOOP double read_memory(size_t count, float *values) {
  Vector accumulators[4] = {0};
  size_t length = count / LANES / 4;
  for (size_t at = 0; at < length; at++)
    for (int i = 0; i < 4; i++) accumulators[i] += ((const Vector *)values)[i * length + at];
  *values = total(accumulators, 4);
  return 16.0 * LANES * length;
}
