// Eight-bit tensors whose channels lie in short vectors.
#include "builder.h"

#define VECT CUDNN_TENSOR_NCHW_VECT_C

static cudnnDataType_t vector_type(int lanes) { return lanes == 4 ? CUDNN_DATA_INT8x4 : CUDNN_DATA_INT8x32; }

static Tensor vectors(int lanes, int n, int c, int h, int w) {
  Tensor t = tensor(I8, NCHW, DIMS(n, c, h, w));
  cudnnSetTensor4dDescriptor(t.d, VECT, vector_type(lanes), n, c, h, w);
  return t;
}

static cudnnFilterDescriptor_t vector_filter(int lanes, Tensor w) { return w.type = vector_type(lanes), w.format = VECT, filter(w); }

static void descriptors(int lanes) {
  begin("descriptor%d", lanes);
  Tensor t = vectors(lanes, 2, 2 * lanes, 3, 5);
  size_t bytes = 0;
  int v[8] = {0};
  cudnnDataType_t type = 0;
  cudnnTensorFormat_t format = 0;
  layout("tensor", 0, t.d);
  cudnnStatus_t s = cudnnGetTensorSizeInBytes(t.d, &bytes);
  numbers("bytes", s, VALUES(bytes));
  s = cudnnGetTensor4dDescriptor(t.d, &type, v, v + 1, v + 2, v + 3, v + 4, v + 5, v + 6, v + 7);
  numbers("tensor4d", s, VALUES(type, v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]));
  s = cudnnGetFilter4dDescriptor(vector_filter(lanes, t), &type, &format, v, v + 1, v + 2, v + 3);
  if (lanes == 4) numbers("filter", s, VALUES(type, format, v[0], v[1], v[2], v[3])); // with 32 the vendor gives an eighth of the channels
  layout("ex", cudnnSetTensorNdDescriptorEx(t.d, VECT, vector_type(lanes), DIMS(2, 2 * lanes, 3, 5, 2)), t.d);
  layout("strided", cudnnSetTensorNdDescriptor(t.d, vector_type(lanes), DIMS(2, 2 * lanes, 3, 5), INTS(30, 15, 5, 1)), t.d);
  layout("oddchannels", cudnnSetTensor4dDescriptor(t.d, VECT, vector_type(lanes), 2, lanes + 1, 3, 5), t.d);
  layout("plainformat", cudnnSetTensor4dDescriptor(t.d, NCHW, vector_type(lanes), 2, lanes, 3, 5), t.d);
  layout("plaintype", cudnnSetTensor4dDescriptor(t.d, VECT, F32, 2, lanes, 3, 5), t.d);
  layout("bytetype", cudnnSetTensor4dDescriptor(t.d, VECT, I8, 2, lanes, 3, 5), t.d);
  layout("unsigned", cudnnSetTensor4dDescriptor(t.d, VECT, CUDNN_DATA_UINT8x4, 2, lanes, 3, 5), t.d);
}

