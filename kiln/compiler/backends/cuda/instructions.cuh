// The instructions that multiply. Counted in 32-bit words, each takes 16 x 8 on the left and 8 x 8 on the right.
// With g = lane / 4 and t = lane % 4, a lane holds, as (row, column):
//   a: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b: (t, g), (t + 4, g)
//   d: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
// sm_75 has only smaller shapes, and makes each of these from several.
namespace kiln {

// Ordinary fp32 multiply-adds, into the same layout of accumulators.
struct Fma {};

struct Unrounded {
  static KILN_INLINE Word left(Word word) { return word; }
  static KILN_INLINE Word right(Word word) { return word; }
};

struct Float16 : Unrounded {
  static KILN_INLINE Word pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    Word both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    unsigned short first, second;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(first) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(second) : "f"(high));
    return first | Word(second) << 16;
#endif
  }

  static KILN_INLINE void mma(float *d, const Word (&a)[4], const Word *b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
    for (int k = 0; k < 2; k++)
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                   "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                   : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
  }
};

template <bool IS_LEFT_SIGNED> struct Bytes : Unrounded {
  static KILN_INLINE void mma(int *d, const Word (&a)[4], const Word *b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (IS_LEFT_SIGNED)
      asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                   "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                   : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    else
      asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
                   "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                   : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
    for (int part = 0; part < 4; part++) {
      int *row = d + 2 * (part % 2);
      if constexpr (IS_LEFT_SIGNED)
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(row[0]), "+r"(row[1])
                     : "r"(a[part]), "r"(b[part / 2]));
      else
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(row[0]), "+r"(row[1])
                     : "r"(a[part]), "r"(b[part / 2]));
    }
#endif
  }
};

// nvcc also reads kernels for the host, where there is no architecture.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800

struct Bfloat16 : Unrounded {
  static KILN_INLINE Word pair(float low, float high) {
    Word both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }

  static KILN_INLINE void mma(float *d, const Word (&a)[4], const Word *b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

KILN_INLINE unsigned short to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The tensor cores would truncate, which shrinks every product. Weights were rounded as they were packed.
template <bool IS_RIGHT_ROUNDED> struct Tfloat32 {
  static KILN_INLINE Word left(Word word) {
    Word rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(word)));
    return rounded;
  }
  static KILN_INLINE Word right(Word word) { return IS_RIGHT_ROUNDED ? word : left(word); }

  static KILN_INLINE void mma(float *d, const Word (&a)[4], const Word *b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

#endif

}  // namespace kiln
