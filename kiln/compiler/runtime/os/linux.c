#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/plan.h"
#include "os.h"

_Static_assert(sizeof(pthread_mutex_t) <= sizeof(Lock), "a Lock holds a mutex");

void os_lock(Lock *lock) { pthread_mutex_lock((pthread_mutex_t *)lock); }
void os_unlock(Lock *lock) { pthread_mutex_unlock((pthread_mutex_t *)lock); }
void os_yield(void) { sched_yield(); }
const char *os_setting(const char *name) { return getenv(name); }

/* Over all of its threads, since a pool's threads, and the one that calls, are often pinned to one core each. */
int os_processor_count(void) {
  DIR *threads = opendir("/proc/self/task");
  cpu_set_t all = {0}, own;
  for (struct dirent *entry; threads && (entry = readdir(threads));)
    if (!sched_getaffinity(atoi(entry->d_name), sizeof own, &own)) CPU_OR(&all, &all, &own);
  if (threads) closedir(threads);
  return CPU_COUNT(&all) ? CPU_COUNT(&all) : sysconf(_SC_NPROCESSORS_ONLN);
}

unsigned os_arm_features(void) {
  /* AT_HWCAP2 and the bits of both words, which the oldest glibc does not name */
  enum { SECOND_WORD = 26, HAS_DOT_PRODUCTS = 1 << 20, HAS_I8MM = 1 << 13, HAS_BF16 = 1 << 14 };
  unsigned long first = getauxval(AT_HWCAP), second = getauxval(SECOND_WORD);
  return NEON | (first & HAS_DOT_PRODUCTS ? DOTPROD : 0) | (second & HAS_I8MM ? I8MM : 0) | (second & HAS_BF16 ? BF16 : 0);
}

int64_t os_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

void *os_allocate(size_t size, size_t alignment) {
  void *memory;
  return posix_memalign(&memory, alignment, size) ? NULL : memory;
}
void os_free(void *memory) { free(memory); }
void os_prefer_huge_pages(void *memory, size_t size) { madvise(memory, size, MADV_HUGEPAGE); }

const char os_cuda_driver[] = "libcuda.so.1";
void *os_open_library(const char *name) { return dlopen(name, RTLD_NOW); }
void *os_symbol(void *library, const char *name) { return dlsym(library, name); }

FILE *os_open_to_append(const char *path) { return fopen(path, "ae"); }

char *os_absolute_path(const char *path) {
  char *absolute, *folder = *path == '/' ? NULL : getcwd(NULL, 0);
  if (asprintf(&absolute, "%s/%s", folder ? folder : "", path + (*path == '/')) < 0) absolute = NULL;
  free(folder);
  return absolute;
}

static const char *rewrite(int file, char *old, Editor *edit, void *data) {
  ssize_t length = pread(file, old, LARGEST_EDITED_FILE, 0);
  if (length < 0) return strerror(errno);
  old[length] = 0;
  char *edited = NULL;
  size_t size = 0;
  FILE *text = open_memstream(&edited, &size);
  if (!text) return strerror(errno);
  const char *problem = edit(data, old, text);
  if (fclose(text)) problem = strerror(errno);
  if (!problem && size >= LARGEST_EDITED_FILE) problem = "it is full";
  if (!problem && (pwrite(file, edited, size, 0) != size || ftruncate(file, size))) problem = "it cannot be written";
  free(edited);
  return problem;
}

bool os_edit_file(const char *path, int attempts, Editor *edit, void *data, const char **problem) {
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (file < 0) return *problem = strerror(errno), true;
  while (flock(file, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
    if (--attempts) usleep(1000);
    else return close(file), false;
  char *old = malloc(LARGEST_EDITED_FILE + 1);
  *problem = old ? rewrite(file, old, edit, data) : NULL;
  free(old);
  close(file);
  return true;
}
