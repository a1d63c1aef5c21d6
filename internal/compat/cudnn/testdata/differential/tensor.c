// Tensor operations, activations, reductions and dropout.
#include "harness.h"

static void blends(cudnnDataType_t t) {
  begin("blend.type%d", t);
  Tensor x = tensor(t, NCHW, DIMS(2, 3, 2, 2)), y = tensor(t, NHWC, DIMS(2, 3, 2, 2));
  Tensor bias = tensor(t, NCHW, DIMS(1, 3, 1, 1)), wide = tensor(F32, NCHW, DIMS(2, 3, 2, 2));
  result("transform", cudnnTransformTensor(handle, scalar(t, 2), x.d, x.p, scalar(t, 0.5), y.d, y.p), y);
  if (t != F64) result("convert", cudnnTransformTensor(handle, scalar(t, 1), x.d, x.p, scalar(t, 0), wide.d, wide.p), wide);
  y = like(y);
  result("add", cudnnAddTensor(handle, scalar(t, 2), bias.d, bias.p, scalar(t, -1), y.d, y.p), y);
  y = like(y);
  result("scale", cudnnScaleTensor(handle, y.d, y.p, scalar(t, 3)), y);
  result("set", cudnnSetTensor(handle, y.d, y.p, scalar(t, 3)), y);
}

static void op_tensors(void) {
  cudnnOpTensorDescriptor_t op;
  cudnnCreateOpTensorDescriptor(&op);
  for (int mode = 0; mode <= CUDNN_OP_TENSOR_NOT; mode++) {
    for (int nan = 0; nan < 2; nan++) {
      begin("op%d.nan%d", mode, nan);
      cudnnSetOpTensorDescriptor(op, mode, F32, nan);
      Tensor a = filled(tensor(F32, NCHW, DIMS(2, 3, 1, 2)), VALUES(0.5, 2, NAN, 0, 0.25));
      Tensor b = filled(tensor(F32, NCHW, DIMS(1, 3, 1, 1)), VALUES(0.75, -1, NAN)), c = like(a);
      result("c", cudnnOpTensor(handle, op, scalar(F32, 2), a.d, a.p, scalar(F32, 3), b.d, b.p, scalar(F32, 0.5), c.d, c.p), c);
      if (mode == CUDNN_OP_TENSOR_ADD) result("unread", cudnnOpTensor(handle, op, scalar(F32, 2), a.d, a.p, scalar(F32, 0), b.d, b.p, scalar(F32, 0), c.d, c.p), c);
    }
  }
}

static void activations(cudnnDataType_t t) {
  for (int mode = 0; mode <= CUDNN_ACTIVATION_SWISH; mode++) {
    begin("activation%d.type%d", mode, t);
    cudnnActivationDescriptor_t a = activation(mode, CUDNN_PROPAGATE_NAN, 0.5);
    if (mode == CUDNN_ACTIVATION_SWISH) cudnnSetActivationDescriptorSwishBeta(a, 1.5);
    Tensor x = filled(tensor(t, NCHW, DIMS(1, 2, 2, 2)), VALUES(-2, -0.25, 0, 0.25, 0.5, 0.75, 3, -1));
    Tensor y = like(x), dy = like(x), dx = like(x), other = like(x);
    result("blended", cudnnActivationForward(handle, a, scalar(t, 2), x.d, x.p, scalar(t, 0.5), y.d, y.p), y);
    result("y", cudnnActivationForward(handle, a, scalar(t, 1), x.d, x.p, scalar(t, 0), y.d, y.p), y);
    result("dx", cudnnActivationBackward(handle, a, scalar(t, 2), y.d, y.p, dy.d, dy.p, x.d, x.p, scalar(t, 0.5), dx.d, dx.p), dx);
    // With an x that did not give y, the result shows which of the two the gradient reads.
    if (t == F32) result("unrelated", cudnnActivationBackward(handle, a, scalar(t, 1), y.d, y.p, dy.d, dy.p, x.d, other.p, scalar(t, 0), dx.d, dx.p), dx);
    for (int nan = 0; t == F32 && nan < 2; nan++) {
      filled(x, VALUES(NAN, INFINITY, -INFINITY, 0.25));
      result(nan ? "propagated" : "dropped", cudnnActivationForward(handle, activation(mode, nan, 0.5), scalar(t, 1), x.d, x.p, scalar(t, 0), y.d, y.p), y);
    }
  }
}

static void reduce(const char *what, int op, int nan, int indexed, double alpha, double beta, Tensor a, Tensor c) {
  cudnnReduceTensorDescriptor_t r;
  cudnnCreateReduceTensorDescriptor(&r);
  cudnnSetReduceTensorDescriptor(r, op, a.type == F64 ? F64 : F32, nan, indexed, CUDNN_32BIT_INDICES);
  size_t work = 0, index_bytes = 0;
  cudnnGetReductionWorkspaceSize(handle, r, a.d, c.d, &work);
  cudnnGetReductionIndicesSize(handle, r, a.d, c.d, &index_bytes);
  void *indices = allocate(index_bytes + 4 * c.count);
  begin("reduce%d.%s", op, what);
  cudnnStatus_t s = cudnnReduceTensor(handle, r, indices, index_bytes, allocate(work), work, scalar(a.type, alpha), a.d, a.p, scalar(a.type, beta), c.d, c.p);
  result("c", s, c);
  if (indexed) numbers("bytes", s, VALUES(index_bytes)), memory("indices", s, I32, indices, c.count);
}

