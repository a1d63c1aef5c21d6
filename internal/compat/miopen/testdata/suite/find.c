#include "harness.h"

typedef struct {
    miopenTensorArgumentId_t id;
    Tensor *t;
} Named;
#define NAMED(...) COUNT(((Named[]){__VA_ARGS__})), (Named[]){__VA_ARGS__}

static miopenProblem_t with(miopenProblem_t problem, int count, const Named *tensors) {
    FOR(i, count) OK(miopenSetProblemTensorDescriptor(problem, tensors[i].id, tensors[i].t->d));
    return problem;
}

static miopenSolution_t best(miopenProblem_t problem) {
    miopenSolution_t solution;
    size_t count;
    OK(miopenFindSolutions(handle, problem, NULL, &solution, &count, 1));
    CHECK(count == 1);
    OK(miopenDestroyProblem(problem));
    return solution;
}

static int run(miopenSolution_t solution, int count, const Named *tensors) {
    miopenTensorArgument_t args[40];
    size_t bytes;
    FOR(i, count) args[i] = (miopenTensorArgument_t){tensors[i].id, i % 2 ? &tensors[i].t->d : NULL, tensors[i].t->p};
    OK(miopenGetSolutionWorkspaceSize(solution, &bytes));
    if (bytes) BAD(miopenRunSolution(handle, solution, count, args, space(bytes), bytes - 1));
    return miopenRunSolution(handle, solution, count, args, space(bytes), bytes);
}

static void solve(miopenProblem_t problem, int count, const Named *tensors) { OK(run(best(with(problem, count, tensors)), count, tensors)); }

#define ON_HOST(value) (&(Tensor){.p = (value)})

static miopenSolution_t saved_and_loaded(miopenSolution_t solution) {
    miopenSolution_t loaded;
    size_t size;
    OK(miopenGetSolutionSize(solution, &size));
    char *blob = malloc(size);
    OK(miopenSaveSolution(solution, blob));
    OK(miopenDestroySolution(solution));
    FOR(i, size) {
        blob[i] ^= 1;
        miopenStatus_t status = miopenLoadSolution(&loaded, blob, size);
        CHECK(status == (i == 24 ? miopenStatusVersionMismatch : miopenStatusBadParm));
        blob[i] ^= 1;
        if (i > 30) i += 37;
    }
    BAD(miopenLoadSolution(&loaded, blob, size - 1));
    BAD(miopenLoadSolution(&loaded, blob, 0));
    OK(miopenLoadSolution(&loaded, blob, size));
    return loaded;
}

TEST(find_convolution) {
    FOR(pass, 3) {
        Tensor *t[] = {F32(2, 4, 6, 5), F32(2, 3, 6, 5), F32(4, 3, 3, 3)}, *y = t[0], *x = t[1], *w = t[2];
        Named tensors[] = {{miopenTensorConvolutionX, x}, {miopenTensorConvolutionW, w}, {miopenTensorConvolutionY, y}};
        miopenProblem_t problem;
        miopenFindOptions_t options;
        miopenSolution_t solutions[4];
        size_t count, previous = 0, bytes;
        OK(miopenCreateConvProblem(&problem, describe(&same_3x3), pass));
        BAD(miopenFindSolutions(handle, problem, NULL, solutions, &count, 4));
        OK(miopenCreateFindOptions(&options));
        OK(miopenSetFindOptionTuning(options, 1));
        OK(miopenSetFindOptionAttachBinaries(options, 1));
        OK(miopenSetFindOptionResultsOrder(options, miopenFindResultsOrderByWorkspaceSize));
        OK(miopenSetFindOptionPreallocatedTensor(options, miopenTensorConvolutionX, x->p));
        if (pass == DATA) OK(miopenSetFindOptionWorkspaceLimit(options, 0));
        if (pass == WEIGHTS) OK(miopenSetFindOptionPreallocatedWorkspace(options, space(1 << 20), 1 << 20));
        OK(miopenFindSolutions(handle, with(problem, 3, tensors), options, solutions, &count, 4));
        OK(miopenDestroyFindOptions(options));
        OK(miopenDestroyProblem(problem));
        CHECK(count >= 1);
        FOR(i, count) {
            uint64_t id, loaded_id;
            float time;
            OK(miopenGetSolutionSolverId(solutions[i], &id));
            miopenSolution_t loaded = saved_and_loaded(solutions[i]);
            OK(miopenGetSolutionSolverId(loaded, &loaded_id));
            OK(miopenGetSolutionTime(loaded, &time));
            OK(miopenGetSolutionWorkspaceSize(loaded, &bytes));
            CHECK(id == loaded_id && time > 0 && bytes >= previous && (pass != DATA || bytes == 0));
            previous = bytes;
            filled(t[pass], NAN);
            BAD(run(loaded, 2, tensors));
            OK(run(loaded, 3, tensors));
            EXPECT(t[pass], convolve(&same_3x3, pass, x, w, y));
        }
    }
}

