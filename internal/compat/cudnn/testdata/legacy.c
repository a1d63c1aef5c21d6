// The legacy calls that the differential program leaves out: getters, searches, dropout's generator and the error channels.
#include <sys/mman.h>

#include "client.h"

static void tensors(void) {
  cudnnTensorDescriptor_t t = tensor(2, 3, 4, 5), parameters = tensor(1, 1, 1, 1), statistics = tensor(1, 1, 1, 1);
  cudnnFilterDescriptor_t f = filter(CUDNN_TENSOR_NHWC, 1, 2, 1, 2), g = filter(NCHW, 1, 2, 1, 2);
  cudnnTensorTransformDescriptor_t transform;
  cudnnDataType_t type;
  cudnnTensorFormat_t format;
  cudnnFoldingDirection_t direction;
  size_t bytes;
  int v[8];
  float out[4];
  OK(cudnnDeriveNormTensorDescriptor(parameters, statistics, t, CUDNN_NORM_PER_CHANNEL, 1));
  OK(cudnnGetTensor4dDescriptor(statistics, &type, v, v + 1, v + 2, v + 3, v + 4, v + 5, v + 6, v + 7));
  EQUAL(v, 1, 3, 1, 1, 3, 1, 1, 1);
  OK(cudnnGetFilter4dDescriptor(f, &type, &format, v, v + 1, v + 2, v + 3));
  OK(cudnnGetFilterNdDescriptor(f, 2, &type, &format, v + 4, v + 5));
  OK(cudnnGetFilterSizeInBytes(f, &bytes));
  EQUAL(v, 1, 2, 1, 2, 4, 1, 2);
  CHECK(type == F32 && format == CUDNN_TENSOR_NHWC && bytes == 16);
  OK(cudnnCreateTensorTransformDescriptor(&transform));
  OK(cudnnSetTensorTransformDescriptor(transform, 4, NCHW, NULL, NULL, NULL, CUDNN_TRANSFORM_FOLD));
  OK(cudnnGetTensorTransformDescriptor(transform, 4, &format, v, NULL, (uint32_t *)v + 4, &direction));
  EQUAL(v, 0, 0, 0, 0, 1, 1);
  OK(cudnnTransformFilter(handle, transform, &one, f, FLOATS(1, 2, 3, 4), &zero, g, out));
  EQUAL(out, 1, 3, 2, 4);
  OK(cudnnDestroyTensorTransformDescriptor(transform));
  OK(cudnnDestroyFilterDescriptor(f));
  OK(cudnnDestroyTensorDescriptor(t));
  IS(BAD_PARAM, cudnnDestroyTensorDescriptor(t));
}

