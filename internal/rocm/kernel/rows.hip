// Norms and softmax, whose rows each need two reductions, the second of which may use the first. A thread keeps its
// ITEMS vectors in registers, so a row that fits a block is read once. A longer one is split: one kernel REDUCES each
// split, and another reads the row again and APPLIES the result. That one MERGES the splits if they are few, or else a third does.
#define EACH_ELEMENT(item) UNROLL for (int j = 0; j < WIDTH; j++) if (first + item * lanes + lane < TERMS)
#define EACH_ITEM(item) UNROLL for (int item = 0; item < ITEMS; item++)

typedef struct { real partials[2][THREADS]; } Shared;
__shared__ Shared shared;

HELPER real combine(bool maximum, real x, real y) { return maximum ? greatest(x, y) : x + y; }

// Combines the values of the threads whose numbers differ only in some bits. All of those get the same result.
HELPER real reduce(bool maximum, real x, unsigned bits, real *partials) {
    UNROLL for (int bit = 1; bit < 32; bit *= 2) if (bits & bit) x = combine(maximum, x, __shfl_xor(x, bit));
    if (bits < 32) return x;
    partials[threadIdx.x] = x;
    __syncthreads(); // the partial results are written
    unsigned base = threadIdx.x & ~(bits & ~31u);
    x = partials[base];
    UNROLL for (unsigned other = 32; other < THREADS; other += 32) if (!(other & ~bits)) x = combine(maximum, x, partials[base + other]);
    return x;
}

KERNEL(2) {
    // From its lowest bits up, a thread's number is part of its lane, its row, and the rest of its lane.
    const unsigned thread = threadIdx.x, low = (1 << LOW_BITS) - 1, rowMask = (1 << ROW_BITS) - 1, bits = (THREADS - 1) & ~(rowMask << LOW_BITS);
    const int lanes = THREADS >> ROW_BITS, lane = (thread & low) | (thread >> ROW_BITS & ~low);
    WORK_TILE(blockIdx.x) // declares group and split
    const int ownRow = (group << ROW_BITS) + (thread >> LOW_BITS & rowMask), row = ownRow < ROWS ? ownRow : ROWS - 1;
    SET_ROW(row)
    const real shift = MERGES && APPLIES ? PARTIALS(SPLITS)[0] : SHIFT; // a block that applies may overwrite its source
    const int first = split * SPLIT_SIZE;
    real r1 = FIRST_IS_MAXIMUM ? -INF : 0, r2 = 0, count = (real)TERMS * WIDTH;

#if REDUCES || APPLIES
    // Terms past the end load the last one, so that no load waits behind a branch.
#define SET_ITEM(item) const int term = first + item * lanes + lane; SET_TERM(term < TERMS ? term : TERMS - 1)
    real us[ITEMS][WIDTH], vs[ITEMS][WIDTH];
    EACH_ITEM(item) {
        SET_ITEM(item)
        LOAD(us[item], vs[item])
    }
#endif
#if REDUCES
    count = (TERMS - first < SPLIT_SIZE ? TERMS - first : SPLIT_SIZE) * WIDTH;
    EACH_ITEM(item) EACH_ELEMENT(item) r1 = combine(FIRST_IS_MAXIMUM, r1, FIRST(us[item][j], vs[item][j]));
    r1 = reduce(FIRST_IS_MAXIMUM, r1, bits, shared.partials[0]);
    const real centre = CENTRE;
    EACH_ITEM(item) EACH_ELEMENT(item) r2 += SECOND(us[item][j], vs[item][j]);
    r2 = reduce(false, r2, bits, shared.partials[1]);
#elif MERGES
    _Pragma("unroll 4") for (int part = lane; part < SPLITS; part += lanes) r1 = combine(FIRST_IS_MAXIMUM, r1, PARTIALS(part)[0]);
    r1 = reduce(FIRST_IS_MAXIMUM, r1, bits, shared.partials[0]);
    _Pragma("unroll 4") for (int part = lane; part < SPLITS; part += lanes) {
        real own1 = PARTIALS(part)[0], own2 = PARTIALS(part)[1], ownCount = (part + 1 < SPLITS ? SPLIT_SIZE : TERMS - part * SPLIT_SIZE) * WIDTH;
        r2 += MERGED;
    }
    r2 = reduce(false, r2, bits, shared.partials[1]);
#else
    r1 = PARTIALS(SPLITS)[0], r2 = PARTIALS(SPLITS)[1];
#endif

    if (ownRow >= ROWS) return;
#if REDUCES && !APPLIES
    if (lane == 0) PARTIALS(split)[0] = r1, PARTIALS(split)[1] = r2;
    if (lane == 0 && split == 0) PARTIALS(SPLITS)[0] = shift;
#else
    if (REDUCES || MERGES) r1 = CENTRE;
    if (!APPLIES && lane == 0) PARTIALS(SPLITS)[0] = r1, PARTIALS(SPLITS)[1] = r2;
    FINISH_ROW
    if ((REDUCES || MERGES) && lane == 0 && split == 0) { STORE_STATISTICS }
#endif
#if APPLIES
    // A group's results are all computed before any is stored, since a load cannot pass a store.
#define GROUP 4
    UNROLL for (int from = 0; from < ITEMS; from += GROUP) if (first + from * lanes + lane < TERMS) {
        UNROLL for (int item = from; item < from + GROUP; item++) {
            SET_ITEM(item)
            COMPUTE(us[item], vs[item])
        }
        UNROLL for (int item = from; item < from + GROUP; item++) {
            SET_ITEM(item)
            if (term < TERMS) { STORE(us[item]) }
        }
    }
#endif
}
