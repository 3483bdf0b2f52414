/* kiln_autoload.so, the twin of the Python hook for a program that cannot register a library. It is preloaded, and
 * stands between the program and ONNX Runtime's C interface. */
#pragma once
#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))

/* objects.c: the shared objects in the process */
void *runtime_entry(const void *caller); /* ONNX Runtime's own OrtGetApiBase; null without one */
size_t mapped_bytes_from(const void *address);
/* Until `visit` returns true, for the folder of each preloaded hook. */
bool any_hook_folder(bool (*visit)(const char *folder, void *data), void *data);

/* A model as the program gave it: a path, or else bytes. */
typedef struct { const char *path; const void *bytes; size_t size; } Model;

/* finding.c: what a model needs */
enum { DOMAIN_LENGTH = 28 };
typedef struct {
  char domain[DOMAIN_LENGTH + 1]; /* empty if it imports none of Kiln's */
  char *code;                     /* of the library that has that domain, if one was found; the caller frees it */
  size_t code_size;
  char file[PATH_MAX]; /* for bytes, the artifact's file that holds them, if one was found */
} Needs;
void find_needs(Model model, Needs *needs);

/* sessions.c */
typedef struct Status Status;
/* `prepacked` is ONNX Runtime's container of weights, or null. */
Status *open_session(void *const *api, const void *env, Model model, const void *options, void *prepacked, void **session);
enum { CREATE = 7, CREATE_FROM_BYTES = 8, CREATE_PREPACKED = 168, CREATE_PREPACKED_FROM_BYTES = 169 }; /* slots */