static void reductions(void) {
  for (int op = 0; op <= CUDNN_REDUCE_TENSOR_MUL_NO_ZEROS; op++) {
    begin("reduce%d", op);
    int picks = op >= CUDNN_REDUCE_TENSOR_MIN && op <= CUDNN_REDUCE_TENSOR_AMAX;
    Tensor a = tensor(F32, NCHW, DIMS(2, 3, 2, 2)), c = tensor(F32, NCHW, DIMS(1, 3, 1, 2));
    reduce("plain", op, 0, picks, 1, 0, a, c);
    reduce("blended", op, 0, 0, 2, 0.5, a, like(c));
    reduce("whole", op, 0, 0, 2, 0.5, a, like(a));
    reduce("nhwc", op, 0, picks, 1, 0, tensor(F16, NHWC, DIMS(2, 3, 2, 2)), tensor(F16, NCHW, DIMS(2, 1, 1, 2)));
    reduce("ties", op, 0, 1, 1, 0, filled(like(a), VALUES(1, -1, 0, 1, -1)), like(c));
    reduce("dropped", op, 0, picks, 1, 0, filled(like(a), VALUES(1, 2, NAN, -3, 4)), like(c));
    reduce("propagated", op, 1, 0, 1, 0, filled(like(a), VALUES(1, 2, NAN, -3, 4)), like(c));
  }
}

// The squares leave the type's range, and the norm does not.
static void extreme_norm(const char *what, cudnnDataType_t type, double unit) {
  Tensor a = filled(tensor(type, NCHW, DIMS(1, 1, 1, 2)), VALUES(3 * unit, 4 * unit)), c = tensor(type, NCHW, DIMS(1, 1, 1, 1));
  reduce(what, CUDNN_REDUCE_TENSOR_NORM2, 0, 0, 1 / unit, 0, a, c);
  result("c.twin", CUDNN_STATUS_SUCCESS, filled(c, VALUES(5)));
}

static void padded_transform(const char *what, int format, int pad, unsigned fold, int direction, Tensor x) {
  cudnnTensorTransformDescriptor_t t;
  cudnnTensorDescriptor_t d;
  size_t bytes = 0;
  cudnnCreateTensorTransformDescriptor(&t);
  cudnnCreateTensorDescriptor(&d);
  begin("transformex.%s", what);
  status("set", cudnnSetTensorTransformDescriptor(t, 4, format, INTS(0, 0, pad, 0), INTS(0, pad, 0, pad), (unsigned[]){fold, fold}, direction));
  cudnnStatus_t s = cudnnInitTransformDest(t, x.d, d, &bytes);
  layout("dest", s, d);
  void *y = allocate(bytes + 4096);
  memory("y", cudnnTransformTensorEx(handle, t, scalar(F32, 2), x.d, x.p, scalar(F32, 0), d, y), F32, y, bytes / 4);
}

static Tensor counting(int rank, const int *dims) {
  double values[256];
  for (int i = 0; i < COUNT(values); i++) values[i] = i + 1;
  return filled(tensor(F32, NCHW, rank, dims), COUNT(values), values);
}

static void dropouts(void) {
  size_t states = 0, reserve = 0;
  cudnnDropoutGetStatesSize(handle, &states);
  for (int p = 0; p < 2; p++) {
    begin("dropout.p%d", p);
    Tensor x = tensor(F32, NCHW, DIMS(1, 2, 2, 2)), y = like(x);
    cudnnDropoutDescriptor_t d;
    cudnnCreateDropoutDescriptor(&d);
    status("set", cudnnSetDropoutDescriptor(d, handle, p, allocate(states), states, 7));
    cudnnDropoutGetReserveSpaceSize(x.d, &reserve);
    void *mask = allocate(reserve);
    result("y", cudnnDropoutForward(handle, d, x.d, x.p, y.d, y.p, mask, reserve), y);
    result("dx", cudnnDropoutBackward(handle, d, x.d, x.p, y.d, y.p, mask, reserve), y);
  }
}

void tensor_cases(void) {
  blends(F32), blends(F64), blends(F16), blends(I8);
  op_tensors();
  activations(F32), activations(F64), activations(F16);
  reductions();
  extreme_norm("huge", F32, 1e20), extreme_norm("tiny", F32, 1e-30), extreme_norm("huge.f64", F64, 1e200), extreme_norm("huge.bf16", BF16, 0x1p70);
  dropouts();
  padded_transform("pad", NHWC, 1, 1, CUDNN_TRANSFORM_FOLD, counting(DIMS(1, 2, 2, 2)));
  padded_transform("fold", NCHW, 0, 2, CUDNN_TRANSFORM_FOLD, counting(DIMS(1, 2, 4, 4)));
  padded_transform("padfold", NCHW, 1, 2, CUDNN_TRANSFORM_FOLD, counting(DIMS(1, 2, 3, 4)));
  padded_transform("unfold", NCHW, 0, 2, CUDNN_TRANSFORM_UNFOLD, counting(DIMS(1, 8, 2, 2)));
}
