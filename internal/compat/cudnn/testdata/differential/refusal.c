// The statuses of bad descriptors and arguments.
#include "harness.h"

static void tensor_descriptors(void) {
  begin("tensor");
  cudnnTensorDescriptor_t t, derived;
  cudnnCreateTensorDescriptor(&t), cudnnCreateTensorDescriptor(&derived);
  size_t bytes = 0;
  layout("fresh", 0, t);
  status("createnull", cudnnCreateTensorDescriptor(NULL));
  status("destroynull", cudnnDestroyTensorDescriptor(NULL));
  status("null", cudnnSetTensor4dDescriptor(NULL, NCHW, F32, 1, 1, 1, 1));
  status("zero", cudnnSetTensor4dDescriptor(t, NCHW, F32, 0, 1, 1, 1));
  status("negative", cudnnSetTensor4dDescriptor(t, NCHW, F32, 1, -1, 1, 1));
  status("format", cudnnSetTensor4dDescriptor(t, 9, F32, 1, 1, 1, 1));
  status("type", cudnnSetTensor4dDescriptor(t, NCHW, 99, 1, 1, 1, 1));
  status("zerostride", cudnnSetTensor4dDescriptorEx(t, F32, 2, 2, 2, 2, 0, 4, 2, 1));
  status("rank9", cudnnSetTensorNdDescriptor(t, F32, DIMS(1, 1, 1, 1, 1, 1, 1, 1, 1), INTS(1, 1, 1, 1, 1, 1, 1, 1, 1)));
  status("rank0", cudnnSetTensorNdDescriptor(t, F32, 0, INTS(1), INTS(1)));
  layout("rank1", cudnnSetTensorNdDescriptor(t, F32, DIMS(3), INTS(1)), t);
  layout("rank2", cudnnSetTensorNdDescriptor(t, F32, DIMS(3, 2), INTS(2, 1)), t);
  layout("ndex", cudnnSetTensorNdDescriptorEx(t, NHWC, F16, DIMS(2, 3, 4, 5, 6)), t);
  layout("derived", cudnnDeriveBNTensorDescriptor(derived, t, CUDNN_BATCHNORM_SPATIAL), derived);
  layout("derivedeach", cudnnDeriveBNTensorDescriptor(derived, t, CUDNN_BATCHNORM_PER_ACTIVATION), derived);
  status("derivedmode", cudnnDeriveBNTensorDescriptor(derived, t, 5));
  cudnnSetTensorNdDescriptor(t, F32, DIMS(2, 3, 4), INTS(100, 8, 1));
  cudnnStatus_t s = cudnnGetTensorSizeInBytes(t, &bytes);
  numbers("bytes", s, VALUES(bytes));
}

static void other_descriptors(void) {
  begin("descriptor");
  cudnnFilterDescriptor_t f;
  cudnnConvolutionDescriptor_t c;
  cudnnPoolingDescriptor_t p;
  cudnnActivationDescriptor_t a;
  cudnnLRNDescriptor_t l;
  cudnnOpTensorDescriptor_t o;
  cudnnReduceTensorDescriptor_t r;
  cudnnRNNDataDescriptor_t data;
  cudnnTensorDescriptor_t x;
  cudnnCreateFilterDescriptor(&f), cudnnCreateConvolutionDescriptor(&c), cudnnCreatePoolingDescriptor(&p);
  cudnnCreateActivationDescriptor(&a), cudnnCreateLRNDescriptor(&l), cudnnCreateOpTensorDescriptor(&o), cudnnCreateTensorDescriptor(&x);
  cudnnCreateReduceTensorDescriptor(&r), cudnnCreateRNNDataDescriptor(&data);
  unsigned n;
  double alpha, beta, k;
  cudnnStatus_t s = cudnnGetLRNDescriptor(l, &n, &alpha, &beta, &k);
  numbers("lrndefaults", s, VALUES(n, alpha, beta, k));
  s = cudnnGetActivationDescriptorSwishBeta(a, &beta);
  numbers("swishdefault", s, VALUES(beta));
  status("filterzero", cudnnSetFilter4dDescriptor(f, F32, NCHW, 0, 1, 1, 1));
  status("filterformat", cudnnSetFilter4dDescriptor(f, F32, 7, 1, 1, 1, 1));
  status("filterrank2", cudnnSetFilterNdDescriptor(f, F32, NCHW, DIMS(1, 1)));
  status("convpad", cudnnSetConvolution2dDescriptor(c, -1, 0, 1, 1, 1, 1, 1, F32));
  status("convstride", cudnnSetConvolution2dDescriptor(c, 0, 0, 0, 1, 1, 1, 1, F32));
  status("convdilation", cudnnSetConvolution2dDescriptor(c, 0, 0, 1, 1, 0, 1, 1, F32));
  status("convmode", cudnnSetConvolution2dDescriptor(c, 0, 0, 1, 1, 1, 1, 4, F32));
  status("convaxes", cudnnSetConvolutionNdDescriptor(c, 9, INTS(0, 0, 0, 0, 0, 0, 0, 0, 0), INTS(1, 1, 1, 1, 1, 1, 1, 1, 1), INTS(1, 1, 1, 1, 1, 1, 1, 1, 1), 1, F32));
  status("convgroups", cudnnSetConvolutionGroupCount(c, 0));
  status("convmath", cudnnSetConvolutionMathType(c, 9));
  int v[4];
  cudnnSetConvolution2dDescriptor(c, 0, 0, 1, 1, 1, 1, 1, F32), cudnnSetTensor4dDescriptor(x, NCHW, F32, 1, 3, 4, 4);
  cudnnSetFilter4dDescriptor(f, F32, NCHW, 2, 2, 3, 3);
  status("outputchannels", cudnnGetConvolution2dForwardOutputDim(c, x, f, v, v + 1, v + 2, v + 3));
  cudnnSetFilter4dDescriptor(f, F32, NCHW, 2, 3, 7, 7);
  status("outputnegative", cudnnGetConvolution2dForwardOutputDim(c, x, f, v, v + 1, v + 2, v + 3));
  status("poolwindow", cudnnSetPooling2dDescriptor(p, 0, 0, 0, 2, 0, 0, 1, 1));
  status("poolmode", cudnnSetPooling2dDescriptor(p, 9, 0, 2, 2, 0, 0, 1, 1));
  status("activationmode", cudnnSetActivationDescriptor(a, 17, 0, 0));
  status("activationnan", cudnnSetActivationDescriptor(a, 1, 3, 0));
  status("lrnwindow", cudnnSetLRNDescriptor(l, 17, 1, 1, 1));
  status("lrnk", cudnnSetLRNDescriptor(l, 3, 1, 1, 0));
  status("lrnbeta", cudnnSetLRNDescriptor(l, 3, 1, 0, 1));
  status("opmode", cudnnSetOpTensorDescriptor(o, 9, F32, 0));
  status("reducemode", cudnnSetReduceTensorDescriptor(r, 19, F32, 0, 0, 0));
  status("datalength", cudnnSetRNNDataDescriptor(data, F32, 0, 3, 2, 2, INTS(4, 1), NULL));
  status("dataunsorted", cudnnSetRNNDataDescriptor(data, F32, CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, 3, 2, 2, INTS(1, 3), NULL));
  status("property", cudnnGetProperty(17, v));
}

