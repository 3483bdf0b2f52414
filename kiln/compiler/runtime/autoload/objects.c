/* Finds ONNX Runtime and the other hooks among the shared objects in the process. */
#include "autoload.h"

#include <dlfcn.h>
#include <libgen.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char own_folder[PATH_MAX];

/* It also marks an object as a hook. */
EXPORTED const char *kiln_autoload_folder(void) { return own_folder; }

/* Now, since LD_PRELOAD may be relative, and the program may change its directory. */
__attribute__((constructor)) static void remember_folder(void) {
  Dl_info own;
  char path[PATH_MAX];
  if (!dladdr(own_folder, &own)) return;
  snprintf(path, sizeof path, "%s", own.dli_fname);
  if (!realpath(dirname(path), own_folder)) *own_folder = 0;
}

/* In the object of this name, or in those that it links. */
static void *symbol_of(const char *object, const char *name) {
  void *handle = *object ? dlopen(object, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *symbol = handle ? dlsym(handle, name) : NULL;
  if (handle) dlclose(handle);
  dlerror(); /* A miss here is not the program's. */
  return symbol;
}

static int write_name(struct dl_phdr_info *object, size_t size, void *names) {
  return fwrite(object->dlpi_name, strlen(object->dlpi_name) + 1, 1, names) != 1;
}

/* The names are gathered first, as opening an object inside the loader's walk can deadlock. */
static bool any_object(bool (*visit)(const char *name, void *data), void *data) {
  char *names;
  size_t size;
  FILE *list = open_memstream(&names, &size);
  if (!list) return false;
  dl_iterate_phdr(write_name, list);
  bool is_listed = !fclose(list), found = false;
  for (char *name = names; is_listed && !found && name < names + size; name += strlen(name) + 1) found = visit(name, data);
  free(names);
  return found;
}

static bool links_runtime(const char *object, void *entry) {
  Dl_info owner;
  void *found = symbol_of(object, "OrtGetApiBase");
  if (!found || !dladdr(found, &owner) || symbol_of(owner.dli_fname, "kiln_autoload_folder")) return false;
  dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD); /* Never closed: copies of its table point into it. */
  return *(void **)entry = found;
}

/* The one that the caller links comes first, since two add-ons may each bring their own. RTLD_NEXT sees neither. */
void *runtime_entry(const void *caller) {
  Dl_info object;
  void *entry = NULL;
  if (!(dladdr(caller, &object) && links_runtime(object.dli_fname, &entry))) any_object(links_runtime, &entry);
  return entry;
}

typedef struct { uintptr_t address; size_t bytes; } Extent;

static int measure(struct dl_phdr_info *object, size_t size, void *data) {
  Extent *extent = data;
  for (const ElfW(Phdr) *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum; each++) {
    uintptr_t offset = extent->address - object->dlpi_addr - each->p_vaddr;
    if (each->p_type == PT_LOAD && offset < each->p_memsz) extent->bytes = each->p_memsz - offset;
  }
  return extent->bytes > 0;
}

size_t mapped_bytes_from(const void *address) {
  Extent extent = {(uintptr_t)address};
  dl_iterate_phdr(measure, &extent);
  return extent.bytes;
}

typedef struct { bool (*visit)(const char *folder, void *data); void *data; } Visit;

static bool visit_if_hook(const char *object, void *data) {
  const char *(*folder)(void) = symbol_of(object, "kiln_autoload_folder");
  return folder && *folder() && ((Visit *)data)->visit(folder(), ((Visit *)data)->data);
}

bool any_hook_folder(bool (*visit)(const char *folder, void *data), void *data) {
  return any_object(visit_if_hook, &(Visit){visit, data});
}
