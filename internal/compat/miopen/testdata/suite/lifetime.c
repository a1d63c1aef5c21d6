/* A client that makes and frees a workspace for every call, on a stream that does not block. */
#include "harness.h"

typedef struct {
    hipStream_t stream;
    int allocations, releases, early_releases;
} Ledger;

static void *allocate(void *context, size_t bytes) {
    ((Ledger *)context)->allocations++;
    return space(bytes);
}

static void release(void *context, void *memory) {
    Ledger *ledger = context;
    ledger->early_releases += hipStreamQuery(ledger->stream) != hipSuccess;
    ledger->releases += !hipFree(memory);
}

/* Rounding x to another type first takes a workspace on every device. */
static Tensor *rounded(Tensor *x) {
    OK(miopenSetTensorCastType(x->d, miopenHalf));
    return x;
}

TEST(lifetime_repeats_allocate_nothing) {
    Ledger ledger = {0};
    Tensor *x = rounded(F32(1, 2, 4, 9)), *w = F32(3, 2, 3, 3), *y = filled(F32(1, 3, 4, 9), NAN);
    miopenConvolutionDescriptor_t d = describe(&same_3x3);
    miopenProblem_t problem;
    OK(miopenCreateConvProblem(&problem, d, miopenProblemDirectionForward));
    FOR(i, 3) OK(miopenSetProblemTensorDescriptor(problem, miopenTensorConvolutionX + i, (Tensor *[]){x, w, y}[i]->d));
    OK(miopenSetAllocator(handle, allocate, release, &ledger));
    int after_first = 0;
    FOR(i, 1000) {
        miopenConvAlgoPerf_t best;
        miopenSolution_t solution;
        int found;
        size_t bytes;
        OK(miopenConvolutionForwardGetWorkSpaceSize(handle, w->d, x->d, d, y->d, &bytes));
        void *workspace = space(bytes);
        OK(miopenFindConvolutionForwardAlgorithm(handle, DP(x), DP(w), d, DP(y), 1, &found, &best, workspace, bytes, false));
        OK(miopenConvolutionForward(handle, &one, DP(x), DP(w), d, best.fwd_algo, &zero, DP(y), workspace, bytes));
        OK(hipFree(workspace));
        OK(miopenFindSolutions(handle, problem, NULL, &solution, NULL, 1));
        OK(miopenDestroySolution(solution));
        if (i == 0) after_first = ledger.allocations;
    }
    OK(miopenSetAllocator(handle, NULL, NULL, NULL));
    CHECK(ledger.allocations == after_first && ledger.releases == after_first);
    EXPECT(y, convolve(&same_3x3, FORWARD, x, w, y));
}

/* Keeps a GPU's stream busy for milliseconds. */
static void delay(hipStream_t stream) {
    enum { bytes = 1 << 26 };
    static void *memory;
    char name[8];
    if (!memory) memory = space(bytes);
    OK(hipDeviceGetName(name, sizeof name, 0));
    FOR(i, strcmp(name, "NVIDIA ") ? 0 : 400) OK(hipMemsetAsync(memory, i, bytes, stream));
}

TEST(lifetime_workspaces_outlive_their_work) {
    Ledger ledger = {0};
    miopenHandle_t own;
    OK(hipStreamCreateWithFlags(&ledger.stream, hipStreamNonBlocking));
    OK(miopenCreateWithStream(&own, ledger.stream));

    /* The caller's is freed as soon as the call returns; the second round has nothing to compile. */
    Tensor *x = rounded(F32(2, 3, 6, 7)), *w = F32(4, 3, 3, 3), *y = F32(2, 4, 6, 7);
    miopenConvolutionDescriptor_t d = describe(&same_3x3);
    miopenConvSolution_t solution;
    size_t count;
    OK(miopenConvolutionForwardGetSolution(own, w->d, x->d, d, y->d, 1, &count, &solution));
    CHECK(solution.workspace_size > 0);
    FOR(round, 2) {
        void *workspace = space(solution.workspace_size);
        filled(y, NAN);
        delay(ledger.stream);
        OK(miopenConvolutionForwardImmediate(own, DP(w), DP(x), d, DP(y), workspace, solution.workspace_size, solution.solution_id));
        OK(hipFree(workspace));
        OK(hipStreamQuery(ledger.stream));
        EXPECT_WITHIN(y, convolve(&same_3x3, FORWARD, x, w, y), 1e-5);
    }

    /* The library's own is released when it is outgrown, and with its handle. */
    Tensor *logits[] = {F32(4, 100, 1, 1), F32(4, 1000, 1, 1)}, *sums[] = {like(logits[0]), like(logits[1])};
    OK(miopenSetAllocator(own, allocate, release, &ledger));
    FOR(i, 2) {
        delay(ledger.stream);
        OK(miopenSoftmaxForward(own, &one, DP(logits[i]), &one, DP(sums[i])));
    }
    delay(ledger.stream);
    OK(miopenDestroy(own));
    CHECK(ledger.allocations == 2 && ledger.releases == 2 && ledger.early_releases == 0);
    FOR(i, 2) EXPECT(sums[i], blended(softmax(logits[i], MIOPEN_SOFTMAX_MODE_INSTANCE, false), 1, 1, sums[i]));
    OK(hipStreamDestroy(ledger.stream));
}
