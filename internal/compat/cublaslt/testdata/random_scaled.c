/* Random matmuls with block scales, FP4 and groups, against their definition:
 *
 *     x = relu(alpha·(scaleA∘op(A))·(scaleB∘op(B)) + beta·scaleC∘C + bias)
 *     {scaleOut, D} = quantize(scaleD·x)
 */
#include "random.h"

#define MODE(name) CUBLASLT_MATMUL_MATRIX_SCALE_##name
#define DESCRIBE(attribute, type, value) SET(MatmulDesc, p.desc, CUBLASLT_MATMUL_DESC_##attribute, type, value)
#define FP4 CUDA_R_4F_E2M1

/* The headers before cuBLAS 13.2 have no groups, and no names for these. */
enum { scalar_for_each = 6, alpha_batch_stride = 39, beta_batch_stride };
enum { A, B, C, D, none = -1, workspace_bytes = 32 << 20 };

/* A column-major matrix for each batch or group, with its scales. */
typedef struct {
    cudaDataType type;
    int mode;
    bool outer_is_row; /* and the inner axis, along which blocks run, is that of the columns */
    int outer[max_batches], inner[max_batches], leading[max_batches];
    size_t starts[max_batches], scales[max_batches], argument, scale_argument;
    cublasLtMatrixLayout_t layout;
} operand;

static struct {
    operand x[4];
    int batches;
    bool grouped, relu, on_device;
    float alpha[max_batches], beta[max_batches], scale_d;
    size_t alpha_argument, beta_argument, amax;
    matrix bias;
    cublasLtMatmulDesc_t desc;
} p;

static void *workspace;
static const double fp4_sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

static bool is_swizzled(int mode) { return mode == MODE(VEC16_UE4M3) || mode == MODE(VEC32_UE8M0); }
static int block_of(int mode) { return mode == MODE(VEC16_UE4M3) ? 16 : mode == MODE(VEC32_UE8M0) ? 32 : 128; }
static int blocks_in(const operand *x, int batch) { return round_up(x->inner[batch], block_of(x->mode)) / block_of(x->mode); }
static size_t bytes_of(cudaDataType t, size_t count) { return t == FP4 ? count / 2 : count * size_of(t); }

static size_t scale_bytes(const operand *x, int batch) {
    int outer = x->outer[batch], blocks = blocks_in(x, batch);
    switch (x->mode) {
    case MODE(VEC16_UE4M3): case MODE(VEC32_UE8M0): return round_up(outer, 128) * round_up(blocks, 4);
    case MODE(VEC128_32F): return 4 * outer * blocks;
    case MODE(BLK128x128_32F): return 4 * round_up(outer, 128) / 128 * round_up(blocks, 4);
    case MODE(OUTER_VEC_32F): return 4 * outer;
    default: return 4;
    }
}

/* Where the scale of an element lies in the arena. */
static size_t scale_place(const operand *x, int batch, int outer, int inner) {
    int block = inner / block_of(x->mode), padded = round_up(blocks_in(x, batch), 4);
    size_t start = x->scales[batch];
    switch (x->mode) {
    case MODE(VEC16_UE4M3): case MODE(VEC32_UE8M0): return start + (outer / 128 * padded + block / 4 * 4) * 128 + outer % 32 * 16 + outer % 128 / 32 * 4 + block % 4;
    case MODE(VEC128_32F): return start + 4 * (block * x->outer[batch] + outer);
    case MODE(BLK128x128_32F): return start + 4 * (outer / 128 * padded + block);
    case MODE(OUTER_VEC_32F): return start + 4 * outer;
    default: return start;
    }
}

static double scale_of(const unsigned char *memory, const operand *x, int batch, int outer, int inner) {
    if (x->mode == none) return 1;
    const unsigned char *scale = memory + scale_place(x, batch, outer, inner);
    return x->mode == MODE(VEC32_UE8M0) ? ldexp(1, *scale - 127) : load(x->mode == MODE(VEC16_UE4M3) ? CUDA_R_8F_E4M3 : CUDA_R_32F, scale, 0);
}

static size_t index_of(const operand *x, int batch, int outer, int inner) {
    return x->outer_is_row ? inner * x->leading[batch] + outer : outer * x->leading[batch] + inner;
}

static double stored(const unsigned char *memory, const operand *x, int batch, int outer, int inner) {
    size_t i = index_of(x, batch, outer, inner);
    if (x->type != FP4) return load(x->type, memory + x->starts[batch], i);
    int code = memory[x->starts[batch] + i / 2] >> i % 2 * 4 & 15;
    return code & 8 ? -fp4_sizes[code & 7] : fp4_sizes[code];
}

