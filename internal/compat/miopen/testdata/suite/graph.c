#include "harness.h"

typedef miopenBackendDescriptor_t Desc;

static Desc create(miopenBackendDescriptorType_t type) {
    Desc d;
    OK(miopenBackendCreateDescriptor(type, &d));
    return d;
}

static Desc finalized(Desc d) {
    OK(miopenBackendFinalize(d));
    return d;
}

#define SET(d, name, type, c_type, ...) \
    OK(miopenBackendSetAttribute(d, MIOPEN_ATTR_##name, MIOPEN_TYPE_##type, COUNT(((c_type[]){__VA_ARGS__})), (c_type[]){__VA_ARGS__}))
#define LINK(d, name, ...) SET(d, name, BACKEND_DESCRIPTOR, Desc, __VA_ARGS__)
#define INTS(d, name, ...) SET(d, name, INT64, int64_t, __VA_ARGS__)
#define GET(d, name, type, room, count, array) miopenBackendGetAttribute(d, MIOPEN_ATTR_##name, MIOPEN_TYPE_##type, room, count, array)

/* The real tensors of the graph that is being built. */
static int64_t uids[16], next_uid;
static void *addresses[16];
static int real_count;

enum place { VIRTUAL, DEVICE, BY_VALUE };

static Desc port(const Tensor *t, enum place place) {
    Desc d = create(MIOPEN_BACKEND_TENSOR_DESCRIPTOR);
    int64_t dims[5], strides[5];
    FOR(i, t->rank) dims[i] = t->dims[i], strides[i] = t->strides[i];
    SET(d, TENSOR_DATA_TYPE, DATA_TYPE, miopenDataType_t, t->type);
    OK(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_DIMENSIONS, MIOPEN_TYPE_INT64, t->rank, dims));
    OK(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_STRIDES, MIOPEN_TYPE_INT64, t->rank, strides));
    INTS(d, TENSOR_UNIQUE_ID, ++next_uid);
    SET(d, TENSOR_IS_VIRTUAL, BOOLEAN, bool, place == VIRTUAL);
    SET(d, TENSOR_IS_BY_VALUE, BOOLEAN, bool, place == BY_VALUE);
    if (place != VIRTUAL) uids[real_count] = next_uid, addresses[real_count++] = place == DEVICE ? t->p : malloc(sizeof(float));
    if (place == BY_VALUE) *(float *)addresses[real_count - 1] = t->v[0];
    return finalized(d);
}