static int allocations, releases;

static void *allocate(void *context, size_t bytes) {
    allocations += context == &allocations;
    return space(bytes);
}

static void release(void *context, void *memory) { releases += context == &allocations && !hipFree(memory); }

static void *refuse(void *context, size_t bytes) { return NULL; }

TEST(find_uses_the_custom_allocator) {
    miopenProblem_t problem;
    miopenSolution_t solution;
    OK(miopenCreateConvProblem(&problem, describe(&same_3x3), miopenProblemDirectionForward));
    with(problem, NAMED({miopenTensorConvolutionX, F32(1, 2, 3, 7)}, {miopenTensorConvolutionW, F32(5, 2, 3, 3)}, {miopenTensorConvolutionY, F32(1, 5, 3, 7)}));
    OK(miopenSetTuningPolicy(handle, miopenTuningPolicySearchDbUpdate));
    BAD(miopenSetAllocator(handle, allocate, NULL, NULL));
    OK(miopenSetAllocator(handle, refuse, release, NULL));
    RETURNS(miopenStatusAllocFailed, miopenFindSolutions(handle, problem, NULL, &solution, NULL, 1));
    OK(miopenSetAllocator(handle, allocate, release, &allocations));
    best(problem);
    OK(miopenSetAllocator(handle, NULL, NULL, NULL));
    CHECK(allocations >= 3 && releases == allocations);
}

TEST(find_fused_problems) {
    Tensor *x = F32(2, 3, 5, 4), *w = F32(4, 3, 3, 3), *y = filled(F32(2, 4, 5, 4), NAN), *bias = F32(1, 4, 1, 1), *db = BLANK(bias);
    miopenProblem_t problem, next;
    OK(miopenCreateConvProblem(&problem, describe(&same_3x3), miopenProblemDirectionForward));
    with(problem, NAMED({miopenTensorConvolutionX, x}, {miopenTensorConvolutionW, w}));
    OK(miopenCreateBiasProblem(&next, miopenProblemDirectionForward));
    OK(miopenFuseProblems(problem, with(next, NAMED({miopenTensorBias, bias}))));
    OK(miopenDestroyProblem(next));
    OK(miopenCreateActivationProblem(&next, activation(miopenActivationLEAKYRELU, 0.1, 0, 0), miopenProblemDirectionForward));
    OK(miopenFuseProblems(problem, next));
    OK(run(saved_and_loaded(best(problem)),
           NAMED({miopenTensorConvolutionX, x}, {miopenTensorConvolutionW, w}, {miopenTensorBias, bias}, {miopenTensorActivationY, y})));
    EXPECT(y, leaky(plus_bias(convolve(&same_3x3, FORWARD, x, w, y), y, bias), y->count, 0.1));

    y = like(y);
    OK(miopenCreateBiasProblem(&problem, miopenProblemDirectionBackward));
    solve(problem, NAMED({miopenTensorBiasY, y}, {miopenTensorBias, db}));
    EXPECT(db, GRADIENT(bias, dot(plus_bias(doubles(y->count), y, bias), y)));
}