static void descriptors(void) {
  int v[12];
  double coefficient;
  cudnnActivationDescriptor_t a;
  OK(cudnnCreateActivationDescriptor(&a));
  OK(cudnnSetActivationDescriptor(a, CUDNN_ACTIVATION_ELU, CUDNN_PROPAGATE_NAN, 0.5));
  OK(cudnnGetActivationDescriptor(a, (void *)v, (void *)(v + 1), &coefficient));
  CHECK(v[0] == CUDNN_ACTIVATION_ELU && v[1] == CUDNN_PROPAGATE_NAN && coefficient == 0.5);
  OK(cudnnDestroyActivationDescriptor(a));

  cudnnPoolingDescriptor_t p;
  OK(cudnnCreatePoolingDescriptor(&p));
  OK(cudnnSetPooling2dDescriptor(p, 2, 1, 3, 4, 1, 2, 5, 6));
  OK(cudnnGetPooling2dDescriptor(p, (void *)v, (void *)(v + 1), v + 2, v + 3, v + 4, v + 5, v + 6, v + 7));
  OK(cudnnGetPooling2dForwardOutputDim(p, tensor(2, 3, 11, 12), v + 8, v + 9, v + 10, v + 11));
  EQUAL(v, 2, 1, 3, 4, 1, 2, 5, 6, 2, 3, 3, 3);
  OK(cudnnGetPoolingNdDescriptor(p, 2, NULL, NULL, v, v + 1, v + 3, v + 5));
  EQUAL(v, 2, 3, 4, 1, 2, 5, 6);
  OK(cudnnDestroyPoolingDescriptor(p));

  cudnnOpTensorDescriptor_t o;
  cudnnReduceTensorDescriptor_t r;
  OK(cudnnCreateOpTensorDescriptor(&o));
  OK(cudnnCreateReduceTensorDescriptor(&r));
  OK(cudnnSetOpTensorDescriptor(o, 3, 1, 1));
  OK(cudnnSetReduceTensorDescriptor(r, 4, 2, 0, 1, 3));
  OK(cudnnGetOpTensorDescriptor(o, (void *)v, (void *)(v + 1), (void *)(v + 2)));
  OK(cudnnGetReduceTensorDescriptor(r, (void *)(v + 3), (void *)(v + 4), (void *)(v + 5), (void *)(v + 6), (void *)(v + 7)));
  EQUAL(v, 3, 1, 1, 4, 2, 0, 1, 3);
  OK(cudnnDestroyOpTensorDescriptor(o));
  OK(cudnnDestroyReduceTensorDescriptor(r));

  cudnnLRNDescriptor_t l;
  cudnnSpatialTransformerDescriptor_t s;
  OK(cudnnCreateLRNDescriptor(&l));
  OK(cudnnCreateSpatialTransformerDescriptor(&s));
  IS(BAD_PARAM, cudnnDestroyLRNDescriptor((void *)s));
  OK(cudnnDestroyLRNDescriptor(l));
  OK(cudnnDestroySpatialTransformerDescriptor(s));
}

static void searches(void) {
  cudnnTensorDescriptor_t x = tensor(1, 16, 12, 12), y = tensor(1, 16, 10, 10);
  cudnnFilterDescriptor_t w = filter(NCHW, 16, 16, 3, 3);
  cudnnConvolutionDescriptor_t c = convolution(CUDNN_CROSS_CORRELATION);
  static float xs[16 * 144], ys[16 * 100], ws[16 * 16 * 9];
  for (int i = 0; i < 16 * 144; i++) xs[i] = ws[i] = 1;
  int v[12], n;
  OK(cudnnSetConvolutionMathType(c, CUDNN_FMA_MATH));
  OK(cudnnSetConvolutionReorderType(c, CUDNN_NO_REORDER));
  OK(cudnnGetConvolution2dDescriptor(c, v, v + 1, v + 2, v + 3, v + 4, v + 5, (void *)(v + 6), (void *)(v + 7)));
  OK(cudnnGetConvolutionMathType(c, (void *)(v + 8)));
  OK(cudnnGetConvolutionReorderType(c, (void *)(v + 9)));
  OK(cudnnGetConvolutionGroupCount(c, v + 10));
  EQUAL(v, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, F32, CUDNN_FMA_MATH, CUDNN_NO_REORDER, 1);

  size_t bytes;
  cudnnConvolutionFwdAlgoPerf_t forward[10];
  OK(cudnnFindConvolutionForwardAlgorithm(handle, x, w, c, y, 10, &n, forward));
  for (int i = 0; i < n; i++) {
    OK(cudnnGetConvolutionForwardWorkspaceSize(handle, x, w, c, y, forward[i].algo, &bytes));
    CHECK(bytes == forward[i].memory && forward[i].mathType == CUDNN_FMA_MATH && (i == 0 || forward[i].time >= forward[i - 1].time));
    OK(cudnnConvolutionForward(handle, &one, x, xs, w, ws, c, forward[i].algo, malloc(bytes), bytes, &zero, y, ys));
    CHECK(fabs(ys[0] - 144) < 0.01 && fabs(ys[1599] - 144) < 0.01);
  }
  OK(cudnnFindConvolutionForwardAlgorithmEx(handle, x, xs, w, ws, c, y, ys, 1, &n, forward, NULL, 0));
  CHECK(n == 1 && forward[0].memory == 0);

  cudnnConvolutionBwdDataAlgoPerf_t data;
  OK(cudnnFindConvolutionBackwardDataAlgorithm(handle, w, y, c, x, 1, &n, &data));
  OK(cudnnFindConvolutionBackwardDataAlgorithmEx(handle, w, ws, y, ys, c, x, xs, 1, &n, &data, NULL, 0));
  OK(cudnnGetConvolutionBackwardDataWorkspaceSize(handle, w, y, c, x, data.algo, &bytes));
  CHECK(n == 1 && bytes == 0 && data.determinism == CUDNN_DETERMINISTIC);
  cudnnConvolutionBwdFilterAlgoPerf_t weights;
  OK(cudnnFindConvolutionBackwardFilterAlgorithm(handle, x, y, c, w, 1, &n, &weights));
  OK(cudnnFindConvolutionBackwardFilterAlgorithmEx(handle, x, xs, y, ys, c, w, ws, 1, &n, &weights, NULL, 0));
  OK(cudnnGetConvolutionBackwardFilterWorkspaceSize(handle, x, y, c, w, weights.algo, &bytes));
  CHECK(n == 1 && bytes == 0);
  OK(cudnnDestroyConvolutionDescriptor(c));
}

