/* Counts the sizes that a model is called with, for the file that KILN_SHAPE_LOG names. */
#pragma once
#include "plan.h"

typedef struct ShapeLog ShapeLog;

/* `axes` has a line for each dimension: an input's number, an axis, and a key. Null if there is nothing to log. */
ShapeLog *shape_log_open(const Plan *plan, const char *axes);
void shape_log_add(ShapeLog *log, const int64_t *shapes); /* of all inputs, end to end */
void shape_log_close(ShapeLog *log);
