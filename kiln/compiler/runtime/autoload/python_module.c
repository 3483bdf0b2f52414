/* Python takes kiln_autoload.so for the module of that name, before kiln_autoload.py beside it. So importing this runs
 * that file. It uses Python's stable interface, which only a Python process has. */
#include "autoload.h"

#include <dlfcn.h>

typedef struct Object Object;
enum { FILE_INPUT = 257, EXEC_SLOT = 2 };

#define PYTHON(name, result, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static const char SOURCE[] = "__file__ = __file__.rpartition('.')[0] + '.py'\n"
                             "exec(compile(__import__('pathlib').Path(__file__).read_bytes(), __file__, 'exec'))\n";

static int run_source(Object *module) {
  Object *names = PYTHON(PyModule_GetDict, Object *, Object *)(module);
  Object *code = PYTHON(Py_CompileString, Object *, const char *, const char *, int)(SOURCE, "kiln_autoload.so", FILE_INPUT);
  Object *result = code ? PYTHON(PyEval_EvalCode, Object *, Object *, Object *, Object *)(code, names, names) : NULL;
  PYTHON(Py_DecRef, void, Object *)(code);
  PYTHON(Py_DecRef, void, Object *)(result);
  return result ? 0 : -1;
}

EXPORTED Object *PyInit_kiln_autoload(void) {
  static const struct { int slot; void *value; } slots[] = {{EXEC_SLOT, run_source}, {0}};
  /* A PyModuleDef, by its words after an object's header, which is longer in a build without the GIL. */
  enum { NAME = 3, SLOTS = 7 };
  static const void *definition[32];
  Object *size = PYTHON(PyObject_GetAttrString, Object *, void *, const char *)(dlsym(RTLD_DEFAULT, "PyBaseObject_Type"), "__basicsize__");
  if (!size) return NULL;
  const void **fields = definition + PYTHON(PyLong_AsLong, long, Object *)(size) / sizeof(void *);
  PYTHON(Py_DecRef, void, Object *)(size);
  fields[NAME] = "kiln_autoload", fields[SLOTS] = slots;
  return PYTHON(PyModuleDef_Init, Object *, void *)(definition);
}