enum { DRAWS = 4000 };

static void drop(cudnnDropoutDescriptor_t d, float *y) {
  static float x[DRAWS], dx[DRAWS];
  static char reserve[DRAWS];
  cudnnTensorDescriptor_t t = tensor(1, 1, 1, DRAWS);
  int kept = 0;
  for (int i = 0; i < DRAWS; i++) x[i] = 3;
  IS(BAD_PARAM, cudnnDropoutForward(handle, d, t, x, t, y, reserve, DRAWS - 1));
  OK(cudnnDropoutForward(handle, d, t, x, t, y, reserve, DRAWS));
  OK(cudnnDropoutBackward(handle, d, t, x, t, dx, reserve, DRAWS));
  for (int i = 0; i < DRAWS; i++) kept += fabs(y[i] - 4) < 1e-5;
  CHECK(abs(kept - DRAWS * 3 / 4) < 150 && !memcmp(y, dx, sizeof dx));
}

static cudnnDropoutDescriptor_t dropouts(void) {
  static int64_t states[32], saved[32];
  static float first[DRAWS], second[DRAWS], again[DRAWS];
  cudnnDropoutDescriptor_t d;
  OK(cudnnCreateDropoutDescriptor(&d));
  IS(BAD_PARAM, cudnnSetDropoutDescriptor(d, handle, 1.5, states, sizeof states, 1));
  OK(cudnnSetDropoutDescriptor(d, handle, 0.25, states, sizeof states, UINT64_MAX - 2));
  drop(d, first), memcpy(saved, states, sizeof states), drop(d, second);
  CHECK(memcmp(first, second, sizeof first));
  OK(cudnnRestoreDropoutDescriptor(d, handle, 0.25, saved, sizeof saved, 0)); // PyTorch passes no seed here
  drop(d, again);
  CHECK(!memcmp(again, second, sizeof first));
  OK(cudnnSetDropoutDescriptor(d, handle, 0.25, states, sizeof states, UINT64_MAX - 3));
  drop(d, again);
  CHECK(memcmp(again, first, sizeof first));
  float p;
  void *at;
  unsigned long long seed;
  OK(cudnnGetDropoutDescriptor(d, handle, &p, &at, &seed));
  CHECK(p == 0.25 && at == states && seed == UINT64_MAX - 3);
  return d;
}