static Desc pointwise(miopenPointwiseMode_t mode, Desc x, Desc b, Desc y) {
    Desc how = create(MIOPEN_BACKEND_POINTWISE_DESCRIPTOR), op = create(MIOPEN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    SET(how, POINTWISE_MODE, POINTWISE_MODE, miopenPointwiseMode_t, mode);
    SET(how, POINTWISE_MATH_PREC, DATA_TYPE, miopenDataType_t, miopenFloat);
    SET(how, POINTWISE_RELU_LOWER_CLIP_SLOPE, FLOAT, float, 0.125);
    LINK(op, OPERATION_POINTWISE_PW_DESCRIPTOR, finalized(how));
    LINK(op, OPERATION_POINTWISE_XDESC, x);
    if (b) LINK(op, OPERATION_POINTWISE_BDESC, b);
    LINK(op, OPERATION_POINTWISE_YDESC, y);
    OK(miopenBackendDestroyDescriptor(how));
    return finalized(op);
}

static Desc convolution(miopenConvolutionMode_t mode, Desc x, Desc w, Desc y) {
    Desc how = create(MIOPEN_BACKEND_CONVOLUTION_DESCRIPTOR), op = create(MIOPEN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    SET(how, CONVOLUTION_COMP_TYPE, DATA_TYPE, miopenDataType_t, miopenFloat);
    SET(how, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, miopenConvolutionMode_t, mode);
    INTS(how, CONVOLUTION_SPATIAL_DIMS, 2);
    INTS(how, CONVOLUTION_DILATIONS, 1, 1);
    INTS(how, CONVOLUTION_FILTER_STRIDES, 1, 1);
    INTS(how, CONVOLUTION_PRE_PADDINGS, 1, 1);
    INTS(how, CONVOLUTION_POST_PADDINGS, 1, 1);
    LINK(op, OPERATION_CONVOLUTION_FORWARD_CONV_DESC, finalized(how));
    LINK(op, OPERATION_CONVOLUTION_FORWARD_X, x);
    LINK(op, OPERATION_CONVOLUTION_FORWARD_W, w);
    LINK(op, OPERATION_CONVOLUTION_FORWARD_Y, y);
    SET(op, OPERATION_CONVOLUTION_FORWARD_ALPHA, DOUBLE, double, 2);
    return finalized(op);
}

static Desc graph_of(int count, Desc *ops) {
    Desc graph = create(MIOPEN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    SET(graph, OPERATIONGRAPH_HANDLE, HANDLE, miopenHandle_t, handle);
    OK(miopenBackendSetAttribute(graph, MIOPEN_ATTR_OPERATIONGRAPH_OPS, MIOPEN_TYPE_BACKEND_DESCRIPTOR, count, ops));
    return finalized(graph);
}
#define GRAPH(...) graph_of(COUNT(((Desc[]){__VA_ARGS__})), (Desc[]){__VA_ARGS__})

static Desc plan_with(Desc config) {
    Desc plan = create(MIOPEN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    SET(plan, EXECUTION_PLAN_HANDLE, HANDLE, miopenHandle_t, handle);
    LINK(plan, EXECUTION_PLAN_ENGINE_CONFIG, config);
    return finalized(plan);
}

/* Takes the best configuration into a descriptor of the caller's, or with none into one that is lent. */
static Desc best_plan(Desc graph, Desc config) {
    Desc heuristics = create(MIOPEN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    int64_t count;
    SET(heuristics, ENGINEHEUR_MODE, HEUR_MODE, miopenBackendHeurMode_t, MIOPEN_HEUR_MODE_A);
    LINK(heuristics, ENGINEHEUR_OPERATION_GRAPH, graph);
    OK(GET(finalized(heuristics), ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR, 0, &count, NULL));
    CHECK(count >= 1);
    OK(GET(heuristics, ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR, 1, &count, &config));
    Desc plan = plan_with(config);
    OK(miopenBackendDestroyDescriptor(heuristics));
    OK(miopenBackendDestroyDescriptor(graph));
    return plan;
}

static int execute(Desc plan, int count) {
    Desc pack = create(MIOPEN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    int64_t bytes;
    OK(GET(plan, EXECUTION_PLAN_WORKSPACE_SIZE, INT64, 1, NULL, &bytes));
    OK(miopenBackendSetAttribute(pack, MIOPEN_ATTR_VARIANT_PACK_UNIQUE_IDS, MIOPEN_TYPE_INT64, count, uids));
    OK(miopenBackendSetAttribute(pack, MIOPEN_ATTR_VARIANT_PACK_DATA_POINTERS, MIOPEN_TYPE_VOID_PTR, count, addresses));
    SET(pack, VARIANT_PACK_WORKSPACE, VOID_PTR, void *, space(bytes));
    RETURNS(miopenStatusNotInitialized, miopenBackendExecute(handle, plan, pack));
    return miopenBackendExecute(handle, plan, finalized(pack));
}

TEST(graph_attributes) {
    Desc d = create(MIOPEN_BACKEND_MATMUL_DESCRIPTOR), unknown;
    int64_t count, dims[2] = {0, 0};
    BAD(miopenBackendCreateDescriptor(99, &unknown));
    RETURNS(miopenStatusNotImplemented, miopenBackendCreateDescriptor(MIOPEN_BACKEND_OPERATION_SIGNAL_DESCRIPTOR, &unknown));
    OK(miopenBackendInitialize(d, MIOPEN_BACKEND_TENSOR_DESCRIPTOR, 0));
    BAD(miopenBackendSetAttribute(d, MIOPEN_ATTR_MATMUL_COMP_TYPE, MIOPEN_TYPE_DATA_TYPE, 1, &(int){1}));
    BAD(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_DATA_TYPE, MIOPEN_TYPE_DATA_TYPE, 1, &(int){4}));
    BAD(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_DATA_TYPE, MIOPEN_TYPE_DATA_TYPE, 2, dims));
    BAD(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_DIMENSIONS, MIOPEN_TYPE_FLOAT, 2, dims));
    BAD(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_DIMENSIONS, MIOPEN_TYPE_INT64, 2, NULL));
    INTS(d, TENSOR_DIMENSIONS, 3, 4);
    INTS(d, TENSOR_STRIDES, 4, 1);
    INTS(d, TENSOR_UNIQUE_ID, 1);
    RETURNS(miopenStatusNotInitialized, GET(d, TENSOR_DIMENSIONS, INT64, 2, &count, dims));
    BAD(miopenBackendFinalize(d));
    SET(d, TENSOR_DATA_TYPE, DATA_TYPE, miopenDataType_t, miopenHalf);
    OK(GET(finalized(d), TENSOR_DIMENSIONS, INT64, 1, &count, dims));
    CHECK(count == 2 && dims[0] == 3 && dims[1] == 0);
    BAD(miopenBackendSetAttribute(d, MIOPEN_ATTR_TENSOR_UNIQUE_ID, MIOPEN_TYPE_INT64, 1, dims));

    Desc op = pointwise(MIOPEN_POINTWISE_ABS, d, NULL, d), got = NULL;
    float alpha;
    OK(GET(op, OPERATION_POINTWISE_XDESC, BACKEND_DESCRIPTOR, 1, &count, &got));
    OK(GET(op, OPERATION_POINTWISE_ALPHA1, FLOAT, 1, &count, &alpha));
    CHECK(got == d && alpha == 1);
}

TEST(graph_convolution_on_every_engine) {
    Tensor *x = F32(2, 3, 5, 4), *w = F32(4, 3, 3, 3), *y = F32(2, 4, 5, 4), *bias = F32(1, 4, 1, 1);
    real_count = 0;
    Desc sums = port(y, VIRTUAL), biased = port(y, VIRTUAL);
    Desc graph = GRAPH(pointwise(MIOPEN_POINTWISE_RELU_FWD, biased, NULL, port(y, DEVICE)), pointwise(MIOPEN_POINTWISE_ADD, sums, port(bias, DEVICE), biased),
                       convolution(miopenConvolution, port(x, DEVICE), port(w, DEVICE), sums));
    double *want = leaky(plus_bias(blended(convolve(&same_3x3, FORWARD, x, w, y), 2, 0, y), y, bias), y->count, 0.125);
    int64_t engines, length;
    OK(GET(graph, OPERATIONGRAPH_ENGINE_GLOBAL_COUNT, INT64, 1, NULL, &engines));
    FOR(i, engines) {
        Desc engine = create(MIOPEN_BACKEND_ENGINE_DESCRIPTOR), config = create(MIOPEN_BACKEND_ENGINECFG_DESCRIPTOR);
        LINK(engine, ENGINE_OPERATION_GRAPH, graph);
        INTS(engine, ENGINE_GLOBAL_INDEX, engines);
        BAD(miopenBackendFinalize(engine));
        INTS(engine, ENGINE_GLOBAL_INDEX, i);
        LINK(config, ENGINECFG_ENGINE, finalized(engine));
        filled(y, NAN);
        OK(execute(plan_with(finalized(config)), real_count));
        EXPECT(y, want);
    }

    Desc plan = best_plan(graph, NULL), loaded = create(MIOPEN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    OK(GET(plan, EXECUTION_PLAN_JSON_REPRESENTATION, CHAR, 0, &length, NULL));
    char *text = malloc(length);
    OK(GET(plan, EXECUTION_PLAN_JSON_REPRESENTATION, CHAR, length, NULL, text));
    SET(loaded, EXECUTION_PLAN_HANDLE, HANDLE, miopenHandle_t, handle);
    OK(miopenBackendSetAttribute(loaded, MIOPEN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, MIOPEN_TYPE_CHAR, length / 2, text));
    BAD(miopenBackendFinalize(loaded));
    OK(miopenBackendSetAttribute(loaded, MIOPEN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, MIOPEN_TYPE_CHAR, length, text));
    filled(y, NAN);
    BAD(execute(finalized(loaded), real_count - 1));
    UNTOUCHED(y);
    OK(execute(loaded, real_count));
    EXPECT(y, want);
}

TEST(graph_transposed_convolution_and_pooling) {
    Tensor *x = F32(1, 3, 4, 4), *w = F32(3, 2, 3, 3), *middle = F32(1, 2, 4, 4), *y = F32(1, 2, 1, 1);
    Geometry g = same_3x3;
    g.transposed = true, real_count = 0;
    Desc sums = port(middle, VIRTUAL), how = create(MIOPEN_BACKEND_RESAMPLE_DESCRIPTOR), pool = create(MIOPEN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR);
    SET(how, RESAMPLE_MODE, RESAMPLE_MODE, int, 4);
    INTS(how, RESAMPLE_SPATIAL_DIMS, 2);
    INTS(how, RESAMPLE_WINDOW_DIMS, 4, 4);
    OK(miopenBackendSetAttribute(how, MIOPEN_ATTR_RESAMPLE_STRIDES, MIOPEN_TYPE_FRACTION, 2, (int64_t[]){2, 2, 1, 1}));
    INTS(how, RESAMPLE_PRE_PADDINGS, 0, 0);
    INTS(how, RESAMPLE_POST_PADDINGS, 0, 0);
    LINK(pool, OPERATION_RESAMPLE_FWD_DESC, finalized(how));
    LINK(pool, OPERATION_RESAMPLE_FWD_XDESC, sums);
    LINK(pool, OPERATION_RESAMPLE_FWD_YDESC, port(y, DEVICE));
    Desc plan = best_plan(GRAPH(convolution(miopenTranspose, port(x, DEVICE), port(w, DEVICE), sums), finalized(pool)), NULL);
    OK(execute(plan, real_count));
    double *values = convolve(&g, FORWARD, x, w, middle), want[2] = {0};
    FOR(i, 32) want[i / 16] += 2 * values[i] / 16;
    EXPECT(y, want);
}

TEST(graph_matmul_and_reduction) {
    Tensor *a = F32(2, 3, 4), *b = F32(2, 4, 5), *c = F32(2, 3, 5), *y = F32(2, 3, 1);
    real_count = 0;
    Desc product = port(c, VIRTUAL), scaled = port(c, VIRTUAL);
    Desc how = create(MIOPEN_BACKEND_MATMUL_DESCRIPTOR), matmul = create(MIOPEN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    SET(how, MATMUL_COMP_TYPE, DATA_TYPE, miopenDataType_t, miopenFloat);
    LINK(matmul, OPERATION_MATMUL_DESC, finalized(how));
    LINK(matmul, OPERATION_MATMUL_ADESC, port(a, DEVICE));
    LINK(matmul, OPERATION_MATMUL_BDESC, port(b, DEVICE));
    LINK(matmul, OPERATION_MATMUL_CDESC, product);
    Desc by = create(MIOPEN_BACKEND_REDUCTION_DESCRIPTOR), reduce = create(MIOPEN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    SET(by, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, miopenReduceTensorOp_t, MIOPEN_REDUCE_TENSOR_AMAX);
    SET(by, REDUCTION_COMP_TYPE, DATA_TYPE, miopenDataType_t, miopenFloat);
    LINK(reduce, OPERATION_REDUCTION_DESC, finalized(by));
    LINK(reduce, OPERATION_REDUCTION_XDESC, scaled);
    LINK(reduce, OPERATION_REDUCTION_YDESC, port(y, DEVICE));
    Desc graph = GRAPH(finalized(matmul), pointwise(MIOPEN_POINTWISE_MUL, product, port(filled(F32(1, 1, 1), 3), BY_VALUE), scaled), finalized(reduce));
    OK(execute(best_plan(graph, create(MIOPEN_BACKEND_ENGINECFG_DESCRIPTOR)), real_count));
    double want[6] = {0};
    FOR(row, 6) FOR(column, 5) {
        double sum = 0;
        FOR(k, 4) sum += a->v[row * 4 + k] * b->v[(row / 3 * 4 + k) * 5 + column];
        want[row] = fmax(want[row], fabs(3 * sum));
    }
    EXPECT(y, want);
}

TEST(graph_norm_and_random) {
    Tensor *x = F32(4, 2, 3, 3), *y = BLANK(x), *scale = F32(1, 2, 1, 1), *bias = like(scale), *noise = F32(1, 1, 40, 100);
    real_count = 0;
    Desc norm = create(MIOPEN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR);
    SET(norm, OPERATION_NORM_FWD_MODE, NORM_MODE, int, 2);
    SET(norm, OPERATION_NORM_FWD_PHASE, NORM_FWD_PHASE, int, 1);
    LINK(norm, OPERATION_NORM_FWD_XDESC, port(x, DEVICE));
    LINK(norm, OPERATION_NORM_FWD_YDESC, port(y, DEVICE));
    LINK(norm, OPERATION_NORM_FWD_SCALE_DESC, port(scale, DEVICE));
    LINK(norm, OPERATION_NORM_FWD_BIAS_DESC, port(bias, DEVICE));
    LINK(norm, OPERATION_NORM_FWD_EPSILON_DESC, port(filled(F32(1, 1, 1, 1), 0.125), BY_VALUE));
    Desc how = create(MIOPEN_BACKEND_RNG_DESCRIPTOR), random = create(MIOPEN_BACKEND_OPERATION_RNG_DESCRIPTOR);
    SET(how, RNG_DISTRIBUTION, RNG_DISTRIBUTION, miopenRngDistribution_t, MIOPEN_RNG_DISTRIBUTION_BERNOULLI);
    SET(how, RNG_BERNOULLI_DIST_PROBABILITY, DOUBLE, double, 0.25);
    LINK(random, OPERATION_RNG_DESC, finalized(how));
    LINK(random, OPERATION_RNG_YDESC, port(noise, DEVICE));
    INTS(random, OPERATION_RNG_SEED, 9);
    Desc plan = best_plan(GRAPH(finalized(norm), finalized(random)), NULL);
    OK(execute(plan, real_count));
    EXPECT(y, batch_norm(miopenBNSpatial, x, x->v, scale, bias, NULL, NULL, 0.125).y);
    double *drawn = download(noise), ones = 0;
    FOR(i, noise->count) ones += drawn[i];
    CHECK(fabs(ones - 1000) < 5 * sqrt(4000 * 0.25 * 0.75));
}
