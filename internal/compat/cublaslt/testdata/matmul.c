/* Every type, order, epilogue and pointer mode of cublasLtMatmul, against the definition.
 * It covers L3, L6 to L10 and L12 of the faults that interface.c numbers. */
#include "harness.h"

#define F16 CUDA_R_16F
#define BF16 CUDA_R_16BF
#define F32 CUDA_R_32F
#define F64 CUDA_R_64F
#define I8 CUDA_R_8I
#define I32 CUDA_R_32I
#define E4M3 CUDA_R_8F_E4M3
#define E5M2 CUDA_R_8F_E5M2

/* Zero means f32, column-major, no transpose, host scalars, and the defaults in run. */
typedef struct {
    cudaDataType a, b, c, d, scale, bias; /* bias is the default's type unless name_bias is set */
    cublasComputeType_t compute;
    cublasOperation_t op_a, op_b;
    cublasLtOrder_t order_a, order_b, order_d;
    cublasLtEpilogue_t epilogue;
    cublasLtPointerMode_t mode;
    int m, n, k, batches, gap;
    double alpha, beta;
    bool name_bias, in_place, zero_alpha, scale_ab, scale_outer, scale_d, amax, misaligned, fast_accumulation;
} problem;

#define ALL(t) .a = t, .b = t, .c = t, .d = t, .bias = t
#define TN .op_a = CUBLAS_OP_T
#define FP8 .a = E4M3, .b = E4M3, TN, .scale_ab = true
#define INT8 .a = I8, .b = I8, TN, .compute = CUBLAS_COMPUTE_32I
#define ODD .m = 13, .n = 5, .k = 7

