#include <string.h>

#include "device.h"

const Target *best_target(unsigned features, const char *wanted) {
  const Target *best = NULL;
  for (const Target *target = kiln_library.targets; target < kiln_library.targets + kiln_library.target_count; target++) {
    if (target->features & ~features) continue;
    if (wanted && !strcmp(wanted, target->name)) return target;
    best = target;
  }
  return best;
}

const Plan *plan_in(const Target *target, const Plan *in_first_target) {
  return &target->plans[in_first_target - kiln_library.targets->plans];
}
