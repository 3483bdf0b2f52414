/* Finds the library that has a model's domain, and for a model in memory the file that it was read from. */
#include "autoload.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPSET_IMPORT = 8, NUMBER = 0, SIZED = 2 }; /* a field of ModelProto, and two of protobuf's wire types */
enum { DEEPEST = 3 };                             /* folders below one that is searched */
static const char PREFIX[] = "ai.kiln.", LIBRARY[] = "kernels.so";

typedef struct { const unsigned char *bytes; size_t size; } Bytes;

/* Empty unless it is a plain file: reading a pipe would take what is the program's. */
static Bytes map(const char *path) {
  struct stat status;
  int file = stat(path, &status) || !S_ISREG(status.st_mode) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return (Bytes){0};
  void *bytes = fstat(file, &status) ? MAP_FAILED : mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  return bytes == MAP_FAILED ? (Bytes){0} : (Bytes){bytes, status.st_size};
}

static void unmap(Bytes file) {
  if (file.size) munmap((void *)file.bytes, file.size);
}

/* 0 at the end. */
static uint64_t varint(Bytes *rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && rest->size; shift += 7) {
    unsigned char byte = (rest->size--, *rest->bytes++);
    value |= (uint64_t)(byte & 0x7F) << shift;
    if (byte < 0x80) break;
  }
  return value;
}

/* From the model's opset imports. It steps over the other fields, so no weight is read. */
static void read_domain(Bytes rest, char *domain) {
  for (uint64_t key; (key = varint(&rest)) && ((key & 7) == NUMBER || (key & 7) == SIZED);) {
    uint64_t size = varint(&rest);
    if ((key & 7) == NUMBER) continue;
    if (size > rest.size) return;
    const unsigned char *found = key >> 3 == OPSET_IMPORT ? memmem(rest.bytes, size, PREFIX, strlen(PREFIX)) : NULL;
    rest.bytes += size, rest.size -= size;
    if (!found || rest.bytes - found < DOMAIN_LENGTH) continue;
    memcpy(domain, found, DOMAIN_LENGTH);
    if (strspn(domain + strlen(PREFIX), "0123456789abcdef") == DOMAIN_LENGTH - strlen(PREFIX)) return;
    *domain = 0;
  }
}

static bool ends_with(const char *text, const char *end) {
  return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

typedef struct { bool (*takes)(const char *path, Model model, Needs *needs); Model model; Needs *needs; int depth; } Search;

static bool search_folder(const char *folder, void *data) {
  Search *search = data, below = *search;
  below.depth--;
  DIR *entries = opendir(folder);
  bool found = false;
  for (struct dirent *entry; entries && !found && (entry = readdir(entries));) {
    char path[PATH_MAX];
    if (*entry->d_name == '.' || snprintf(path, sizeof path, "%s/%s", folder, entry->d_name) >= sizeof path) continue;
    found = search->takes(path, search->model, search->needs) || (search->depth && search_folder(path, &below));
  }
  if (entries) closedir(entries);
  return found;
}

/* The folders of the preloaded hooks, and those that KILN_ARTIFACT_PATH lists. */
static bool search_known_folders(Search search) {
  if (any_hook_folder(search_folder, &search)) return true;
  const char *setting = secure_getenv("KILN_ARTIFACT_PATH");
  char *folders = setting ? strdup(setting) : NULL, *rest = folders;
  bool found = false;
  while (rest && !found) found = search_folder(strsep(&rest, ":"), &search);
  free(folders);
  return found;
}

/* It is copied, so that the code which is loaded is the code in which the domain was seen. */
static bool takes_library(const char *path, Model model, Needs *needs) {
  Bytes file = ends_with(path, LIBRARY) ? map(path) : (Bytes){0};
  char *code = file.size ? malloc(file.size) : NULL;
  if (code && memmem(memcpy(code, file.bytes, file.size), file.size, needs->domain, DOMAIN_LENGTH))
    needs->code = code, needs->code_size = file.size;
  else
    free(code);
  unmap(file);
  return needs->code;
}

/* A hub's cache holds a whole folder as links, and a deployment may link to a model alone. */
static bool find_library_beside(const char *model, Needs *needs) {
  char given[PATH_MAX], real[PATH_MAX];
  Search search = {takes_library, .needs = needs};
  snprintf(given, sizeof given, "%s", model);
  return search_folder(dirname(given), &search) || (realpath(model, real) && search_folder(dirname(real), &search));
}

/* Each compile stamps its model, so a file with the same bytes has the same weights. */
static bool takes_model(const char *path, Model model, Needs *needs) {
  Bytes file = ends_with(path, ".onnx") ? map(path) : (Bytes){0};
  if (file.size == model.size && !memcmp(file.bytes, model.bytes, file.size)) strcpy(needs->file, path);
  unmap(file);
  return *needs->file;
}

void find_needs(Model model, Needs *needs) {
  if (model.path) {
    Bytes file = map(model.path);
    read_domain(file, needs->domain);
    unmap(file);
    if (*needs->domain) find_library_beside(model.path, needs);
  } else if (model.bytes) {
    read_domain((Bytes){model.bytes, model.size}, needs->domain);
    if (!*needs->domain) return;
    /* Bytes do not say where their data file is, so their own file is the better one to open. */
    if (!(search_known_folders((Search){takes_model, model, needs, DEEPEST}) && find_library_beside(needs->file, needs)))
      search_known_folders((Search){takes_library, model, needs, DEEPEST});
  }
}
