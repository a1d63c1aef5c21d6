// The pieces of a batch norm that is fused into the convolutions around it.
#include "builder.h"

static Tensor channels(cudnnDataType_t type) { return tensor(type, NHWC, DIMS(1, 32, 1, 1)); }

static Node step(cudnnPointwiseMode_t mode, Node x, Node b, Node y) {
  Node op = pointwise(mode, 0);
  LINK(op, OPERATION_POINTWISE_XDESC, x);
  if (mode == CUDNN_POINTWISE_RELU_BWD) LINK(op, OPERATION_POINTWISE_DYDESC, b), LINK(op, OPERATION_POINTWISE_DXDESC, y);
  else LINK(op, OPERATION_POINTWISE_YDESC, y), b ? LINK(op, OPERATION_POINTWISE_BDESC, b) : 0;
  add(op);
  return y;
}

static void sums(void) {
  begin("genstats");
  Tensor x = tensor(F16, NHWC, DIMS(2, 32, 4, 4)), w = tensor(F16, NHWC, DIMS(32, 32, 1, 1)), y = like(x), sum = channels(F32), squares = like(sum);
  Node scaled_x = step(CUDNN_POINTWISE_MUL, real(x), real(channels(F16)), virtual(x));
  Node shifted = step(CUDNN_POINTWISE_ADD, scaled_x, real(channels(F16)), virtual(x));
  Node conv = convolve(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, F32), op = create(CUDNN_BACKEND_OPERATION_GEN_STATS_DESCRIPTOR), out = real(y);
  LINK(conv, OPERATION_CONVOLUTION_FORWARD_X, step(CUDNN_POINTWISE_RELU_FWD, shifted, NULL, virtual(x)));
  LINK(conv, OPERATION_CONVOLUTION_FORWARD_W, real(w)), LINK(conv, OPERATION_CONVOLUTION_FORWARD_Y, out);
  SET(op, OPERATION_GENSTATS_MODE, GENSTATS_MODE, int, CUDNN_GENSTATS_SUM_SQSUM), SET(op, OPERATION_GENSTATS_MATH_PREC, DATA_TYPE, int, F32);
  LINK(op, OPERATION_GENSTATS_XDESC, out), LINK(op, OPERATION_GENSTATS_SUMDESC, real(sum)), LINK(op, OPERATION_GENSTATS_SQSUMDESC, real(squares));
  add(conv), add(op);
  cudnnStatus_t s = run();
  result("y", s, y), result_of(F16, "sum", s, sum), result_of(F16, "squares", s, squares);
}

static void finalize(int mode, cudnnDataType_t type, cudnnDataType_t number, int count) {
  begin("finalize.mode%d.type%d.number%d.count%d", mode, type, number, count);
  Tensor mean = channels(F32), inverse = like(mean), next_mean = like(mean), next_variance = like(mean), scale = channels(type), bias = like(scale);
  Node op = create(CUDNN_BACKEND_OPERATION_BN_FINALIZE_STATISTICS_DESCRIPTOR);
#define PORT(name, tensor) LINK(op, OPERATION_BN_FINALIZE_##name##_DESC, tensor)
  SET(op, OPERATION_BN_FINALIZE_STATS_MODE, BN_FINALIZE_STATS_MODE, int, mode), SET(op, OPERATION_BN_FINALIZE_MATH_PREC, DATA_TYPE, int, F32);
  PORT(SCALE, real(channels(F32))), PORT(BIAS, real(channels(F32))), PORT(EPSILON, by_value(number, 0.125));
  PORT(PREV_RUNNING_MEAN, real(channels(F32))), PORT(PREV_RUNNING_VAR, real(positive(channels(F32))));
  PORT(EQ_SCALE, real(scale)), PORT(EQ_BIAS, real(bias));
  if (mode == CUDNN_BN_FINALIZE_STATISTICS_TRAINING || count) {
    PORT(Y_SUM, real(channels(F32))), PORT(Y_SQ_SUM, real(scaled(positive(channels(F32)), 4)));
    PORT(UPDATED_RUNNING_MEAN, real(next_mean)), PORT(UPDATED_RUNNING_VAR, real(next_variance)), PORT(SAVED_MEAN, real(mean)), PORT(SAVED_INV_STD, real(inverse));
    PORT(ACCUM_COUNT, by_value(I64, count)), PORT(EXP_AVERATE_FACTOR, by_value(number, 0.25));
  }
#undef PORT
  add(op);
  cudnnStatus_t s = run();
  result("scale", s, scale), result("bias", s, bias), result("mean", s, mean), result("inverse", s, inverse);
  result("runningmean", s, next_mean), result("runningvariance", s, next_variance);
}

