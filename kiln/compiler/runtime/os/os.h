/* All that the host needs from the operating system, beyond standard C. One file implements it for each. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct { int64_t opaque[6]; } Lock; /* unlocked when it is all zeros */
void os_lock(Lock *lock);
void os_unlock(Lock *lock);
void os_yield(void);
int os_processor_count(void); /* those that the process may run on */
unsigned os_arm_features(void); /* as core/plan.h numbers them; on Arm only the system may ask the processor */
int64_t os_now(void);           /* nanoseconds, on a monotonic clock */
const char *os_setting(const char *name);

void *os_allocate(size_t size, size_t alignment); /* null if there is no memory */
void os_free(void *memory);
enum { HUGE_PAGE = 2 << 20 };
void os_prefer_huge_pages(void *memory, size_t size); /* both are multiples of HUGE_PAGE */

extern const char os_cuda_driver[];
void *os_open_library(const char *name);
void *os_symbol(void *library, const char *name);

FILE *os_open_to_append(const char *path);
char *os_absolute_path(const char *path); /* which the caller frees */
enum { LARGEST_EDITED_FILE = 1 << 20 };
/* Writes a file's new text from its old, and returns what went wrong, if anything. */
typedef const char *Editor(void *data, char *old, FILE *edited);
/* Under a lock between processes, for which it tries each millisecond. False if it never got that. */
bool os_edit_file(const char *path, int attempts, Editor *edit, void *data, const char **problem);