TEST(find_batch_norm) {
    Tensor *x = F32(3, 2, 4, 3), *y = BLANK(x), *dy = like(x), *dx = BLANK(x), *scale = F32(1, 2, 1, 1), *bias = like(scale);
    Tensor *mean = like(scale), *variance = positive(like(scale)), *saved = BLANK(scale), *inv_std = BLANK(scale), *dscale = BLANK(scale);
    double epsilon = 0.02, momentum = 0.5;
    miopenProblem_t problem;
#define COMMON {miopenTensorBatchnormX, x}, {miopenTensorBatchnormScale, scale}, {miopenTensorBatchnormBias, bias}
#define SAVED {miopenTensorBatchnormSavedMean, saved}, {miopenTensorBatchnormSavedVariance, inv_std}
#define TRAINED batch_norm(miopenBNSpatial, x, x->v, scale, bias, NULL, NULL, epsilon)
    OK(miopenCreateBatchnormProblem(&problem, miopenBNSpatial, false, miopenProblemDirectionInference));
    OK(run(best(with(problem, NAMED(COMMON))), NAMED(COMMON, {miopenTensorBatchnormY, y}, {miopenTensorBatchnormEstimatedMean, mean},
                                                     {miopenTensorBatchnormEstimatedVariance, variance}, {miopenScalarBatchnormEpsilon, ON_HOST(&epsilon)})));
    EXPECT(y, batch_norm(miopenBNSpatial, x, x->v, scale, bias, mean, variance, epsilon).y);

    OK(miopenCreateBatchnormProblem(&problem, miopenBNSpatial, true, miopenProblemDirectionForward));
    OK(run(best(with(problem, NAMED(COMMON, SAVED))),
           NAMED(COMMON, SAVED, {miopenTensorBatchnormY, y}, {miopenTensorBatchnormRunningMean, mean}, {miopenTensorBatchnormRunningVariance, variance},
                 {miopenScalarBatchnormEpsilon, ON_HOST(&epsilon)}, {miopenScalarBatchnormExpAvgFactor, ON_HOST(&momentum)})));
    EXPECT(y, TRAINED.y);
    EXPECT(mean, blended(TRAINED.mean, 0.5, 0.5, mean));

    OK(miopenCreateBatchnormProblem(&problem, miopenBNSpatial, false, miopenProblemDirectionBackward));
    solve(problem, NAMED(COMMON, SAVED, {miopenTensorBatchnormDY, dy}, {miopenTensorBatchnormDX, dx}, {miopenTensorBatchnormScaleDiff, dscale}));
    EXPECT(dx, GRADIENT(x, dot(TRAINED.y, dy)));
    EXPECT(dscale, GRADIENT(scale, dot(TRAINED.y, dy)));
}

TEST(find_softmax) {
    Tensor *x = F32(2, 5, 1, 3), *y = BLANK(x), *dy = like(x), *dx = like(x);
    miopenSoftmaxDescriptor_t d;
    miopenSoftmaxAlgorithm_t algorithm;
    miopenSoftmaxMode_t mode;
    miopenProblem_t problem;
    float alpha, beta;
    OK(miopenCreateSoftmaxDescriptor(&d));
    OK(miopenSetSoftmaxDescriptor(d, 1, 0, MIOPEN_SOFTMAX_LOG, MIOPEN_SOFTMAX_MODE_INSTANCE));
    OK(miopenGetSoftmaxDescriptor(d, &alpha, &beta, &algorithm, &mode));
    CHECK(alpha == 1 && beta == 0 && algorithm == MIOPEN_SOFTMAX_LOG && mode == MIOPEN_SOFTMAX_MODE_INSTANCE);
    BAD(miopenCreateSoftmaxProblem(&problem, d, miopenProblemDirectionBackwardWeights));
    OK(miopenCreateSoftmaxProblem(&problem, d, miopenProblemDirectionForward));
    solve(problem, NAMED({miopenTensorSoftmaxX, x}, {miopenTensorSoftmaxY, y}));
    EXPECT(y, softmax(x, mode, true));
    OK(miopenSetSoftmaxDescriptor(d, 2, 1, algorithm, mode));
    OK(miopenCreateSoftmaxProblem(&problem, d, miopenProblemDirectionBackward));
    solve(problem, NAMED({miopenTensorSoftmaxY, y}, {miopenTensorSoftmaxDY, dy}, {miopenTensorSoftmaxDX, dx}));
    EXPECT(dx, blended(GRADIENT(x, dot(softmax(x, mode, true), dy)), 2, 1, dx));
}

enum { heads = 2, steps = 5, depth = 8, rows = heads * steps };

typedef struct { double o[rows * depth], max[rows], inverse[rows]; } Attended;

static Attended attend(const Tensor *q, const Tensor *k, const Tensor *v, const Tensor *bias, double scale, bool causal) {
    Attended a = {{0}};
    FOR(row, rows) {
        int first = row / steps * steps, seen = causal ? row % steps + 1 : steps;
        double scores[steps] = {0}, sum = 0;
        a.max[row] = -INFINITY;
        FOR(j, seen) {
            FOR(d, depth) scores[j] += scale * q->v[row * depth + d] * k->v[(first + j) * depth + d];
            a.max[row] = fmax(a.max[row], scores[j] += bias->v[row * steps + j]);
        }
        FOR(j, seen) sum += exp(scores[j] - a.max[row]);
        a.inverse[row] = 1 / sum;
        FOR(j, seen) FOR(d, depth) a.o[row * depth + d] += exp(scores[j] - a.max[row]) / sum * v->v[(first + j) * depth + d];
    }
    return a;
}

static double *greatest(const double *values, int count, double factor) {
    double *most = doubles(1);
    FOR(i, count) *most = fmax(*most, fabs(values[i]) * factor);
    return most;
}

#define SINGLE(value) filled(F32(1, 1, 1, 1), value)

