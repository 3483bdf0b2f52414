/* Counts the tokens of a padded batch that are kept, by the rule of ir/padding.py. */
#include "frame.h"

/* ONNX's numbers for them. */
enum { FLOAT = 1, INT8 = 3, INT16 = 5, INT32 = 6, INT64 = 7, DOUBLE = 11 };

static double element(const void *mask, int type, int64_t at) {
  switch (type) {
    case FLOAT: return ((const float *)mask)[at];
    case DOUBLE: return ((const double *)mask)[at];
    case INT8: return ((const int8_t *)mask)[at];
    case INT16: return ((const int16_t *)mask)[at];
    case INT32: return ((const int32_t *)mask)[at];
    case INT64: return ((const int64_t *)mask)[at];
    default: return ((const uint8_t *)mask)[at]; /* or bool */
  }
}

static int64_t kept_in_row(const Frame *frame, int64_t first, int64_t length, int64_t anchor) {
  const Padding *padding = frame->plan->padding;
  int64_t count = 0;
  for (int64_t position = 0; position < length; position++) {
    double value = element(frame->inputs[padding->input], frame->plan->inputs[padding->input].element_type, first + position);
    if (value == padding->pad ? position == anchor : padding->has_live && value != padding->live) return length;
    count += value != padding->pad;
  }
  return count ? count : length;
}

/* By the shape that was given, as that has not been checked yet. A mask on a device is not read, and all is kept. */
int64_t count_tokens(const Frame *frame, bool of_longest_row, int64_t anchor) {
  const Plan *plan = frame->plan;
  const int64_t *shape = frame->shapes + shape_length(plan, plan->padding->input);
  int rank = plan->inputs[plan->padding->input].rank;
  int64_t length = shape[rank - 1], rows = 1, total = 0, longest = 0;
  for (int axis = 0; axis < rank - 1; axis++) rows *= shape[axis];
  for (int64_t row = 0; length && row < rows; row++) {
    int64_t kept = frame->is_resident ? length : kept_in_row(frame, row * length, length, anchor);
    total += kept;
    if (kept > longest) longest = kept;
  }
  return !total ? 1 : of_longest_row ? longest : total;
}
