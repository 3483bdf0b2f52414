#include <string.h>

#include "device.h"

const Target *best_target(unsigned features, const char *setting) {
  const char *wanted = os_setting(setting);
  const Target *best = NULL;
  for (const Target *target = kiln_library.targets; target < kiln_library.targets + kiln_library.target_count; target++) {
    if (target->features & ~features) continue;
    if (wanted && !strcmp(wanted, target->name)) return target;
    best = target;
  }
  return best;
}