#define EACH_OF(x, batch)                                   \
    for (int outer = 0; outer < (x)->outer[batch]; outer++) \
        for (int inner = 0; inner < (x)->inner[batch]; inner++)

/* Returns a matrix's numbers times their scales, by outer and then inner index. */
static double *dequantized(const operand *x, int batch) {
    double *values = malloc(sizeof(double) * x->outer[batch] * x->inner[batch] + 1), *next = values;
    EACH_OF(x, batch) *next++ = stored(arena.before, x, batch, outer, inner) * scale_of(arena.before, x, batch, outer, inner);
    return values;
}

static void fill(const operand *x, int batch) {
    EACH_OF(x, batch) {
        size_t i = index_of(x, batch, outer, inner);
        if (x->type != FP4) store(x->type, arena.before + x->starts[batch], i, random_value(x->type));
        else arena.before[x->starts[batch] + i / 2] = below(256);
    }
    if (is_swizzled(x->mode)) memset(arena.before + x->scales[batch], 0, scale_bytes(x, batch));
    EACH_OF(x, batch) {
        if (x->mode == none || inner % 16) continue;
        unsigned char *scale = arena.before + scale_place(x, batch, outer, inner);
        if (x->mode == MODE(VEC32_UE8M0)) *scale = 124 + below(7);
        else store(x->mode == MODE(VEC16_UE4M3) ? CUDA_R_8F_E4M3 : CUDA_R_32F, scale, 0, fabs(random_value(CUDA_R_32F)));
    }
    if (x->mode == scalar_for_each || x->mode == MODE(SCALAR_32F)) store(CUDA_R_32F, arena.before + x->scales[batch], 0, 0.5 + below(4));
    for (int outer = 0; x->mode == MODE(OUTER_VEC_32F) && !x->inner[batch] && outer < x->outer[batch]; outer++) store(CUDA_R_32F, arena.before + x->scales[batch], outer, 1);
}

static size_t pointers_to(const size_t *places) {
    size_t array = reserve(sizeof(void *) * max_batches);
    for (int batch = 0; batch < p.batches; batch++) ((void **)(arena.before + array))[batch] = arena.device + places[batch];
    return array;
}

static void *integers(const int *values, bool wide) {
    size_t array = reserve(8 * max_batches);
    for (int batch = 0; batch < p.batches; batch++) memcpy(arena.before + array + batch * (wide ? 8 : 4), &(int64_t){values[batch]}, wide ? 8 : 4);
    return arena.device + array;
}

static void draw_operand(int which, cudaDataType type, int mode, bool outer_is_row, const int *outer, const int *inner) {
    operand *x = &p.x[which];
    *x = (operand){type, mode, outer_is_row};
    memcpy(x->outer, outer, sizeof x->outer), memcpy(x->inner, inner, sizeof x->inner);
    const int *rows = outer_is_row ? outer : inner, *columns = outer_is_row ? inner : outer;
    int gap = one_in(3) ? 32 : 0;
    bool shared_scale = mode == MODE(SCALAR_32F);
    for (int batch = 0; batch < p.batches; batch++) {
        size_t bytes = bytes_of(type, (x->leading[batch] = rows[batch] + gap) * columns[batch]), copies = p.grouped ? 1 : p.batches;
        bool fresh = p.grouped || !batch;
        x->starts[batch] = fresh ? reserve(copies * bytes) : x->starts[batch - 1] + bytes;
        x->scales[batch] = batch && shared_scale ? x->scales[0] : fresh ? reserve(copies * scale_bytes(x, batch)) : x->scales[batch - 1] + scale_bytes(x, batch);
        if (which != D) fill(x, batch);
    }
    x->argument = p.grouped ? pointers_to(x->starts) : x->starts[0];
    x->scale_argument = p.grouped && !shared_scale ? pointers_to(x->scales) : x->scales[0];
    tell(" %c=t%d,mode%d%s,gap%d", "ABCD"[which], type, mode, outer_is_row ? ",outer-major" : "", gap);
    if (p.grouped) {
#if CUBLAS_VERSION >= 130200
        bool wide_sizes = one_in(2), wide_leading = one_in(2);
        void *row_array = integers(rows, wide_sizes), *column_array = integers(columns, wide_sizes);
        OK(cublasLtGroupedMatrixLayoutCreate(&x->layout, type, p.batches, row_array, column_array, integers(x->leading, wide_leading)));
        if (wide_sizes) SET(MatrixLayout, x->layout, CUBLASLT_GROUPED_MATRIX_LAYOUT_ROWS_COLS_ARRAY_INTEGER_WIDTH, int32_t, 1);
        if (wide_leading) SET(MatrixLayout, x->layout, CUBLASLT_GROUPED_MATRIX_LAYOUT_LD_ARRAY_INTEGER_WIDTH, int32_t, 1);
#endif
    } else {
        OK(cublasLtMatrixLayoutCreate(&x->layout, type, rows[0], columns[0], x->leading[0]));
        SET(MatrixLayout, x->layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t, p.batches);
        SET(MatrixLayout, x->layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, x->leading[0] * columns[0]);
    }
    if (mode == none && which == D && one_in(8)) DESCRIBE(D_OUT_SCALE_MODE, int32_t, MODE(VEC16_UE4M3)); /* unused without its pointer */
    if (mode == none) return;
    SET(MatmulDesc, p.desc, which == D ? CUBLASLT_MATMUL_DESC_D_OUT_SCALE_MODE : CUBLASLT_MATMUL_DESC_A_SCALE_MODE + which, int32_t, mode);
    SET(MatmulDesc, p.desc, which == D ? CUBLASLT_MATMUL_DESC_D_OUT_SCALE_POINTER : CUBLASLT_MATMUL_DESC_A_SCALE_POINTER + which, void *, arena.device + x->scale_argument);
}