// Two layers of ReLU cells whose input weights are the identity leave only the dropout between them.
static void recurrent_dropout(cudnnDropoutDescriptor_t dropout) {
  enum { STEPS = 400 };
  cudnnRNNDescriptor_t d;
  cudnnRNNDataDescriptor_t data;
  OK(cudnnCreateRNNDescriptor(&d));
  OK(cudnnCreateRNNDataDescriptor(&data));
  OK(cudnnSetRNNDescriptor_v8(d, CUDNN_RNN_ALGO_PERSIST_DYNAMIC, CUDNN_RNN_RELU, CUDNN_RNN_NO_BIAS, 0, 0, F32, F32, 0, 1, 1, 1, 2, dropout, 1));
  OK(cudnnBuildRNNDynamic(handle, d, 1));
  OK(cudnnSetRNNDataDescriptor(data, F32, 0, STEPS, 1, 1, INTS(STEPS), FLOATS(9)));
  size_t kept, work;
  OK(cudnnGetRNNTempSpaceSizes(handle, d, CUDNN_FWD_MODE_TRAINING, data, &work, &kept));
  float x[STEPS], y[2][STEPS], dx[STEPS], weights[] = {1, 0, 1, 0};
  void *reserve = malloc(kept);
  for (int i = 0; i < STEPS; i++) x[i] = 3;
  for (int run = 0; run < 2; run++) {
    OK(cudnnRNNForward(handle, d, CUDNN_FWD_MODE_TRAINING, NULL, data, x, data, y[run], NULL, NULL, NULL, NULL, NULL, NULL, 16, weights, 0, NULL, kept, reserve));
    OK(cudnnRNNBackwardData_v8(handle, d, NULL, data, y[run], x, data, dx, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 16, weights, 0, NULL, kept, reserve));
    int alive = 0;
    for (int i = 0; i < STEPS; i++) alive += fabs(y[run][i] - 4) < 1e-5, CHECK(fabs(dx[i] - y[run][i]) < 1e-5);
    CHECK(abs(alive - STEPS * 3 / 4) < 45);
  }
  CHECK(memcmp(y[0], y[1], sizeof y[0]));
  IS(BAD_PARAM, cudnnRNNForward(handle, d, CUDNN_FWD_MODE_TRAINING, NULL, data, x, data, dx, NULL, NULL, NULL, NULL, NULL, NULL, 16, weights, 0, NULL, kept - 1, reserve));

  int v[8];
  double low, high;
  float padding;
  cudnnDropoutDescriptor_t same;
  OK(cudnnGetRNNDescriptor_v8(d, (void *)v, NULL, NULL, NULL, NULL, NULL, NULL, NULL, v + 1, NULL, NULL, v + 2, &same, NULL));
  OK(cudnnGetRNNDataDescriptor(data, NULL, NULL, v + 3, v + 4, v + 5, 1, v + 6, &padding));
  OK(cudnnRNNSetClip_v8(d, CUDNN_RNN_CLIP_MINMAX, 0, -1, 2));
  OK(cudnnRNNGetClip_v8(d, (void *)(v + 7), NULL, &low, &high));
  EQUAL(v, CUDNN_RNN_ALGO_PERSIST_DYNAMIC, 1, 2, STEPS, 1, 1, STEPS, CUDNN_RNN_CLIP_MINMAX);
  CHECK(same == dropout && padding == 9 && low == -1 && high == 2);
#if CUDNN_MAJOR >= 9
  IS(BAD_PARAM, cudnnRNNSetClip_v9(d, CUDNN_RNN_CLIP_MINMAX, 3, 2));
  OK(cudnnRNNGetClip_v9(d, NULL, &high, NULL));
  CHECK(high == -1);
#endif
  OK(cudnnDestroyRNNDataDescriptor(data));
  OK(cudnnDestroyRNNDescriptor(d));
  OK(cudnnDestroyDropoutDescriptor(dropout));
}

