/* Picks the best of the library's targets that this processor runs. Under zig, __builtin_cpu_supports always says no. */
#include <stdlib.h>

#include "workspace.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has(unsigned long bits, unsigned long wanted) { return (bits & wanted) == wanted; }

static unsigned features(void) {
  unsigned a, b, c, d, basic = 0, extended = 0, structured = 0, newer = 0, newest = 0, saved_state = 0, found = 0;
  if (__get_cpuid(1, &a, &b, &c, &d)) basic = c;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) extended = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) structured = b, newer = c;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d)) newest = a;
  if (has(basic, bit_OSXSAVE)) __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
  if (has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B)) found |= SSE4;
  /* The masks on saved_state ask whether the system saves the wider registers. */
  if (has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && has(structured, bit_AVX2 | bit_BMI | bit_BMI2) &&
      has(extended, bit_LZCNT) && has(saved_state, 0x06))
    found |= AVX2;
  if (has(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) && has(saved_state, 0xe0))
    found |= AVX512;
  if (has(newest, bit_AVXVNNI)) found |= AVX_VNNI;
  if (has(newer, bit_AVX512VNNI)) found |= AVX512_VNNI;
  if (has(newest, bit_AVX512BF16)) found |= AVX512_BF16;
  return found;
}
#else
static unsigned features(void) { return os_arm_features(); }
#endif

/* In a virtual machine, each question to the processor takes tens of microseconds. */
static unsigned host_features;

const bool device_has_own_memory = false;

Status *device_check(void) {
  host_features = features();
  if (best_target(host_features, NULL)) return NULL;
  return fail(FAILED, "this artifact needs an %s (%s) processor, and this is an older one. Compile it for a lower target.",
              kiln_library.targets->name, kiln_library.targets->feature_names);
}

Status *device_open(const Plan *plan, bool is_resident, Device **result) {
  if (!(*result = malloc(sizeof **result))) return out_of_memory();
  (*result)->plan = plan_in(best_target(host_features, os_setting("KILN_CPU_LEVEL")), plan);
  const char *setting = os_setting("KILN_THREADS");
  long chosen = setting ? strtol(setting, NULL, 10) : 0, size = chosen > 0 ? chosen : os_processor_count();
  (*result)->team_size = size < 1 ? 1 : size > MOST_THREADS ? MOST_THREADS : size;
  (*result)->is_team_chosen = chosen > 0;
  return NULL;
}

Status *device_plan(Device *device, Call *call, const Plan **plan) { return *plan = device->plan, NULL; }
void device_close(Device *device) { free(device); }
