// Pooling, local response normalisation and the spatial transformer.
#include "harness.h"

static void pool(const char *what, int mode, int nan, Tensor x) {
  begin("pool%d.%s", mode, what);
  cudnnDataType_t t = x.type;
  cudnnPoolingDescriptor_t d;
  cudnnCreatePoolingDescriptor(&d);
  cudnnSetPoolingNdDescriptor(d, mode, nan, x.rank - 2, INTS(3, 2, 2), INTS(1, 1, 0), INTS(2, 1, 2));
  int dims[5] = {1, 1, 1, 1, 1};
  cudnnStatus_t s = cudnnGetPoolingNdForwardOutputDim(d, x.d, x.rank, dims);
  numbers("dims", s, VALUES(dims[0], dims[1], dims[2], dims[3], dims[4]));
  Tensor y = tensor(t, x.format, x.rank, dims), dy = like(y), dx = like(x);
  result("blended", cudnnPoolingForward(handle, d, scalar(t, 2), x.d, x.p, scalar(t, 0.5), y.d, y.p), y);
  result("y", cudnnPoolingForward(handle, d, scalar(t, 1), x.d, x.p, scalar(t, 0), y.d, y.p), y);
  if (strncmp(what, "nan", 3)) result("dx", cudnnPoolingBackward(handle, d, scalar(t, 2), y.d, y.p, y.d, dy.p, x.d, x.p, scalar(t, 0.5), x.d, dx.p), dx);
}

// The output descriptor may be smaller or larger than the formula gives.
static void pool_resized(int mode, int size) {
  begin("pool%d.size%d", mode, size);
  cudnnPoolingDescriptor_t d;
  cudnnCreatePoolingDescriptor(&d);
  cudnnSetPooling2dDescriptor(d, mode, 0, 2, 2, 0, 0, 2, 2);
  Tensor x = tensor(F32, NCHW, DIMS(1, 1, 5, 5)), y = tensor(F32, NCHW, DIMS(1, 1, size, size));
  result("y", cudnnPoolingForward(handle, d, scalar(F32, 1), x.d, x.p, scalar(F32, 0), y.d, y.p), y);
  Tensor dy = like(y), dx = like(x);
  result("dx", cudnnPoolingBackward(handle, d, scalar(F32, 1), y.d, y.p, y.d, dy.p, x.d, x.p, scalar(F32, 0), x.d, dx.p), dx);
}

static void lrn(int n) {
  begin("lrn%d", n);
  cudnnLRNDescriptor_t d;
  cudnnCreateLRNDescriptor(&d);
  cudnnSetLRNDescriptor(d, n, 0.8, 0.75, 1.5);
  Tensor x = tensor(F32, NCHW, DIMS(1, 6, 1, 2)), y = like(x), dy = like(x), dx = like(x);
  result("blended", cudnnLRNCrossChannelForward(handle, d, 0, scalar(F32, 2), x.d, x.p, scalar(F32, 0.5), y.d, y.p), y);
  result("y", cudnnLRNCrossChannelForward(handle, d, 0, scalar(F32, 1), x.d, x.p, scalar(F32, 0), y.d, y.p), y);
  result("dx", cudnnLRNCrossChannelBackward(handle, d, 0, scalar(F32, 2), y.d, y.p, y.d, dy.p, x.d, x.p, scalar(F32, 0.5), x.d, dx.p), dx);
}

static void transformer(cudnnDataType_t t, int height) {
  begin("transformer.type%d.height%d", t, height);
  cudnnSpatialTransformerDescriptor_t d;
  cudnnCreateSpatialTransformerDescriptor(&d);
  cudnnSetSpatialTransformerNdDescriptor(d, CUDNN_SAMPLER_BILINEAR, t, DIMS(2, 2, height, 4));
  Tensor theta = tensor(t, NCHW, DIMS(2, 2, 3)), grid = tensor(t, NCHW, DIMS(2, height, 4, 2)), dgrid = like(grid);
  Tensor x = tensor(t, NCHW, DIMS(2, 2, 4, 6)), dx = like(x), y = tensor(t, NCHW, DIMS(2, 2, height, 4)), dy = like(y);
  if (height > 1) result("dtheta", cudnnSpatialTfGridGeneratorBackward(handle, d, grid.p, theta.p), theta);
  if (height > 1) result("grid", cudnnSpatialTfGridGeneratorForward(handle, d, like(theta).p, grid.p), grid);
  grid = scaled(like(grid), 1.3125);
  result("y", cudnnSpatialTfSamplerForward(handle, d, scalar(t, 2), x.d, x.p, grid.p, scalar(t, 0.5), y.d, y.p), y);
  cudnnStatus_t s = cudnnSpatialTfSamplerBackward(handle, d, scalar(t, 2), x.d, x.p, scalar(t, 0.5), x.d, dx.p, scalar(t, 3), y.d, dy.p, grid.p, scalar(t, 0.25), dgrid.p);
  result("dx", s, dx), result("dgrid", s, dgrid);
}

void window_cases(void) {
  for (int mode = 0; mode < 4; mode++) {
    begin("pool%d", mode);
    pool("plain", mode, 0, tensor(F32, NCHW, DIMS(1, 2, 4, 3)));
    pool("nhwc", mode, 1, tensor(F16, NHWC, DIMS(2, 2, 4, 3)));
    pool("volume", mode, 0, tensor(F64, NCHW, DIMS(1, 1, 3, 2, 4)));
    pool("ties", mode, 0, filled(tensor(F32, NCHW, DIMS(1, 1, 4, 3)), VALUES(-1)));
    pool("nandropped", mode, 0, filled(tensor(F32, NCHW, DIMS(1, 1, 4, 3)), VALUES(1, NAN, 2, 3, -1)));
    pool("nanpropagated", mode, 1, filled(tensor(F32, NCHW, DIMS(1, 1, 4, 3)), VALUES(1, NAN, 2, 3, -1)));
    pool_resized(mode, 1), pool_resized(mode, 3);
  }
  lrn(1), lrn(3), lrn(4);
  transformer(F32, 3), transformer(F64, 1);
}
