// Convolution through the legacy calls.
#include "harness.h"

typedef struct {
  const char *name;
  cudnnDataType_t type;
  cudnnTensorFormat_t format;
  int rank, pad, stride, dilation, groups;
  cudnnConvolutionMode_t mode;
} Case;

static void passes(Case c) {
  begin("conv.%s", c.name);
  cudnnDataType_t t = c.type;
  Tensor x = tensor(t, c.format, c.rank, INTS(2, 4, 5, 6, 5)), w = tensor(t, c.format, c.rank, INTS(4, 4 / c.groups, 3, 2, 2));
  cudnnFilterDescriptor_t f = filter(w);
  cudnnConvolutionDescriptor_t d = convolution(c.rank - 2, c.pad, c.stride, c.dilation, c.groups, c.mode, t == F64 ? F64 : F32);
  int dims[5] = {1, 1, 1, 1, 1}, found = 0;
  cudnnStatus_t s = cudnnGetConvolutionNdForwardOutputDim(d, x.d, f, c.rank, dims);
  numbers("dims", s, VALUES(dims[0], dims[1], dims[2], dims[3], dims[4]));
  Tensor y = tensor(t, c.format, c.rank, dims), dy = like(y), dx = like(x), dw = like(w);
  Tensor db = tensor(t, c.format, c.rank, INTS(1, 4, 1, 1, 1));
  const void *alpha = scalar(t, 2), *beta = scalar(t, 0.5);
  cudnnConvolutionFwdAlgoPerf_t forward = {0};
  cudnnConvolutionBwdDataAlgoPerf_t data = {0};
  cudnnConvolutionBwdFilterAlgoPerf_t weights = {0};
  cudnnGetConvolutionForwardAlgorithm_v7(handle, x.d, f, d, y.d, 1, &found, &forward);
  cudnnGetConvolutionBackwardDataAlgorithm_v7(handle, f, y.d, d, x.d, 1, &found, &data);
  cudnnGetConvolutionBackwardFilterAlgorithm_v7(handle, x.d, y.d, d, f, 1, &found, &weights);
  result("y", cudnnConvolutionForward(handle, alpha, x.d, x.p, f, w.p, d, forward.algo, allocate(forward.memory), forward.memory, beta, y.d, y.p), y);
  result("dx", cudnnConvolutionBackwardData(handle, alpha, f, w.p, y.d, dy.p, d, data.algo, allocate(data.memory), data.memory, beta, x.d, dx.p), dx);
  result("dw", cudnnConvolutionBackwardFilter(handle, alpha, x.d, x.p, y.d, dy.p, d, weights.algo, allocate(weights.memory), weights.memory, beta, f, dw.p), dw);
  result("db", cudnnConvolutionBackwardBias(handle, alpha, y.d, dy.p, beta, db.d, db.p), db);
}

static void fused(cudnnDataType_t t, cudnnDataType_t out, cudnnActivationMode_t mode) {
  begin("biasact.type%d.%d.mode%d", t, out, mode);
  Tensor x = tensor(t, NHWC, DIMS(1, 4, 4, 4)), w = tensor(t, NHWC, DIMS(4, 4, 3, 3)), y = tensor(out, NHWC, DIMS(1, 4, 4, 4)), z = like(y);
  Tensor bias = tensor(t == I8 ? F32 : t, NHWC, DIMS(1, 4, 1, 1));
  cudnnConvolutionDescriptor_t d = convolution(2, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, t == I8 ? I32 : F32);
  size_t bytes = 1 << 22;
  result("y", cudnnConvolutionBiasActivationForward(handle, scalar(t, 0.25), x.d, x.p, filter(w), w.p, d, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
              allocate(bytes), bytes, scalar(t, 0.5), z.d, z.p, bias.d, bias.p, activation(mode, CUDNN_PROPAGATE_NAN, 0), y.d, y.p), y);
}

static void columns(cudnnConvolutionMode_t mode) {
  begin("im2col.mode%d", mode);
  Tensor x = tensor(F32, NCHW, DIMS(2, 2, 3, 4)), w = tensor(F32, NCHW, DIMS(1, 2, 2, 3)), out = tensor(F32, NCHW, DIMS(2, 12, 2, 2));
  result("columns", cudnnIm2Col(handle, x.d, x.p, filter(w), convolution(2, 1, 2, 1, 1, mode, F32), out.p), out);
}

void conv_cases(void) {
  static const Case cases[] = {
      {"plain", F32, NCHW, 4, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION}, {"flipped", F32, NCHW, 4, 1, 2, 1, 1, CUDNN_CONVOLUTION},
      {"nhwc", F32, NHWC, 4, 0, 1, 2, 1, CUDNN_CROSS_CORRELATION},  {"grouped", F32, NCHW, 4, 1, 2, 1, 2, CUDNN_CROSS_CORRELATION},
      {"depthwise", F16, NHWC, 4, 1, 1, 1, 4, CUDNN_CROSS_CORRELATION}, {"double", F64, NCHW, 4, 2, 3, 1, 1, CUDNN_CONVOLUTION},
      {"half", F16, NCHW, 4, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION},  {"brain", BF16, NHWC, 4, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION},
      {"volume", F32, NCHW, 5, 1, 2, 1, 1, CUDNN_CROSS_CORRELATION}};
  for (int i = 0; i < COUNT(cases); i++) passes(cases[i]);
  fused(F32, F32, CUDNN_ACTIVATION_RELU), fused(F16, F16, CUDNN_ACTIVATION_IDENTITY);
  fused(I8, I8, CUDNN_ACTIVATION_RELU), fused(I8, F32, CUDNN_ACTIVATION_IDENTITY);
  columns(CUDNN_CROSS_CORRELATION), columns(CUDNN_CONVOLUTION);
  begin("conv.counts");
  int forward, data, weights;
  cudnnGetConvolutionForwardAlgorithmMaxCount(handle, &forward);
  cudnnGetConvolutionBackwardDataAlgorithmMaxCount(handle, &data);
  cudnnGetConvolutionBackwardFilterAlgorithmMaxCount(handle, &weights);
  numbers("max", 0, VALUES(forward, data, weights));
}
