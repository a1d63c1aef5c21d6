// Nearest and bilinear resampling.
#include "builder.h"

#define FRACTIONS(d, name, value) cudnnBackendSetAttribute(d, CUDNN_ATTR_##name, CUDNN_TYPE_FRACTION, 2, (cudnnFraction_t[]){value, value})

// The stride and the paddings are in quarters of a pixel.
static cudnnFraction_t quarters(int n) { return n % 4 == 0 ? (cudnnFraction_t){n / 4, 1} : n % 2 == 0 ? (cudnnFraction_t){n / 2, 2} : (cudnnFraction_t){n, 4}; }

static void interpolate(cudnnDataType_t type, int mode, int padding, int window, int stride, int before, int after) {
  begin("mode%d.type%d.padding%d.window%d.stride%d.before%d.after%d", mode, type, padding, window, stride, before, after);
  int height = 1 + (4 * 2 + before + after - 4 * window) / stride, width = 1 + (4 * 3 + before + after - 4 * window) / stride;
  Tensor x = tensor(type, NHWC, DIMS(1, 8, 2, 3)), y = tensor(type, NHWC, DIMS(1, 8, height, width)), dy = like(y), dx = like(x);
  Node d = create(CUDNN_BACKEND_RESAMPLE_DESCRIPTOR), op = create(CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR);
  SET(d, RESAMPLE_MODE, RESAMPLE_MODE, int, mode), SET(d, RESAMPLE_COMP_TYPE, DATA_TYPE, int, F32), SET(d, RESAMPLE_SPATIAL_DIMS, INT64, int64_t, 2);
  SET(d, RESAMPLE_PADDING_MODE, PADDING_MODE, int, padding), SET(d, RESAMPLE_NAN_PROPAGATION, NAN_PROPOGATION, int, 1);
  FRACTIONS(d, RESAMPLE_WINDOW_DIMS, quarters(4 * window)), FRACTIONS(d, RESAMPLE_STRIDES, quarters(stride));
  FRACTIONS(d, RESAMPLE_PRE_PADDINGS, quarters(before)), FRACTIONS(d, RESAMPLE_POST_PADDINGS, quarters(after));
  LINK(op, OPERATION_RESAMPLE_FWD_DESC, done(d)), LINK(op, OPERATION_RESAMPLE_FWD_XDESC, real(x)), LINK(op, OPERATION_RESAMPLE_FWD_YDESC, real(y));
  add(op);
  result("y", run(), y);
  op = create(CUDNN_BACKEND_OPERATION_RESAMPLE_BWD_DESCRIPTOR);
  LINK(op, OPERATION_RESAMPLE_BWD_DESC, d), LINK(op, OPERATION_RESAMPLE_BWD_DYDESC, real(dy)), LINK(op, OPERATION_RESAMPLE_BWD_DXDESC, real(dx));
  add(op);
  result("dx", run(), dx);
}

// The vendor has only the first two, and only forward.
void interpolation_cases(void) {
  interpolate(F32, CUDNN_RESAMPLE_BILINEAR, CUDNN_EDGE_VAL_PAD, 2, 2, 2, 4), interpolate(F32, CUDNN_RESAMPLE_BILINEAR, CUDNN_ZERO_PAD, 2, 2, 2, 4);
  interpolate(F16, CUDNN_RESAMPLE_NEAREST, CUDNN_EDGE_VAL_PAD, 2, 2, 2, 4);
}
