// Recurrent networks and CTC.
#include "harness.h"

enum { STEPS = 4, BATCH = 3, HIDDEN = 3, MAX_MATRICES = 9 };

typedef struct {
  const char *name;
  cudnnRNNMode_t cell;
  cudnnRNNBiasMode_t bias;
  int directions, layers, projection, skip, clip;
  cudnnRNNDataLayout_t layout;
  cudnnDataType_t type;
  int lengths[BATCH];
} Network;

static cudnnRNNDataDescriptor_t sequences(Network n, int width, double fill) {
  cudnnRNNDataDescriptor_t d;
  union { _Float16 h; float f; double d; } padding;
  if (n.type == F16) padding.h = fill; else if (n.type == F32) padding.f = fill; else padding.d = fill;
  cudnnCreateRNNDataDescriptor(&d);
  cudnnSetRNNDataDescriptor(d, n.type, n.layout, STEPS, BATCH, width, n.lengths, &padding);
  return d;
}

// Prints where each matrix and bias lies, in elements, or -1.
static void weight_layout(Network n, cudnnRNNDescriptor_t d, size_t bytes, char *base) {
  cudnnTensorDescriptor_t m, b;
  cudnnCreateTensorDescriptor(&m), cudnnCreateTensorDescriptor(&b);
  int size = n.type == F16 ? 2 : n.type == F32 ? 4 : 8, count = 0;
  double offsets[200];
  for (int layer = 0; layer < n.layers * n.directions; layer++) {
    for (int id = 0; id < MAX_MATRICES; id++) {
      void *matrix = NULL, *bias = NULL;
      cudnnStatus_t s = cudnnGetRNNWeightParams(handle, d, layer, bytes, base, id, m, &matrix, b, &bias);
      offsets[count++] = s ? -numbered(s) : matrix ? ((char *)matrix - base) / size : -1;
      offsets[count++] = s ? -numbered(s) : bias ? ((char *)bias - base) / size : -1;
      if (layer == 0 && id == 0) layout("matrix", s, m), layout("bias", s, b);
      if (layer == 0 && id == 8) layout("projection", s, m), layout("projectionbias", s, b);
    }
  }
  numbers("offsets", 0, count, offsets);
}

static void network(Network n) {
  begin("rnn.%s", n.name);
  cudnnDataType_t t = n.type;
  int input = n.skip ? HIDDEN : 2, state = n.projection ? n.projection : HIDDEN, planes = n.layers * n.directions;
  cudnnRNNDescriptor_t d;
  cudnnCreateRNNDescriptor(&d);
  status("set", cudnnSetRNNDescriptor_v8(d, CUDNN_RNN_ALGO_STANDARD, n.cell, n.bias, n.directions - 1, n.skip, t, t == F64 ? F64 : F32,
                                         CUDNN_FMA_MATH, input, HIDDEN, state, n.layers, NULL, CUDNN_RNN_PADDED_IO_ENABLED));
  if (n.clip) cudnnRNNSetClip_v8(d, CUDNN_RNN_CLIP_MINMAX, CUDNN_PROPAGATE_NAN, -0.25, 0.375);
  size_t bytes = 0, work = 0, kept = 0;
  cudnnStatus_t s = cudnnGetRNNWeightSpaceSize(handle, d, &bytes);
  numbers("bytes", s, VALUES(bytes));
  if (s) return;
  Tensor w = tensor(t, NCHW, DIMS(1, 1, bytes / (t == F16 ? 2 : t == F32 ? 4 : 8))), dw = like(w);
  weight_layout(n, d, bytes, w.p);
  cudnnRNNDataDescriptor_t xd = sequences(n, input, 5), yd = sequences(n, state * n.directions, 7);
  Tensor x = tensor(t, NCHW, DIMS(STEPS, BATCH, input)), dx = like(x), y = tensor(t, NCHW, DIMS(STEPS, BATCH, state * n.directions)), dy = like(y);
  Tensor hx = tensor(t, NCHW, DIMS(planes, BATCH, state)), hy = like(hx), dhy = like(hx), dhx = like(hx);
  Tensor cx = tensor(t, NCHW, DIMS(planes, BATCH, HIDDEN)), cy = like(cx), dcy = like(cx), dcx = like(cx);
  int32_t *lengths = allocate(sizeof n.lengths);
  upload(lengths, n.lengths, sizeof n.lengths);
  cudnnGetRNNTempSpaceSizes(handle, d, CUDNN_FWD_MODE_TRAINING, xd, &work, &kept);
  void *workspace = allocate(work), *reserve = allocate(kept);
  result("stateless", cudnnRNNForward(handle, d, CUDNN_FWD_MODE_INFERENCE, lengths, xd, x.p, yd, y.p, hx.d, NULL, NULL, cx.d, NULL, NULL, bytes, w.p, work, workspace, 0, NULL), y);
  s = cudnnRNNForward(handle, d, CUDNN_FWD_MODE_TRAINING, lengths, xd, x.p, yd, y.p, hx.d, hx.p, hy.p, cx.d, cx.p, cy.p, bytes, w.p, work, workspace, kept, reserve);
  result("y", s, y), result("hy", s, hy), result("cy", s, cy);
  s = cudnnRNNBackwardData_v8(handle, d, lengths, yd, y.p, dy.p, xd, dx.p, hx.d, hx.p, dhy.p, dhx.p, cx.d, cx.p, dcy.p, dcx.p, bytes, w.p, work, workspace, kept, reserve);
  result("dx", s, dx), result("dhx", s, dhx), result("dcx", s, dcx);
  result("dw", cudnnRNNBackwardWeights_v8(handle, d, CUDNN_WGRAD_MODE_ADD, lengths, xd, x.p, hx.d, hx.p, yd, y.p, bytes, dw.p, work, workspace, kept, reserve), dw);
}