static void legacy(int lanes) {
  begin("legacy%d", lanes);
  int c = 2 * lanes;
  size_t bytes = 1 << 22;
  Tensor x = vectors(lanes, 1, c, 3, 4), w = tensor(I8, NCHW, DIMS(c, c, 3, 3)), y = vectors(lanes, 1, c, 3, 4), z = vectors(lanes, 1, c, 3, 4);
  Tensor wide = tensor(F32, NCHW, DIMS(1, c, 3, 4)), plain = tensor(I8, NHWC, DIMS(1, c, 3, 4)), bias = scaled(tensor(F32, NCHW, DIMS(1, c, 1, 1)), 16);
  const void *alpha = scalar(F32, 1. / 32), *one = scalar(F32, 1), *zero = scalar(F32, 0);
  cudnnFilterDescriptor_t f = vector_filter(lanes, w);
  cudnnConvolutionDescriptor_t d = convolution(2, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, I32);
  cudnnActivationDescriptor_t relu = activation(CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0);
  cudnnSetConvolutionMathType(d, lanes == 32 ? CUDNN_TENSOR_OP_MATH : CUDNN_DEFAULT_MATH);
  int dims[4] = {0};
  cudnnStatus_t s = cudnnGetConvolutionNdForwardOutputDim(d, x.d, f, 4, dims);
  numbers("dims", s, VALUES(dims[0], dims[1], dims[2], dims[3]));
  result("y", cudnnConvolutionForward(handle, alpha, x.d, x.p, f, w.p, d, 1, allocate(bytes), bytes, zero, y.d, y.p), y);
  result("wide", cudnnConvolutionForward(handle, alpha, x.d, x.p, f, w.p, d, 1, allocate(bytes), bytes, zero, wide.d, wide.p), wide);
  result("fused", cudnnConvolutionBiasActivationForward(handle, alpha, x.d, x.p, f, w.p, d, 1, allocate(bytes), bytes, one, z.d, z.p, bias.d, bias.p, relu, y.d, y.p), y);
  if (lanes == 32) {
    Tensor w2 = like(w), bias2 = like(bias);
    s = cudnnReorderFilterAndBias(handle, f, CUDNN_DEFAULT_REORDER, w.p, w2.p, 1, bias.p, bias2.p);
    result("reorderedfilter", s, w2), result("reorderedbias", s, bias2);
    cudnnSetConvolutionReorderType(d, CUDNN_NO_REORDER);
    result("reordered", cudnnConvolutionBiasActivationForward(handle, alpha, x.d, x.p, f, w2.p, d, 1, allocate(bytes), bytes, one, z.d, z.p, bias2.d, bias2.p, relu, y.d, y.p), y);
  }
  result("tovectors", cudnnTransformTensor(handle, one, plain.d, plain.p, zero, y.d, y.p), y);
  result("fromvectors", cudnnTransformTensor(handle, one, x.d, x.p, zero, plain.d, plain.p), plain);
  result("widened", cudnnTransformTensor(handle, one, x.d, x.p, zero, wide.d, wide.p), wide);
  result("relu", cudnnActivationForward(handle, relu, one, x.d, x.p, zero, y.d, y.p), y);
  result("added", cudnnAddTensor(handle, one, x.d, x.p, one, z.d, z.p), z);
  cudnnPoolingDescriptor_t pooling;
  cudnnCreatePoolingDescriptor(&pooling);
  Tensor pooled = vectors(lanes, 1, c, 2, 3);
  for (int mode = CUDNN_POOLING_MAX; mode <= CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING; mode++) {
    cudnnSetPooling2dDescriptor(pooling, mode, CUDNN_PROPAGATE_NAN, 2, 2, 0, 0, 1, 1);
    result(mode ? "averaged" : "pooled", cudnnPoolingForward(handle, pooling, one, x.d, x.p, zero, pooled.d, pooled.p), pooled);
  }
}

// The graph API counts the vectorised axis, and all strides, in vectors.
static Node in_vectors(Tensor t, int lanes, int reordered) {
  t.strides[0] /= lanes, t.dims[1] /= lanes;
  Node d = unfinished(t);
  SET(d, TENSOR_VECTOR_COUNT, INT64, int64_t, lanes), SET(d, TENSOR_VECTORIZED_DIMENSION, INT64, int64_t, 1);
  if (reordered) SET(d, TENSOR_REORDERING_MODE, TENSOR_REORDERING_MODE, int, CUDNN_TENSOR_REORDERING_INT8x32);
  return attach(d, t.p);
}

static void graph(int lanes, int reordered) {
  begin(reordered ? "reorderedgraph" : "graph%d", lanes);
  Tensor x = tensor(I8, NCHW, DIMS(2, 2 * lanes, 3, 4)), w = tensor(I8, NCHW, DIMS(2 * lanes, 2 * lanes, 1, 1)), y = like(x);
  Node op = convolve(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, I32);
  SET(op, OPERATION_CONVOLUTION_FORWARD_ALPHA, FLOAT, float, 1. / 16), SET(op, OPERATION_CONVOLUTION_FORWARD_BETA, FLOAT, float, 0);
  LINK(op, OPERATION_CONVOLUTION_FORWARD_X, in_vectors(x, lanes, 0)), LINK(op, OPERATION_CONVOLUTION_FORWARD_W, in_vectors(w, lanes, reordered));
  LINK(op, OPERATION_CONVOLUTION_FORWARD_Y, in_vectors(y, lanes, 0));
  add(op);
  result("y", run(), y);
}

void vector_cases(void) {
  for (int lanes = 4; lanes <= 32; lanes *= 8) descriptors(lanes), legacy(lanes), graph(lanes, 0);
  graph(32, 1);
}