TEST(find_attention) {
    miopenMhaDescriptor_t d;
    miopenProblem_t problem;
    miopenMhaMask_t mask = miopenMhaMaskCausal;
    float scale;
    OK(miopenCreateMhaDescriptor(&d));
    OK(miopenSetMhaDescriptor(d, 0.25));
    OK(miopenGetMhaDescriptor(d, &scale));
    CHECK(scale == 0.25);
    Tensor *q = F32(1, heads, steps, depth), *k = like(q), *v = like(q), *o = BLANK(q), *bias = F32(1, heads, steps, steps);
    Tensor *max = F32(1, heads, steps, 1), *inverse = like(max), *amax_o = SINGLE(NAN), *amax_s = SINGLE(NAN), *counter = filled(tensor(miopenInt64, PACKED, DIMS(1)), 3);
#define SHARED                                                                                                                    \
    {miopenTensorMhaQ, q}, {miopenTensorMhaK, k}, {miopenTensorMhaV, v}, {miopenTensorMhaO, o}, {miopenTensorMhaBias, bias},      \
    {miopenTensorMhaM, max}, {miopenTensorMhaZInv, inverse}, {miopenTensorMhaDescaleQ, SINGLE(2)}, {miopenTensorMhaScaleS, SINGLE(8)}, \
    {miopenTensorMhaDropoutProbability, SINGLE(0)}, {miopenTensorMhaDropoutSeed, counter}, {miopenTensorMhaDropoutOffset, counter}
#define FORWARD_ONLY {miopenTensorMhaDescaleS, SINGLE(0.25)}, {miopenTensorMhaScaleO, SINGLE(3)}, {miopenTensorMhaAmaxO, amax_o}, {miopenTensorMhaAmaxS, amax_s}
    OK(miopenCreateMhaProblem(&problem, d, miopenProblemDirectionForward));
    OK(run(best(with(problem, NAMED(SHARED, FORWARD_ONLY))), NAMED(SHARED, FORWARD_ONLY, {miopenTensorMhaMask, ON_HOST(&mask)})));
    Attended want = attend(q, k, v, bias, 0.5, true);
    EXPECT(o, blended(want.o, 6, 0, o));
    EXPECT(max, want.max);
    EXPECT(inverse, want.inverse);
    EXPECT(amax_o, greatest(want.o, o->count, 2));
    EXPECT(amax_s, greatest(want.inverse, rows, 1));

    Tensor *dout = like(q), *dq = BLANK(q), *dk = BLANK(q), *dv = BLANK(q), *amax_dk = SINGLE(NAN);
#define BACKWARD_ONLY                                                                                                                  \
    {miopenTensorMhaDO, dout}, {miopenTensorMhaDQ, dq}, {miopenTensorMhaDK, dk}, {miopenTensorMhaDV, dv}, {miopenTensorMhaAmaxDK, amax_dk}, \
    {miopenTensorMhaDescaleS, SINGLE(0.125)}, {miopenTensorMhaDescaleO, SINGLE(1.0 / 6)}, {miopenTensorMhaScaleDK, SINGLE(4)}
    OK(miopenCreateMhaProblem(&problem, d, miopenProblemDirectionBackward));
    OK(run(best(with(problem, NAMED(SHARED, BACKWARD_ONLY))), NAMED(SHARED, BACKWARD_ONLY, {miopenTensorMhaMask, ON_HOST(&mask)})));
#define LOSS (want = attend(q, k, v, bias, 0.5, true), dot(want.o, dout))
    /* The gradient is that of the descaled Q. */
    EXPECT(dq, blended(GRADIENT(q, LOSS), 0.5, 0, dq));
    EXPECT(dk, blended(GRADIENT(k, LOSS), 4, 0, dk));
    EXPECT(dv, GRADIENT(v, LOSS));
    EXPECT(amax_dk, greatest(GRADIENT(k, LOSS), k->count, 1));
}

TEST(find_attention_in_8_bits) {
    miopenMhaDescriptor_t d;
    miopenProblem_t problem;
    OK(miopenCreateMhaDescriptor(&d));
    OK(miopenSetMhaDescriptor(d, 0.5));
    Tensor *q = tensor(miopenFloat8_fnuz, PACKED, DIMS(1, heads, steps, depth)), *k = like(q), *v = like(q), *o = like(q);
    OK(miopenCreateMhaProblem(&problem, d, miopenProblemDirectionForward));
    solve(problem, NAMED({miopenTensorMhaQ, q}, {miopenTensorMhaK, k}, {miopenTensorMhaV, v}, {miopenTensorMhaO, o}, {miopenTensorMhaScaleO, SINGLE(16)}));
    Attended want = attend(q, k, v, filled(F32(rows, steps), 0), 0.5, false);
    EXPECT(o, blended(want.o, 16, 0, o));
}