void rnn_cases(void) {
  const int padded = CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, packed = CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, both = CUDNN_RNN_DOUBLE_BIAS;
  const Network networks[] = {
      {"relu", CUDNN_RNN_RELU, both, 1, 1, 0, 0, 0, padded, F32, {4, 4, 4}},
      {"tanh", CUDNN_RNN_TANH, CUDNN_RNN_NO_BIAS, 2, 2, 0, 0, 0, packed, F64, {4, 3, 1}},
      {"lstm", CUDNN_LSTM, both, 2, 2, 0, 0, 0, packed, F32, {4, 2, 2}},
      {"lstmpadded", CUDNN_LSTM, CUDNN_RNN_SINGLE_INP_BIAS, 2, 1, 0, 0, 0, padded, F32, {2, 4, 1}},
      {"lstmhalf", CUDNN_LSTM, both, 1, 1, 0, 0, 0, padded, F16, {4, 4, 4}},
      {"projected", CUDNN_LSTM, both, 2, 2, 2, 0, 0, packed, F32, {4, 3, 1}},
      {"clipped", CUDNN_LSTM, both, 1, 1, 0, 0, 1, padded, F32, {4, 4, 4}},
      {"gru", CUDNN_GRU, both, 2, 2, 0, 0, 0, CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED, F32, {3, 4, 1}},
      {"grurecurrent", CUDNN_GRU, CUDNN_RNN_SINGLE_REC_BIAS, 1, 2, 0, 0, 0, padded, F32, {4, 4, 4}},
      {"skipped", CUDNN_LSTM, both, 1, 2, 0, 1, 0, padded, F32, {4, 4, 4}},
      {"short", CUDNN_GRU, both, 2, 1, 0, 0, 0, padded, F32, {3, 1, 2}}};
  for (int i = 0; i < COUNT(networks); i++) network(networks[i]);
}

static void ctc(const char *what, int normalization, int mode, int on_device, int *labels, int *label_lengths, int *lengths) {
  begin("ctc.%s.norm%d.mode%d.device%d", what, normalization, mode, on_device);
  Tensor x = tensor(F32, NCHW, DIMS(4, 2, 3)), dx = like(x), costs = tensor(F32, NCHW, DIMS(2, 1, 1));
  // Past an input's length the vendor leaves the gradient alone, and tenslet writes 0.
  if (lengths[1] < 4) filled(dx, VALUES(0));
  if (normalization == CUDNN_LOSS_NORMALIZATION_NONE) filled(x, VALUES(0.5, 0.25, 0.25, 0.125, 0.625, 0.25, 0.25, 0.375, 0.375));
  cudnnCTCLossDescriptor_t d;
  cudnnCreateCTCLossDescriptor(&d);
#if CUDNN_MAJOR >= 9
  cudnnSetCTCLossDescriptor_v9(d, F32, normalization, mode, 4);
#else
  cudnnSetCTCLossDescriptor_v8(d, F32, normalization, mode, 4);
#endif
  size_t bytes = 0;
  cudnnStatus_t s;
  if (on_device) {
    int *device = allocate(768);
    upload(device, labels, 4 * (label_lengths[0] + label_lengths[1])), upload(device + 64, label_lengths, 8), upload(device + 128, lengths, 8);
    cudnnGetCTCLossWorkspaceSize_v8(handle, 0, d, x.d, dx.d, &bytes);
    s = cudnnCTCLoss_v8(handle, 0, d, x.d, x.p, device, device + 64, device + 128, costs.p, dx.d, dx.p, bytes, allocate(bytes));
  } else {
    cudnnGetCTCLossWorkspaceSize(handle, x.d, dx.d, labels, label_lengths, lengths, 0, d, &bytes);
    s = cudnnCTCLoss(handle, x.d, x.p, labels, label_lengths, lengths, costs.p, dx.d, dx.p, 0, d, allocate(bytes), bytes);
  }
  result("costs", s, costs), result("dx", s, dx);
}

void ctc_cases(void) {
  for (int device = 0; device < 2; device++) {
    for (int normalization = 0; normalization < 2; normalization++) {
      ctc("plain", normalization, 0, device, INTS(1, 2, 2, 2), INTS(2, 2), INTS(4, 4));
      ctc("short", normalization, 0, device, INTS(1, 2, 2), INTS(2, 1), INTS(4, 2));
    }
    for (int mode = 0; mode < 2; mode++) ctc("impossible", 1, mode, device, INTS(1, 2, 1, 1, 1), INTS(2, 3), INTS(4, 4));
  }
}
