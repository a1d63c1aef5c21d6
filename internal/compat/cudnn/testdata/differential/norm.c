// Softmax, batch normalisation and the Normalization calls.
#include "harness.h"

static void softmax(int algo, int mode, cudnnDataType_t t, cudnnTensorFormat_t format) {
  begin("softmax%d.mode%d.type%d", algo, mode, t);
  Tensor x = tensor(t, format, DIMS(2, 3, 2, 2)), y = like(x), dy = like(x), dx = like(x);
  result("blended", cudnnSoftmaxForward(handle, algo, mode, scalar(t, 2), x.d, x.p, scalar(t, 0.5), y.d, y.p), y);
  result("y", cudnnSoftmaxForward(handle, algo, mode, scalar(t, 1), x.d, x.p, scalar(t, 0), y.d, y.p), y);
  result("dx", cudnnSoftmaxBackward(handle, algo, mode, scalar(t, 2), y.d, y.p, y.d, dy.p, scalar(t, 0.5), x.d, dx.p), dx);
}

typedef struct { Tensor scale, bias, mean, variance, saved_mean, saved_inverse, dscale, dbias; } Parameters;

static Parameters parameters(Tensor x, int per_activation) {
  int dims[5] = {1, x.dims[1], 1, 1, 1};
  for (int i = 2; per_activation && i < x.rank; i++) dims[i] = x.dims[i];
  Parameters p = {.scale = tensor(x.type == F64 ? F64 : F32, NCHW, x.rank, dims)};
  p.bias = like(p.scale), p.mean = like(p.scale), p.variance = positive(like(p.scale));
  p.saved_mean = like(p.scale), p.saved_inverse = like(p.scale), p.dscale = like(p.scale), p.dbias = like(p.scale);
  return p;
}

static void batch_norm(const char *what, int mode, Tensor x) {
  begin("batchnorm%d.%s", mode, what);
  cudnnDataType_t t = x.type;
  Parameters p = parameters(x, mode == CUDNN_BATCHNORM_PER_ACTIVATION);
  Tensor y = like(x), dy = like(x), dx = like(x);
  const void *alpha = scalar(t, 2), *beta = scalar(t, 0.5), *one = scalar(t, 1), *zero = scalar(t, 0);
  result("inferred", cudnnBatchNormalizationForwardInference(handle, mode, alpha, beta, x.d, x.p, y.d, y.p, p.scale.d, p.scale.p, p.bias.p, p.mean.p, p.variance.p, 0.01), y);
  cudnnStatus_t s = cudnnBatchNormalizationForwardTraining(handle, mode, alpha, beta, x.d, x.p, y.d, y.p, p.scale.d, p.scale.p, p.bias.p, 0.25, p.mean.p, p.variance.p, 0.01, p.saved_mean.p, p.saved_inverse.p);
  result("y", s, y), result("mean", s, p.mean), result("variance", s, p.variance), result("savedmean", s, p.saved_mean), result("savedinverse", s, p.saved_inverse);
  s = cudnnBatchNormalizationBackward(handle, mode, alpha, beta, scalar(t, 3), scalar(t, 0.25), x.d, x.p, y.d, dy.p, x.d, dx.p, p.scale.d, p.scale.p, p.dscale.p, p.dbias.p, 0.01, p.saved_mean.p, p.saved_inverse.p);
  result("dx", s, dx), result("dscale", s, p.dscale), result("dbias", s, p.dbias);
  result("unsaved", cudnnBatchNormalizationBackward(handle, mode, one, zero, one, zero, x.d, x.p, y.d, dy.p, x.d, dx.p, p.scale.d, p.scale.p, p.dscale.p, p.dbias.p, 0.01, NULL, NULL), dx);
}