static void weights(int fused) {
  begin(fused ? "weights.fused" : "weights");
  Tensor x = tensor(F16, NHWC, DIMS(4, 32, 16, 16)), dy = like(x), dscale = channels(F32), dbias = like(dscale), of_dy = like(dscale), of_x = like(dscale), constant = like(dscale);
  Node input = real(x), mean = real(channels(F32)), inverse = real(positive(channels(F32))), scale = real(channels(F32)), slope = real(dy);
  if (fused) {
    Node conv = convolve(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, F32), above = virtual_of(F16, x);
    LINK(conv, OPERATION_CONVOLUTION_BWD_DATA_DY, real(like(x))), LINK(conv, OPERATION_CONVOLUTION_BWD_DATA_W, real(tensor(F16, NHWC, DIMS(32, 32, 1, 1))));
    LINK(conv, OPERATION_CONVOLUTION_BWD_DATA_DX, above), add(conv);
    Node v = step(CUDNN_POINTWISE_SUB, input, mean, virtual(x));
    v = step(CUDNN_POINTWISE_MUL, v, inverse, virtual(x));
    v = step(CUDNN_POINTWISE_MUL, v, scale, virtual(x));
    Node bias = real(scaled(positive(channels(F32)), 0.1234)); // at exactly 0 the slope is 1 in this one kernel of the vendor, and otherwise 0
    step(CUDNN_POINTWISE_RELU_BWD, step(CUDNN_POINTWISE_ADD, v, bias, virtual(x)), above, slope);
  }
  Node op = create(CUDNN_BACKEND_OPERATION_BN_BWD_WEIGHTS_DESCRIPTOR);
#define PORT(name, tensor) LINK(op, OPERATION_BN_BWD_WEIGHTS_##name, tensor)
  SET(op, OPERATION_BN_BWD_WEIGHTS_MATH_PREC, DATA_TYPE, int, F32);
  PORT(X_DESC, input), PORT(DY_DESC, slope), PORT(MEAN_DESC, mean), PORT(INVSTD_DESC, inverse), PORT(BN_SCALE_DESC, scale);
  PORT(DBN_SCALE_DESC, real(dscale)), PORT(DBN_BIAS_DESC, real(dbias));
  PORT(EQ_DY_SCALE_DESC, real(of_dy)), PORT(EQ_X_SCALE_DESC, real(of_x)), PORT(EQ_BIAS, real(constant));
#undef PORT
  add(op);
  cudnnStatus_t s = run();
  result("dy", s, dy), result_of(F16, "dscale", s, dscale), result_of(F16, "dbias", s, dbias);
  result("dyscale", s, of_dy), result_of(F16, "xscale", s, of_x), result_of(F16, "bias", s, constant);
}

void statistics_cases(void) {
  finalize(CUDNN_BN_FINALIZE_STATISTICS_TRAINING, F32, F32, 5), finalize(CUDNN_BN_FINALIZE_STATISTICS_TRAINING, F16, F64, 5);
  finalize(CUDNN_BN_FINALIZE_STATISTICS_TRAINING, F32, F64, 1);
  finalize(CUDNN_BN_FINALIZE_STATISTICS_INFERENCE, F32, F64, 0), finalize(CUDNN_BN_FINALIZE_STATISTICS_INFERENCE, F32, F64, 5);
  sums(), weights(0), weights(1);
}