void descriptor_cases(void) { tensor_descriptors(), other_descriptors(); }

void refusal_cases(void) {
  begin("refusal");
  Tensor x = tensor(F32, NCHW, DIMS(1, 2, 4, 4)), y = like(x), w = tensor(F32, NCHW, DIMS(2, 2, 3, 3)), small = tensor(F32, NCHW, DIMS(1, 2, 3, 3));
  Tensor large = tensor(F32, NCHW, DIMS(1, 2, 5, 5)), half = tensor(F16, NCHW, DIMS(1, 2, 4, 4)), p = tensor(F32, NCHW, DIMS(1, 2, 1, 1));
  const void *one = scalar(F32, 1), *zero = scalar(F32, 0);
  cudnnConvolutionDescriptor_t c = convolution(2, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, F32);
  cudnnFilterDescriptor_t f = filter(w);
  cudnnActivationDescriptor_t a = activation(CUDNN_ACTIVATION_RELU, 0, 0);
  int found;
  cudnnConvolutionFwdAlgoPerf_t perf;
  status("convhandle", cudnnConvolutionForward(NULL, one, x.d, x.p, f, w.p, c, 0, NULL, 0, zero, y.d, y.p));
  status("convalpha", cudnnConvolutionForward(handle, NULL, x.d, x.p, f, w.p, c, 0, NULL, 0, zero, y.d, y.p));
  status("convdata", cudnnConvolutionForward(handle, one, x.d, NULL, f, w.p, c, 0, NULL, 0, zero, y.d, y.p));
  status("convdescriptor", cudnnConvolutionForward(handle, one, NULL, x.p, f, w.p, c, 0, NULL, 0, zero, y.d, y.p));
  status("convlarge", cudnnConvolutionForward(handle, one, x.d, x.p, f, w.p, c, 0, NULL, 0, zero, large.d, large.p));
  status("convsmall", cudnnConvolutionForward(handle, one, x.d, x.p, f, w.p, c, 0, NULL, 0, zero, small.d, small.p));
  status("convtypes", cudnnConvolutionForward(handle, one, half.d, half.p, f, w.p, c, 0, NULL, 0, zero, y.d, y.p));
  status("convalgo", cudnnConvolutionForward(handle, one, x.d, x.p, f, w.p, c, 77, NULL, 0, zero, y.d, y.p));
  status("findnone", cudnnFindConvolutionForwardAlgorithm(handle, x.d, f, c, y.d, 0, &found, &perf));
  status("activationshape", cudnnActivationForward(handle, a, one, x.d, x.p, zero, small.d, small.p));
  status("activationtypes", cudnnActivationForward(handle, a, one, x.d, x.p, zero, half.d, half.p));
  status("softmaxshape", cudnnSoftmaxForward(handle, 1, 0, one, x.d, x.p, zero, small.d, small.p));
  status("softmaxalgo", cudnnSoftmaxForward(handle, 7, 0, one, x.d, x.p, zero, y.d, y.p));
  status("addshape", cudnnAddTensor(handle, one, small.d, small.p, one, y.d, y.p));
  status("transformshape", cudnnTransformTensor(handle, one, small.d, small.p, zero, y.d, y.p));
  status("normepsilon", cudnnBatchNormalizationForwardInference(handle, 1, one, zero, x.d, x.p, y.d, y.p, p.d, p.p, p.p, p.p, p.p, -1));
  status("normshape", cudnnBatchNormalizationForwardInference(handle, 1, one, zero, x.d, x.p, y.d, y.p, small.d, p.p, p.p, p.p, p.p, 1));
  status("normhalfsaved", cudnnBatchNormalizationForwardTraining(handle, 1, one, zero, x.d, x.p, y.d, y.p, p.d, p.p, p.p, 1, NULL, NULL, 1, like(p).p, NULL));
  cudnnDropoutDescriptor_t d;
  cudnnCreateDropoutDescriptor(&d);
  status("dropoutstates", cudnnSetDropoutDescriptor(d, handle, 0.5, x.p, 4, 0));
  status("streamhandle", cudnnSetStream(NULL, NULL));
}