// The Ex calls and the Normalization calls spell the same fusions.
static void fused(int ops, int normalization) {
  begin("%s%d", normalization ? "normalization" : "batchnormex", ops);
  Tensor x = tensor(F16, NHWC, DIMS(2, 8, 2, 3)), z = like(x), y = like(x), dy = like(x), dx = like(x), dz = like(x);
  Parameters p = parameters(x, 0);
  cudnnActivationDescriptor_t a = ops ? activation(CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0) : NULL;
  cudnnTensorDescriptor_t zd = ops == 2 ? z.d : NULL, pd = p.scale.d;
  const void *one = scalar(F16, 1), *zero = scalar(F16, 0);
  size_t work = 0, back = 0, kept = 0;
  int mode = CUDNN_BATCHNORM_SPATIAL_PERSISTENT, channel = CUDNN_NORM_PER_CHANNEL, algo = CUDNN_NORM_ALGO_PERSIST;
  cudnnStatus_t s, b;
  if (normalization) {
    cudnnGetNormalizationForwardTrainingWorkspaceSize(handle, channel, ops, algo, x.d, zd, y.d, pd, a, pd, &work, 1);
    cudnnGetNormalizationBackwardWorkspaceSize(handle, channel, ops, algo, x.d, y.d, y.d, zd, x.d, pd, a, pd, &back, 1);
    cudnnGetNormalizationTrainingReserveSpaceSize(handle, channel, ops, algo, a, x.d, &kept, 1);
    void *reserve = allocate(kept);
    result("inferred", cudnnNormalizationForwardInference(handle, channel, ops, CUDNN_NORM_ALGO_STANDARD, one, zero, x.d, x.p, pd, p.scale.p, p.bias.p, pd, p.mean.p, p.variance.p, zd, z.p, a, y.d, y.p, 0.01, 1), y);
    s = cudnnNormalizationForwardTraining(handle, channel, ops, algo, one, zero, x.d, x.p, pd, p.scale.p, p.bias.p, 0.25, pd, p.mean.p, p.variance.p, 0.01, p.saved_mean.p, p.saved_inverse.p, a, zd, z.p, y.d, y.p, allocate(work), work, reserve, kept, 1);
    b = cudnnNormalizationBackward(handle, channel, ops, algo, one, zero, one, zero, x.d, x.p, y.d, y.p, y.d, dy.p, zd, dz.p, x.d, dx.p, pd, p.scale.p, p.bias.p, p.dscale.p, p.dbias.p, 0.01, pd, p.saved_mean.p, p.saved_inverse.p, a, allocate(back), back, reserve, kept, 1);
  } else {
    cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(handle, mode, ops, x.d, zd, y.d, pd, a, &work);
    cudnnGetBatchNormalizationBackwardExWorkspaceSize(handle, mode, ops, x.d, y.d, y.d, zd, x.d, pd, a, &back);
    cudnnGetBatchNormalizationTrainingExReserveSpaceSize(handle, mode, ops, a, x.d, &kept);
    void *reserve = allocate(kept);
    s = cudnnBatchNormalizationForwardTrainingEx(handle, mode, ops, one, zero, x.d, x.p, zd, z.p, y.d, y.p, pd, p.scale.p, p.bias.p, 0.25, p.mean.p, p.variance.p, 0.01, p.saved_mean.p, p.saved_inverse.p, a, allocate(work), work, reserve, kept);
    b = cudnnBatchNormalizationBackwardEx(handle, mode, ops, one, zero, one, zero, x.d, x.p, y.d, y.p, y.d, dy.p, zd, dz.p, x.d, dx.p, pd, p.scale.p, p.bias.p, p.dscale.p, p.dbias.p, 0.01, p.saved_mean.p, p.saved_inverse.p, a, allocate(back), back, reserve, kept);
  }
  result("y", s, y), result("variance", s, p.variance), result("dx", b, dx), result("dscale", b, p.dscale), result("dbias", b, p.dbias);
  if (ops == 2) result("dz", b, dz);
}

void norm_cases(void) {
  for (int algo = 0; algo < 3; algo++)
    for (int mode = 0; mode < 2; mode++) softmax(algo, mode, F32, NCHW), softmax(algo, mode, F16, NHWC);
  for (int mode = 0; mode < 3; mode++) {
    begin("batchnorm%d", mode);
    batch_norm("plain", mode, tensor(F32, NCHW, DIMS(3, 2, 2, 2)));
    batch_norm("volume", mode, tensor(F64, NCHW, DIMS(3, 2, 2, 1, 2)));
    batch_norm("nhwc", mode, tensor(F16, NHWC, DIMS(3, 4, 2, 2)));
    batch_norm("single", mode, tensor(F32, NCHW, DIMS(1, 2, 1, 1)));
  }
  for (int ops = 0; ops < 3; ops++) fused(ops, 0), fused(ops, 1);
}
