/* For x86-64 processors, so without os.h's parts for Arm and CUDA. Text is UTF-8 outside this file, and UTF-16 to Windows. */
#define WIN32_LEAN_AND_MEAN
#include <fcntl.h>
#include <io.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

#include "os.h"

enum { SHARED_WITH_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };
_Static_assert(sizeof(SRWLOCK) <= sizeof(Lock), "a Lock holds a slim lock");

void os_lock(Lock *lock) { AcquireSRWLockExclusive((SRWLOCK *)lock); }
void os_unlock(Lock *lock) { ReleaseSRWLockExclusive((SRWLOCK *)lock); }
void os_yield(void) { SwitchToThread(); }

/* The caller frees the results of these two. */
static wchar_t *widened(const char *text) {
  int length = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
  wchar_t *wide = length ? malloc(length * sizeof *wide) : NULL;
  if (wide) MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, length);
  return wide;
}

static char *narrowed(const wchar_t *wide) {
  int length = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
  char *text = length ? malloc(length) : NULL;
  if (text) WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, length, NULL, NULL);
  return text;
}

/* Callers do not free a setting, so each distinct value is kept until the library is unloaded. */
typedef struct Setting { struct Setting *next; char *value; } Setting;
static Lock settings_lock;
static Setting *settings;

static const char *kept(char *value) {
  os_lock(&settings_lock);
  Setting *known = settings;
  while (known && strcmp(known->value, value)) known = known->next;
  if (!known && (known = malloc(sizeof *known))) *known = (Setting){settings, value}, settings = known;
  else free(value);
  os_unlock(&settings_lock);
  return known ? known->value : NULL;
}

__attribute__((destructor)) static void free_settings(void) {
  for (Setting *each; (each = settings); free(each)) settings = each->next, free(each->value);
}

/* getenv reads the C library's own copy, which misses what .NET or Java's native code sets later. */
const char *os_setting(const char *name) {
  wchar_t *wide_name = widened(name);
  DWORD room = wide_name ? GetEnvironmentVariableW(wide_name, NULL, 0) : 0;
  wchar_t *wide = room ? calloc(room, sizeof *wide) : NULL;
  char *value = wide && GetEnvironmentVariableW(wide_name, wide, room) < room ? narrowed(wide) : NULL;
  free(wide), free(wide_name);
  return value ? kept(value) : NULL;
}

/* A mask covers one group of 64 processors, so it counts only where it has been narrowed. */
int os_processor_count(void) {
  DWORD_PTR own, all;
  if (GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own != all) return __builtin_popcountll(own);
  return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

int64_t os_now(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

void *os_allocate(size_t size, size_t alignment) { return _aligned_malloc(size, alignment); }
void os_free(void *memory) { _aligned_free(memory); }
void os_prefer_huge_pages(void *memory, size_t size) {} /* Windows gives them only to a privileged allocation. */

static HANDLE open_or_create(const char *path, DWORD access) {
  wchar_t *wide = widened(path);
  if (!wide) return INVALID_HANDLE_VALUE;
  HANDLE file = CreateFileW(wide, access, SHARED_WITH_ALL, NULL, OPEN_ALWAYS, FILE_ATTRIBUTE_NORMAL, NULL);
  free(wide);
  return file;
}

/* fopen's "a" seeks and then writes, so two writers would overwrite each other. */
FILE *os_open_to_append(const char *path) {
  HANDLE file = open_or_create(path, FILE_APPEND_DATA);
  if (file == INVALID_HANDLE_VALUE) return NULL;
  int descriptor = _open_osfhandle((intptr_t)file, _O_WRONLY | _O_BINARY);
  if (descriptor < 0) return CloseHandle(file), NULL;
  FILE *stream = _fdopen(descriptor, "wb");
  if (!stream) _close(descriptor);
  return stream;
}

char *os_absolute_path(const char *path) {
  wchar_t *given = widened(path), *wide = given ? _wfullpath(NULL, given, 0) : NULL;
  char *absolute = wide ? narrowed(wide) : NULL;
  free(wide), free(given);
  return absolute;
}

/* Windows has no stream in memory. This one is deleted when it closes, and need never reach the disk. */
static FILE *open_draft(void) {
  wchar_t folder[MAX_PATH + 1], path[MAX_PATH];
  if (!GetTempPathW(MAX_PATH + 1, folder) || !GetTempFileNameW(folder, L"kln", 0, path)) return NULL;
  FILE *draft = _wfopen(path, L"w+bTDN");
  if (!draft) DeleteFileW(path);
  return draft;
}

static const char *replace_text(HANDLE file, FILE *draft, char *room) {
  if (fflush(draft) || ferror(draft)) return "the temporary folder cannot be written";
  rewind(draft);
  DWORD size = fread(room, 1, LARGEST_EDITED_FILE, draft), written;
  if (size >= LARGEST_EDITED_FILE) return "it is full";
  SetFilePointer(file, 0, NULL, FILE_BEGIN);
  return WriteFile(file, room, size, &written, NULL) && written == size && SetEndOfFile(file) ? NULL : "it cannot be written";
}

static const char *rewrite(HANDLE file, char *old, Editor *edit, void *data) {
  DWORD length;
  if (!ReadFile(file, old, LARGEST_EDITED_FILE, &length, NULL)) return "it cannot be read";
  old[length] = 0;
  FILE *draft = open_draft();
  if (!draft) return "the temporary folder cannot be written";
  const char *problem = edit(data, old, draft);
  if (!problem) problem = replace_text(file, draft, old);
  fclose(draft);
  return problem;
}

bool os_edit_file(const char *path, int attempts, Editor *edit, void *data, const char **problem) {
  HANDLE file = open_or_create(path, GENERIC_READ | GENERIC_WRITE);
  if (file == INVALID_HANDLE_VALUE) return *problem = "it cannot be opened", true;
  /* Nobody else can read a locked byte, so the lock lies past any text. */
  OVERLAPPED byte = {.Offset = 2 * LARGEST_EDITED_FILE};
  while (!LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &byte) &&
         GetLastError() == ERROR_LOCK_VIOLATION)
    if (--attempts) Sleep(1);
    else return CloseHandle(file), false;
  char *old = malloc(LARGEST_EDITED_FILE + 1);
  *problem = old ? rewrite(file, old, edit, data) : NULL;
  free(old);
  UnlockFileEx(file, 0, 1, 0, &byte); /* Closing releases it too, but not at once. */
  CloseHandle(file);
  return true;
}