static const problem problems[] = {
    {.alpha = 1},
    {TN, .beta = 2, ODD, .gap = 3},
    {.op_b = CUBLAS_OP_T, .beta = -1, .in_place = true, .batches = 3},
    {.order_a = CUBLASLT_ORDER_ROW, .order_b = CUBLASLT_ORDER_ROW, .order_d = CUBLASLT_ORDER_ROW, .beta = 1, ODD, .gap = 1},
    {.order_a = CUBLASLT_ORDER_ROW, .op_a = CUBLAS_OP_C, .op_b = CUBLAS_OP_T},
    {.misaligned = true, .beta = 1, .epilogue = CUBLASLT_EPILOGUE_BIAS},
    {.zero_alpha = true, .beta = 2},
    {.compute = CUBLAS_COMPUTE_32F_PEDANTIC},
    {.compute = CUBLAS_COMPUTE_32F_FAST_TF32, .m = 256, .n = 128, .k = 96, .epilogue = CUBLASLT_EPILOGUE_RELU_BIAS},
    {.compute = CUBLAS_COMPUTE_32F_FAST_16F},
    {.compute = CUBLAS_COMPUTE_32F_FAST_16BF},
    {ALL(F64), .compute = CUBLAS_COMPUTE_64F, .scale = F64, .beta = 0.1, .epilogue = CUBLASLT_EPILOGUE_BIAS},
    {ALL(F16), .compute = CUBLAS_COMPUTE_16F, .scale = F16, .beta = 1},
    {ALL(F16), TN, .m = 264, .n = 136, .k = 200, .gap = 8, .epilogue = CUBLASLT_EPILOGUE_BIAS, .alpha = 1},
    {ALL(BF16), .m = 32, .n = 16, .k = 4096, .beta = 1, .epilogue = CUBLASLT_EPILOGUE_GELU_BIAS},
    {ALL(BF16), .batches = 2, .epilogue = CUBLASLT_EPILOGUE_RELU_BIAS},
    {.a = F16, .b = F16, .epilogue = CUBLASLT_EPILOGUE_BIAS},
    {.bias = F16, .name_bias = true, .epilogue = CUBLASLT_EPILOGUE_BIAS},
    {.order_d = CUBLASLT_ORDER_ROW, .epilogue = CUBLASLT_EPILOGUE_BIAS},
    {.epilogue = CUBLASLT_EPILOGUE_RELU, .beta = 1},
    {.epilogue = CUBLASLT_EPILOGUE_GELU, .alpha = 0.125},
    {ALL(F16), .epilogue = CUBLASLT_EPILOGUE_RELU_AUX},
    {ALL(F16), .epilogue = CUBLASLT_EPILOGUE_RELU_AUX_BIAS, .batches = 2, .beta = 1},
    {.epilogue = CUBLASLT_EPILOGUE_RELU_AUX_BIAS, ODD},
    {ALL(F16), .epilogue = CUBLASLT_EPILOGUE_DRELU},
    {.epilogue = CUBLASLT_EPILOGUE_DRELU_BGRAD, ODD, .batches = 2},
    {ALL(BF16), .epilogue = CUBLASLT_EPILOGUE_DRELU_BGRAD, .beta = 1},
    {.epilogue = CUBLASLT_EPILOGUE_GELU_AUX, .alpha = 0.125},
    {ALL(BF16), .epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS, .beta = 1, .in_place = true},
    {.epilogue = CUBLASLT_EPILOGUE_DGELU},
    {ALL(F16), .epilogue = CUBLASLT_EPILOGUE_DGELU_BGRAD},
    {ALL(F16), .epilogue = CUBLASLT_EPILOGUE_BGRADA, .alpha = 2},
    {ALL(F16), .epilogue = CUBLASLT_EPILOGUE_BGRADB, .alpha = 2, .op_b = CUBLAS_OP_T},
    {.mode = CUBLASLT_POINTER_MODE_DEVICE, .beta = 2},
    {.mode = CUBLASLT_POINTER_MODE_DEVICE},
    {ALL(F16), .mode = CUBLASLT_POINTER_MODE_DEVICE_VECTOR, .beta = 1},
    {ALL(F16), .mode = CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO},
    {ALL(F16), .mode = CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST, .beta = 2, .batches = 2},
    {INT8, .c = I32, .d = I32, .scale = I32, .alpha = 1},
    {INT8, .c = I32, .d = I32, .scale = I32, .alpha = 1000001, .beta = 1},
    {INT8, .c = I8, .d = I8, .alpha = 7.25, .beta = 1},
    {INT8, .c = I8, .d = I8, .epilogue = CUBLASLT_EPILOGUE_RELU_BIAS},
    {.a = I8, .b = I8, TN},
    {.a = I8, .b = I8, .compute = CUBLAS_COMPUTE_32I, .c = I32, .d = I32, .scale = I32, .alpha = 1, .op_b = CUBLAS_OP_T,
     .order_a = CUBLASLT_ORDER_COL32, .order_b = CUBLASLT_ORDER_COL32_2R_4R4, .order_d = CUBLASLT_ORDER_COL32},
    {FP8, .c = BF16, .d = BF16, .bias = BF16, .epilogue = CUBLASLT_EPILOGUE_BIAS},
    {FP8, .bias = BF16, .epilogue = CUBLASLT_EPILOGUE_BIAS, .beta = 1},
    {FP8, .c = F16, .d = E4M3, .bias = F16, .epilogue = CUBLASLT_EPILOGUE_RELU_BIAS, .scale_d = true, .amax = true},
    {FP8, .c = BF16, .d = E4M3, .bias = BF16, .epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS, .scale_d = true, .amax = true},
    {FP8, .c = BF16, .d = BF16, .fast_accumulation = true, .m = 256, .n = 384, .k = 512},
    {FP8, .c = BF16, .d = BF16, .scale_outer = true},
    {FP8, .c = BF16, .d = BF16, .scale_d = true},
    {.a = E5M2, .b = E4M3, TN, .scale_ab = true, .c = BF16, .d = E5M2, .scale_d = true, .amax = true, .beta = 1},
};

enum { relu = 2, with_bias = 4, relu_slope = 8, bias_gradient = 16, gelu = 32, gelu_slope = 64, with_aux = 128, workspace_bytes = 1 << 22 };