static void ctc(void) {
  cudnnCTCLossDescriptor_t d;
  cudnnTensorDescriptor_t t = tensor(1, 1, 1, 1);
  int v[4];
  float cost = -1;
  static int64_t workspace[1024];
  OK(cudnnSetTensorNdDescriptor(t, F32, 3, INTS(2, 1, 2), INTS(2, 2, 1)));
  OK(cudnnCreateCTCLossDescriptor(&d));
  OK(cudnnSetCTCLossDescriptor_v8(d, F32, 1, 1, 7));
  OK(cudnnGetCTCLossDescriptor_v8(d, (void *)v, (void *)(v + 1), (void *)(v + 2), v + 3));
  EQUAL(v, F32, 1, 1, 7);
#if CUDNN_MAJOR >= 9
  OK(cudnnGetCTCLossDescriptor_v9(d, NULL, NULL, NULL, v));
  CHECK(v[0] == 7);
#endif
  OK(cudnnSetCTCLossDescriptorEx(d, F32, 1, 0));
  OK(cudnnSetCTCLossDescriptor(d, F32));
  OK(cudnnGetCTCLossDescriptor(d, (void *)v));
  OK(cudnnGetCTCLossDescriptorEx(d, NULL, (void *)(v + 1), (void *)(v + 2)));
  EQUAL(v, F32, CUDNN_LOSS_NORMALIZATION_NONE, 0);
  IS(BAD_PARAM, cudnnCTCLoss(handle, t, FLOATS(.5, .5, .5, .5), INTS(2), INTS(1), INTS(2), &cost, NULL, NULL, 0, d, workspace, sizeof workspace));
  CHECK(cost == -1);
  OK(cudnnCTCLoss(handle, t, FLOATS(.5, .5, .5, .5), NULL, INTS(0), INTS(2), &cost, NULL, NULL, 0, d, workspace, sizeof workspace));
  CHECK(fabs(cost - log(4)) < 1e-6);
  // The one label is the last word of its page.
  char *pages = mmap(NULL, 1 << 17, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  int *label = (int *)(pages + (1 << 16)) - 1;
  float gradient[4];
  *label = 1;
  CHECK(mprotect(label + 1, 1 << 16, PROT_NONE) == 0);
  OK(cudnnCTCLoss_v8(handle, 0, d, t, FLOATS(.5, .5, .5, .5), label, INTS(1), INTS(2), &cost, t, gradient, 0, NULL));
  CHECK(fabs(cost + log(0.75)) < 1e-6 && fabs(gradient[1] + 4 / 3.) < 1e-6);
  OK(cudnnDestroyCTCLossDescriptor(d));
}

static void listen(cudnnSeverity_t severity, void *heard, const cudnnDebug_t *record, const char *message) {
  CHECK(severity == CUDNN_SEV_ERROR && record->cudnnStatus == CUDNN_STATUS_NOT_SUPPORTED);
  snprintf(heard, 200, "%s", message);
}

static void errors(void) {
  char heard[200] = "";
  unsigned mask;
  void *data;
  cudnnCallback_t callback;
  cudnnAttnDescriptor_t attention;
  cudnnStatus_t pending = 77;
  OK(cudnnSetCallback(CUDNN_SEV_ERROR_EN, heard, listen));
  OK(cudnnGetCallback(&mask, &data, &callback));
  IS(NOT_SUPPORTED, cudnnCreateAttnDescriptor(&attention));
  CHECK(mask == CUDNN_SEV_ERROR_EN && data == heard && callback == listen && strstr(heard, "graph API"));
  OK(cudnnSetCallback(0, NULL, NULL));
  OK(cudnnQueryRuntimeError(handle, &pending, CUDNN_ERRQUERY_BLOCKING, NULL));
  CHECK(pending == CUDNN_STATUS_SUCCESS);
#if CUDNN_MAJOR >= 9
  cudnnGetLastErrorString(heard, 12);
  CHECK(!strcmp(heard, "cudnnCreate"));
  cudnnGetLastErrorString(heard, sizeof heard);
  CHECK(!heard[0]);
  OK(cudnnGraphVersionCheck() | cudnnOpsVersionCheck() | cudnnCnnVersionCheck() | cudnnAdvVersionCheck());
#else
  OK(cudnnOpsInferVersionCheck() | cudnnCnnInferVersionCheck() | cudnnAdvInferVersionCheck());
  OK(cudnnOpsTrainVersionCheck() | cudnnCnnTrainVersionCheck() | cudnnAdvTrainVersionCheck());
#endif
}

int main(void) {
  OK(cudnnCreate(&handle));
  tensors(), descriptors(), searches(), recurrent_dropout(dropouts()), ctc(), errors();
  return failures != 0;
}