/* Returns the argument for an alpha or a beta on the device: one number, or a pointer to each group's. */
static size_t draw_weights(float *values, int stride) {
    bool each = p.grouped && p.on_device && one_in(2);
    size_t places[max_batches];
    for (int batch = 0; batch < p.batches; batch++) {
        values[batch] = batch && !each ? values[0] : ONE_OF(2, 2, 1, -3, values == p.beta ? 0 : 2, values == p.beta ? 0 : 5) / 2.0;
        store(CUDA_R_32F, arena.before + (places[batch] = reserve(4)), 0, values[batch]);
    }
    if (each) SET(MatmulDesc, p.desc, stride, int64_t, 1);
    return each ? pointers_to(places) : places[0];
}

static void draw_epilogue(void) {
    p.on_device = one_in(4), p.relu = one_in(8), p.scale_d = 1;
    DESCRIBE(POINTER_MODE, int32_t, p.on_device);
    p.alpha_argument = draw_weights(p.alpha, alpha_batch_stride), p.beta_argument = draw_weights(p.beta, beta_batch_stride);
    if (one_in(4)) {
        p.bias = random_vector(p.x[D].type == CUDA_R_16F || p.x[C].type == CUDA_R_16F ? CUDA_R_16F : CUDA_R_16BF, 512, p.batches, p.grouped ? 512 : 0);
        if (!is_fp8(p.x[A].type) && p.x[A].type != FP4) p.bias = random_vector(p.x[D].type, 512, p.batches, 512);
        if (p.grouped) DESCRIBE(BIAS_BATCH_STRIDE, int64_t, 1);
        DESCRIBE(BIAS_POINTER, void *, arena.device + (p.grouped ? pointers_to(p.bias.starts) : p.bias.argument));
    }
    DESCRIBE(EPILOGUE, uint32_t, p.relu || p.bias.batches ? p.relu * CUBLASLT_EPILOGUE_RELU | !!p.bias.batches * CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    if (p.x[D].type == FP4) {
        size_t place = reserve(4);
        store(CUDA_R_32F, arena.before + place, 0, p.scale_d = ONE_OF(1, 3, 24) / 4.0);
        DESCRIBE(D_SCALE_POINTER, void *, arena.device + place);
    }
    if (!p.grouped && one_in(6)) DESCRIBE(AMAX_D_POINTER, void *, arena.device + (p.amax = reserve(4)));
    tell(" alpha=%g beta=%g%s%s%s%s", p.alpha[0], p.beta[0], p.on_device ? " device" : "", p.bias.batches ? " bias" : "", p.relu ? " relu" : "", p.amax ? " amax" : "");
}

static int random_fp8(void) { return one_in(4) ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3; }

static void draw(void) {
    static const int recipes[][3] = { /* the type, where it is not FP8, and the modes of A and B */
        {0, MODE(VEC128_32F), MODE(VEC128_32F)}, {0, MODE(VEC128_32F), MODE(BLK128x128_32F)}, {0, MODE(BLK128x128_32F), MODE(VEC128_32F)},
        {0, MODE(VEC128_32F), MODE(VEC128_32F)}, {0, MODE(VEC128_32F), MODE(BLK128x128_32F)}, {0, MODE(BLK128x128_32F), MODE(VEC128_32F)},
        {0, MODE(VEC32_UE8M0), MODE(VEC32_UE8M0)}, {0, MODE(VEC32_UE8M0), MODE(VEC32_UE8M0)}, {0, MODE(BLK128x128_32F), MODE(SCALAR_32F)},
        {FP4, MODE(VEC16_UE4M3), MODE(VEC16_UE4M3)}, {FP4, MODE(VEC16_UE4M3), MODE(VEC16_UE4M3)}, {FP4, MODE(VEC32_UE8M0), MODE(VEC32_UE8M0)},
        {FP4, none, none}, {0, MODE(OUTER_VEC_32F), MODE(OUTER_VEC_32F)},
        {0, scalar_for_each, scalar_for_each}, {CUDA_R_16F, none, none}, {CUDA_R_16BF, none, none}, /* these three only in groups */
    };
    memset(&p, 0, sizeof p);
    p.grouped = one_in(5) && CUBLAS_VERSION >= 130200, p.batches = p.grouped || one_in(5) ? 1 + below(max_batches) : 1;
    const int *recipe = recipes[below(COUNT(recipes) - (p.grouped ? 0 : 3))];
    int m[max_batches], n[max_batches], k[max_batches], granule = ONE_OF(16, 16, 32, recipe[0] == FP4 ? 2 : 1);
    for (int batch = 0; batch < p.batches; batch++) {
        for (int *size = m, i = 0; i < 3; size = ++i == 1 ? n : k)
            size[batch] = batch && !p.grouped ? size[0] : one_in(p.grouped ? 12 : 100) ? 0 : round_up(1 + below(one_in(4) ? (size == k ? 700 : 280) : 48), granule);
        if (!batch || p.grouped) tell(" %dx%dx%d", m[batch], n[batch], k[batch]);
    }
    tell(p.grouped ? " grouped" : " batches=%d", p.batches);
    bool plain_a = one_in(8), transposed_b = one_in(8), narrow = is_swizzled(recipe[1]) && !p.grouped;
    OK(cublasLtMatmulDescCreate(&p.desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    DESCRIBE(TRANSA, int32_t, plain_a ? CUBLAS_OP_N : CUBLAS_OP_T);
    DESCRIBE(TRANSB, int32_t, transposed_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    draw_operand(A, recipe[0] ? recipe[0] : random_fp8(), recipe[1], plain_a, m, k);
    draw_operand(B, recipe[0] ? recipe[0] : random_fp8(), recipe[2], transposed_b, n, k);
    cudaDataType wide = recipe[0] && recipe[0] != FP4 ? recipe[0] : ONE_OF(CUDA_R_16BF, CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F);
    bool narrow_c = narrow && one_in(6), narrow_d = narrow && one_in(2);
    draw_operand(C, narrow_c ? p.x[A].type : wide, narrow_c ? recipe[1] : none, false, n, m);
    draw_operand(D, narrow_d ? p.x[A].type : wide, narrow_d ? recipe[1] : none, false, n, m);
    draw_epilogue();
}

static cublasStatus_t call(void) {
    const operand *x = p.x;
    unsigned char *base = arena.device;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t result;
    int found = 0;
    OK(cublasLtMatmulPreferenceCreate(&preference));
    SET(MatmulPreference, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, workspace_bytes);
#if CUBLAS_VERSION >= 130200
    if (p.grouped) SET(MatmulPreference, preference, CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS, int64_t, x[A].outer[0]);
#endif
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(lt, p.desc, x[A].layout, x[B].layout, x[C].layout, x[D].layout, preference, 1, &result, &found);
    OK(cublasLtMatmulPreferenceDestroy(preference));
    if (status || !found) return status ? status : CUBLAS_STATUS_NOT_SUPPORTED;
    return cublasLtMatmul(lt, p.desc, p.on_device ? base + p.alpha_argument : (void *)p.alpha, base + x[A].argument, x[A].layout, base + x[B].argument, x[B].layout,
                          p.on_device ? base + p.beta_argument : (void *)p.beta, base + x[C].argument, x[C].layout, base + x[D].argument, x[D].layout,
                          &result.algo, workspace, workspace_bytes, stream);
}

/* The size of the nearest FP4. */
static double fp4_size(double x) {
    int i = 0;
    while (i < 7 && x > (fp4_sizes[i] + fp4_sizes[i + 1]) / 2) i++;
    return fp4_sizes[i];
}

static bool rounds_to(cudaDataType type, double got, double want, double slack) {
    if (type != FP4) return near(type, got, want, slack);
    return copysign(fp4_size(fabs(want - slack)), want - slack) <= got && got <= copysign(fp4_size(fabs(want + slack)), want + slack);
}

/* Checks one column of D. The elements must suit the scale that was stored, and that must suit their greatest. */
static void check_column(int batch, int j, const double *x, const double *slack) {
    const operand *d = &p.x[D];
    int m = d->inner[batch], block = block_of(d->mode);
    double largest = d->type == FP4 ? 6 : d->type == CUDA_R_8F_E4M3 ? 448 : 57344;
    for (int i = 0; i < m; i++) {
        double scale = scale_of(arena.after, d, batch, j, i), got = stored(arena.after, d, batch, j, i), amax = 0, most = 0;
        for (int l = i; d->mode != none && i % block == 0 && l < i + block && l < m; l++) amax = fmax(amax, fabs(x[l])), most = fmax(most, slack[l]);
        if (d->mode != none && i % block == 0) {
            bool fits = d->mode == MODE(VEC16_UE4M3) ? near(CUDA_R_8F_E4M3, scale, amax / largest, most / largest)
                                                     : scale * largest >= amax - most && (scale * largest < 2 * (amax + most) || scale == 0x1p-127);
            if (!fits) WRONG("the scale of D(%d, %d, %d) is %g, for a greatest element of %.9g", batch, i, j, scale, amax);
        }
        if (scale != 0 && !rounds_to(d->type, got, x[i] / scale, slack[i] / scale)) WRONG("D(%d, %d, %d) is %.9g, want %.9g ± %.2g", batch, i, j, got, x[i] / scale, slack[i] / scale);
    }
    excuse(d->starts[batch] + bytes_of(d->type, j * d->leading[batch]), bytes_of(d->type, m));
}

static void check(void) {
    /* Hopper's tensor cores keep about 13 bits of a sum of FP8 products. */
    double unit = driver && is_fp8(p.x[A].type) ? 0x1p-11 : 0x1p-19, amax = 0, most = 0, x[512], slack[512];
    for (int batch = 0; batch < p.batches; batch++) {
        int m = p.x[A].outer[batch], n = p.x[B].outer[batch], k = p.x[A].inner[batch];
        double *a = dequantized(&p.x[A], batch), *b = dequantized(&p.x[B], batch), *c = dequantized(&p.x[C], batch);
        for (int j = 0; j < n; j++) {
            for (int i = 0; i < m; i++) {
                double sum = 0, size = 0, old = p.beta[batch] * c[j * m + i], bias = p.bias.batches ? creal(element(&p.bias, CUBLAS_OP_N, batch, i, 0)) : 0;
                for (int l = 0; l < k; l++) sum += a[i * k + l] * b[j * k + l], size += fabs(a[i * k + l] * b[j * k + l]);
                x[i] = fmax(p.alpha[batch] * sum + old + bias, p.relu ? 0 : -INFINITY), slack[i] = unit * (fabs(p.alpha[batch]) * size + fabs(old) + fabs(bias));
                /* The vendor may round to D's type before it adds C or the bias. */
                if (vendor && size_of(p.x[D].type) == 2) slack[i] += ldexp(fabs(p.alpha[batch] * sum) + fabs(old), -fraction_bits(p.x[D].type));
                amax = fmax(amax, fabs(x[i])), most = fmax(most, slack[i]);
                x[i] *= p.scale_d, slack[i] *= p.scale_d;
            }
            check_column(batch, j, x, slack);
        }
        free(a), free(b), free(c);
        if (p.x[D].mode != none) excuse(p.x[D].scales[batch], scale_bytes(&p.x[D], batch));
    }
    if (!p.amax) return;
    double got = load(CUDA_R_32F, arena.after + p.amax, 0);
    if (p.x[A].outer[0] && p.x[B].outer[0] && !near(CUDA_R_32F, got, amax, most)) WRONG("the amax is %.9g, want %.9g", got, amax);
    excuse(p.amax, 4);
}

static cublasStatus_t run(bool *refused) {
    if (!workspace) workspace = new_buffer(CUDA_R_8I, workspace_bytes).device;
    draw();
    cublasStatus_t status = on_arena(call, one_in(p.grouped ? 2 : 4));
    if (!status) check();
    for (int which = A; which <= D; which++) OK(cublasLtMatrixLayoutDestroy(p.x[which].layout));
    OK(cublasLtMatmulDescDestroy(p.desc));
    return status;
}

int main(int argc, char **argv) { return run_cases(argc, argv, run); }