static double gelu_of(double x) { return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

/* Element i is first·(1 + i mod 3). */
static buffer factors(cudaDataType type, int count, double first) {
    buffer b = new_buffer(type, count);
    for (int i = 0; i < count; i++) store(type, b.host, i, first * (1 + i % 3));
    return upload(b);
}

/* A problem with its descriptors and memory. */
typedef struct {
    problem p;
    int number;
    cublasLtMatmulDesc_t desc;
    shape sa, sb, sc, sd;
    buffer a, b, c, d, alpha, beta, bias, aux, scale_a, scale_b, scale_d, amax, aux_amax;
    int64_t aux_leading;
} trial;

static bool compare(const trial *t, const char *what, buffer got, size_t i, double want, double slack) {
    if (near(got.type, at(got, i), want, slack)) return true;
    FAIL("problem %d: %s[%zu] is %.9g, want %.9g", t->number, what, i, at(got, i), want);
    return false;
}

static double before_activation(const trial *t, int batch, int i, int j) {
    const problem *p = &t->p;
    bool alphas = p->mode >= CUBLASLT_POINTER_MODE_DEVICE_VECTOR, betas = p->mode == CUBLASLT_POINTER_MODE_DEVICE_VECTOR;
    double x = 0;
    for (int l = 0; l < p->k && !p->zero_alpha; l++)
        x += at(t->a, place(t->sa, p->op_a, batch, i, l) + p->misaligned) * at(t->b, place(t->sb, p->op_b, batch, l, j));
    x *= at(t->alpha, alphas ? batch * p->m + i : 0);
    if (p->scale_ab) x *= at(t->scale_a, p->scale_outer ? i : 0) * at(t->scale_b, p->scale_outer ? j : 0);
    if (p->beta != 0) x += at(t->beta, betas ? i : 0) * at(t->c, place(t->sc, CUBLAS_OP_N, batch, i, j));
    return p->epilogue & with_bias ? x + at(t->bias, batch * p->m + i) : x;
}

static bool check_factor_sums(const trial *t) {
    const problem *p = &t->p;
    bool of_a = p->epilogue == CUBLASLT_EPILOGUE_BGRADA;
    for (int i = 0; i < (of_a ? p->m : p->n); i++) {
        double sum = 0;
        for (int l = 0; l < p->k; l++) sum += of_a ? at(t->a, place(t->sa, p->op_a, 0, i, l)) : at(t->b, place(t->sb, p->op_b, 0, l, i));
        if (!compare(t, "the bias gradient", t->bias, i, sum, 0)) return false;
    }
    return true;
}

static bool check(const trial *t) {
    const problem *p = &t->p;
    int e = p->epilogue;
    /* The vendor's tanh is good to about 11 bits. */
    double error = e & (gelu | gelu_slope) ? (vendor ? 1e-3 : 1e-6) : p->d == F64 ? 1e-15 : 0, amax = 0, aux_amax = 0;
    for (int batch = 0; batch < p->batches; batch++)
        for (int i = 0; i < p->m; i++) {
            double row_sum = 0, row_slack = 0;
            for (int j = 0; j < p->n; j++) {
                size_t aux = (batch * p->n + j) * t->aux_leading + i;
                bool bit = t->aux.host[aux / 8] >> aux % 8 & 1;
                double x = before_activation(t, batch, i, j), y = e & relu ? fmax(x, 0) : e & gelu ? gelu_of(x) : x, slack = error * (1 + fabs(x));
                if (e & relu_slope) y = bit ? x : 0;
                if (e & gelu_slope) y = x * (gelu_of(at(t->aux, aux) + 1e-5) - gelu_of(at(t->aux, aux) - 1e-5)) / 2e-5;
                if (e & with_aux && e & relu && bit != (x >= 0)) return FAIL("problem %d: mask bit %zu is %d for %g", t->number, aux, bit, x), false;
                if (e & with_aux && e & gelu && !compare(t, "aux", t->aux, aux, p->scale_d ? x * at(t->scale_d, 0) : x, 0)) return false;
                if (!compare(t, "D", t->d, place(t->sd, CUBLAS_OP_N, batch, i, j), p->scale_d ? y * at(t->scale_d, 0) : y, slack)) return false;
                row_sum += y, row_slack += slack, amax = fmax(amax, fabs(y)), aux_amax = fmax(aux_amax, fabs(x));
            }
            if (e & bias_gradient && !compare(t, "the bias gradient", t->bias, batch * p->m + i, row_sum, row_slack)) return false;
        }
    if (p->amax && !compare(t, "amax", t->amax, 0, amax, error * amax)) return false;
    if (p->amax && e & with_aux && !compare(t, "aux's amax", t->aux_amax, 0, aux_amax, 0)) return false;
    if (p->gap && !p->in_place) CHECK(isnan(at(t->d, t->sd.leading - 1)));
    return e < CUBLASLT_EPILOGUE_BGRADA || check_factor_sums(t);
}

#define DESCRIBE(attribute, type, value) SET(MatmulDesc, t->desc, CUBLASLT_MATMUL_DESC_##attribute, type, value)

static void allocate(trial *t) {
    const problem *p = &t->p;
    int e = p->epilogue, batches = p->batches;
    t->sa = new_shape(p->a, p->order_a, p->op_a ? p->k : p->m, p->op_a ? p->m : p->k, batches, p->gap);
    t->sb = new_shape(p->b, p->order_b, p->op_b ? p->n : p->k, p->op_b ? p->k : p->n, batches, p->gap);
    t->sc = new_shape(p->c, p->order_d, p->m, p->n, batches, p->gap);
    t->sd = new_shape(p->d, p->order_d, p->m, p->n, batches, p->gap);
    t->a = p->zero_alpha ? upload(new_buffer(p->a, batches * t->sa.stride)) : random_buffer(p->a, batches * t->sa.stride + 1, 1);
    t->b = random_buffer(p->b, batches * t->sb.stride, 1);
    t->c = p->beta != 0 ? random_buffer(p->c, batches * t->sc.stride, 1) : upload(new_buffer(p->c, batches * t->sc.stride));
    t->d = new_buffer(p->d, batches * t->sd.stride);
    t->alpha = factors(p->scale, batches * p->m, p->alpha), t->beta = factors(p->scale, p->m, p->beta);
    t->bias = random_buffer(p->bias, batches * (p->m + p->n), 1);
    t->aux_leading = (p->m + 127) / 128 * 128;
    t->aux = random_buffer(e & (gelu | gelu_slope) ? p->d : I8, batches * p->n * t->aux_leading, e & relu_slope ? 45 : 1);
    t->scale_a = factors(F32, p->m, 0.5), t->scale_b = factors(F32, p->n, 4), t->scale_d = factors(F32, 1, 0.25);
    t->amax = upload(new_buffer(F32, 1)), t->aux_amax = upload(new_buffer(F32, 1));
}

static void describe(trial *t) {
    const problem *p = &t->p;
    OK(cublasLtMatmulDescCreate(&t->desc, p->compute, p->scale));
    DESCRIBE(TRANSA, int32_t, p->op_a);
    DESCRIBE(TRANSB, int32_t, p->op_b);
    DESCRIBE(FAST_ACCUM, int8_t, p->fast_accumulation);
    DESCRIBE(POINTER_MODE, int32_t, p->mode);
    DESCRIBE(EPILOGUE, uint32_t, p->epilogue);
    if (p->epilogue & (with_bias | bias_gradient) || p->epilogue >= CUBLASLT_EPILOGUE_BGRADA) {
        DESCRIBE(BIAS_POINTER, void *, t->bias.device);
        if (p->batches > 1) DESCRIBE(BIAS_BATCH_STRIDE, int64_t, p->m);
        if (p->name_bias) DESCRIBE(BIAS_DATA_TYPE, int32_t, p->bias);
    }
    if (p->epilogue & with_aux) {
        DESCRIBE(EPILOGUE_AUX_POINTER, void *, t->aux.device);
        DESCRIBE(EPILOGUE_AUX_LD, int64_t, t->aux_leading);
        DESCRIBE(EPILOGUE_AUX_BATCH_STRIDE, int64_t, t->aux_leading * p->n);
        if (p->scale_d) DESCRIBE(EPILOGUE_AUX_SCALE_POINTER, void *, t->scale_d.device);
        if (p->amax) DESCRIBE(EPILOGUE_AUX_AMAX_POINTER, void *, t->aux_amax.device);
    }
    if (p->mode == CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST) DESCRIBE(ALPHA_VECTOR_BATCH_STRIDE, int64_t, p->m);
    if (p->scale_ab) DESCRIBE(A_SCALE_POINTER, void *, t->scale_a.device);
    if (p->scale_ab) DESCRIBE(B_SCALE_POINTER, void *, t->scale_b.device);
    if (p->scale_outer) DESCRIBE(A_SCALE_MODE, int32_t, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    if (p->scale_outer) DESCRIBE(B_SCALE_MODE, int32_t, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    if (p->scale_d) DESCRIBE(D_SCALE_POINTER, void *, t->scale_d.device);
    if (p->amax) DESCRIBE(AMAX_D_POINTER, void *, t->amax.device);
}

static bool multiply(trial *t, const cublasLtMatmulAlgo_t *algo, void *workspace, size_t bytes) {
    const problem *p = &t->p;
    bool host_beta = p->mode == CUBLASLT_POINTER_MODE_HOST || p->mode == CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST;
    size_t size = t->d.count * size_of(p->d);
    p->in_place ? memcpy(t->d.host, t->c.host, size) : memset(t->d.host, 0xff, size);
    upload(t->d);
    cublasStatus_t status = cublasLtMatmul(
        lt, t->desc, p->mode ? t->alpha.device : t->alpha.host, t->a.device + p->misaligned * size_of(p->a), t->sa.layout, t->b.device,
        t->sb.layout, host_beta ? t->beta.host : t->beta.device, p->in_place ? t->d.device : t->c.device, t->sc.layout, t->d.device,
        t->sd.layout, algo, workspace, bytes, stream);
    if (status != CUBLAS_STATUS_SUCCESS) {
        vendor ? printf("problem %d is refused with %d\n", t->number, status) : FAIL("problem %d gave status %d", t->number, status);
        return false;
    }
    download(t->d), download(t->bias), download(t->aux), download(t->amax), download(t->aux_amax);
    return check(t);
}

static void run(int number, buffer workspace) {
    trial t = {.p = problems[number], .number = number};
    problem *p = &t.p;
    if (vendor && p->zero_alpha) return; /* it reads A even so */
    if (!p->m) p->m = 48, p->n = 32, p->k = 64;
    if (getenv("STANDIN_INTERPRETER") && p->fast_accumulation) p->m = p->n = 32; /* its PTX is interpreted */
    if (!p->batches) p->batches = 1;
    if (!p->alpha && !p->zero_alpha) p->alpha = 0.5;
    if (!p->compute) p->compute = CUBLAS_COMPUTE_32F;
    if (!p->epilogue) p->epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    allocate(&t), describe(&t);

    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t results[2];
    int count = 0;
    OK(cublasLtMatmulPreferenceCreate(&preference));
    SET(MatmulPreference, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, workspace_bytes);
    if (p->misaligned) SET(MatmulPreference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t, 4);
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(lt, t.desc, t.sa.layout, t.sb.layout, t.sc.layout, t.sd.layout, preference, 2, results, &count);
    if (count == 0) vendor ? printf("problem %d has no algorithm (%d)\n", number, status) : FAIL("problem %d has no algorithm (%d)", number, status);
    bool good = count > 0;
    for (int i = 0; i < count && good; i++) {
        cublasLtMatmulAlgo_t copy = results[i].algo;
        CHECK(results[i].state == CUBLAS_STATUS_SUCCESS && results[i].workspaceSize <= workspace_bytes);
        good = multiply(&t, &copy, workspace.device, results[i].workspaceSize);
    }
    if (good && !vendor) multiply(&t, NULL, NULL, 0);
    OK(cublasLtMatmulPreferenceDestroy(preference));
    OK(cublasLtMatmulDescDestroy(t.desc));
    shape shapes[] = {t.sa, t.sb, t.sc, t.sd};
    for (int i = 0; i < COUNT(shapes); i++) OK(cublasLtMatrixLayoutDestroy(shapes[i].layout));
}

int main(int argc, char **argv) {
    start(argc, argv);
    buffer workspace = upload(new_buffer(I8, workspace_bytes));
    for (int i = 0; i < COUNT(problems); i++) run(i, workspace);
    return finish();
}
