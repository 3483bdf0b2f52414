/* Tells whether this processor runs the kernels. Under zig, __builtin_cpu_supports always says no. */
#include "../frame.h"

#ifdef __x86_64__
#include <cpuid.h>

static const char *const features[] = {[2] = "SSE4.2", "AVX2", "AVX-512", "AVX-512 with VNNI", "AVX-512 with VNNI and BF16"};

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int level(void) {
  unsigned a, b, c, d, basic = 0, extended = 0, structured = 0, newer = 0, newest = 0, saved_state = 0;
  if (__get_cpuid(1, &a, &b, &c, &d)) basic = c;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) extended = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) structured = b, newer = c;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d)) newest = a;
  if (has(basic, bit_OSXSAVE)) __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
  if (!has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B)) return 1;
  /* The masks on saved_state ask whether the system saves the wider registers. */
  if (!has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) || !has(structured, bit_AVX2 | bit_BMI | bit_BMI2) ||
      !has(extended, bit_LZCNT) || !has(saved_state, 0x06))
    return 2;
  if (!has(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) || !has(saved_state, 0xe0))
    return 3;
  if (!has(newer, bit_AVX512VNNI)) return 4;
  return has(newest, bit_AVX512BF16) ? 6 : 5;
}
#else
#include <sys/auxv.h>

static const char *const features[] = {"NEON", "NEON with dot products"};
enum { HAS_DOT_PRODUCTS = 1 << 20 }; /* HWCAP_ASIMDDP, which the oldest glibc does not name */

static int level(void) { return (getauxval(AT_HWCAP) & HAS_DOT_PRODUCTS) != 0; }
#endif

Status *device_check(void) {
  if (level() >= KILN_LEVEL) return NULL;
  return fail(ORT_FAIL, "this artifact needs an %s (%s) processor, and this is an older one. Compile it for a lower target.",
              KILN_TARGET, features[KILN_LEVEL]);
}
