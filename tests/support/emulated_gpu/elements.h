/* How matrix instructions read their operands and round their sums. */
#include <float.h>
#include <math.h>

static inline float as_float(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
static inline uint32_t as_bits(float value) { return (union { float value; uint32_t bits; }){value}.bits; }

/* Elements go from a register's low bits to its high ones. */
static inline void unpack(enum Element element, uint32_t bits, double *to, int stride) {
  switch (element) {
    case TF32: to[0] = as_float(bits & ~0x1fffu); break;
    case F16: to[0] = as_float(widen_half(bits)), to[stride] = as_float(widen_half(bits >> 16)); break;
    case BF16: to[0] = as_float(bits << 16), to[stride] = as_float(bits & 0xffff0000); break;
    case S8: for (int i = 0; i < 4; i++) to[i * stride] = (int8_t)(bits >> 8 * i); break;
    case U8: for (int i = 0; i < 4; i++) to[i * stride] = (uint8_t)(bits >> 8 * i); break;
  }
}

/* PTX leaves the rounding of the sums open. Truncation is the worse choice, as its errors do not cancel. */
static inline uint32_t truncated(double sum) {
  float nearest = sum;
  return as_bits(nearest) - ((fabs(nearest) > fabs(sum)) & (fabs(nearest) <= FLT_MAX));
}
