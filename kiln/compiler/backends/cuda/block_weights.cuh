// Multiplies codes of 4 or 8 bits on the tensor cores. They become float16 in pairs, with no conversion.
namespace kiln {

KILN_INLINE Word fma_pairs(Word a, Word b, Word c) {
  Word result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Put into the low bits of the float16 1024, a code is added to it. Subtracting a whole zero point is exact.
template <int BITS> struct Dequantizer {
  static constexpr Word TWICE = 0x10001, ONE = 0x3c00 * TWICE, BASE = 0x6400 * TWICE;
  Word offset, scale, rest;

  KILN_INLINE Dequantizer(float factor, float zero) {
    float whole = rintf(fminf(fmaxf(zero, 0.0f), 255.0f)), fraction = (whole - zero) * factor;
    offset = Float16::pair(-1024 - whole, -1024 - whole);
    scale = Float16::pair(factor, factor);
    rest = Float16::pair(fraction, fraction);
  }

  // The nth code of each half of the word.
  KILN_INLINE Word pair(Word codes, int nth) const {
    Word based = (codes >> nth * BITS & ((1 << BITS) - 1) * TWICE) | BASE;
    return fma_pairs(fma_pairs(based, ONE, offset), scale, rest);
  }
};

// Lane 4g + t has a piece of the columns g and g + 8, and the float16 activations of row g beside it.
// The order of a sum is free, so the activations are paired as the codes are.
template <int BITS, int WORDS>
KILN_INLINE void multiply_codes(float *sums, const void *activations, const Word *upper, float upper_scale,
                                float upper_zero, const Word *lower, float lower_scale, float lower_zero) {
  constexpr int PAIRS = 16 / BITS;
  const Dequantizer<BITS> above(upper_scale, upper_zero), below(lower_scale, lower_zero);
  Word neighbours[WORDS * PAIRS];
  memcpy(neighbours, activations, sizeof neighbours);
#pragma unroll
  for (int i = 0; i < WORDS * PAIRS; i += 2) {
    int word = i / PAIRS, nth = i % PAIRS;
    Word first = neighbours[word * PAIRS + nth / 2], second = neighbours[word * PAIRS + (nth + PAIRS) / 2];
    Word b[2] = {(first & 0xffff) | second << 16, first >> 16 | (second & 0xffff0000)};
    Word a[4] = {above.pair(upper[word], nth), below.pair(lower[word], nth), above.pair(upper[word], nth + 1),
                 below.pair(lower[word], nth + 1)};
    Float16::mma(sums, a, b);
  }
}

}  // namespace kiln
