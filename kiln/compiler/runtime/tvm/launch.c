/* What a Relax module needs to call kernels. TVM's passes cannot cast a pointer to an integer, and
 * shrink a buffer to the part that they can see being used. */
#include <stdint.h>
#include <stdlib.h>

int64_t kiln_address(void *pointer) { return (int64_t)pointer; }

/* 0 if there is no memory. */
int64_t kiln_scratch_new(int64_t size) {
  int32_t *scratch;
  if (posix_memalign((void **)&scratch, 64, size)) return 0;
  *scratch = 0;
  return (int64_t)scratch;
}

/* Returns the fault flags that the kernels left there. */
int32_t kiln_scratch_free(int64_t scratch) {
  int32_t faults = *(int32_t *)scratch;
  free((void *)scratch);
  return faults;
}
