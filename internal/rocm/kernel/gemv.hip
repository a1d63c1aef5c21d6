// A product in which one operand, THIN, has at most THIN_ROWS rows, so that reading the other, WIDE, takes the time.
// Operands go straight to registers. A block's threads are a grid of THREADS_ROW × THREADS_K over WIDE,
// with neighbours along its faster dimension, and each load is WIDTH_ROW × WIDTH_K elements.
#define THREADS_K (THREADS / THREADS_ROW)
#define WIDE_ROWS (THREADS_ROW * WIDTH_ROW)
#define IN_FLIGHT 4

// A column of padding keeps the threads that add partial sums off each other's banks.
typedef struct { Accumulator sums[THIN_ROWS * WIDE_ROWS][THREADS_K + 1]; } Shared;
__shared__ Shared shared;

KERNEL(2) {
    const unsigned thread = threadIdx.x;
    WORK_TILE(blockIdx.x) // declares tileM, tileN, split and batch
    SET_BATCH(batch)      // declares sizeK, and what the terms need
    const int firstRow = (tileM + tileN) * WIDE_ROWS, firstK = split * SPLIT_SIZE;
    const unsigned endK = sizeK - firstK < SPLIT_SIZE ? sizeK : firstK + SPLIT_SIZE;
    const int threadRow = K_MAJOR ? thread / THREADS_K : thread % THREADS_ROW, threadK = K_MAJOR ? thread % THREADS_K : thread / THREADS_ROW;

    // Rows past the end repeat the last ones, and their results are dropped.
    const int row = firstRow + threadRow * WIDTH_ROW, wideSize = THIN_IS_M ? SIZE_N : SIZE_M, thinSize = THIN_IS_M ? SIZE_M : SIZE_N;
    Terms wideRow, thinRows[THIN_ROWS];
    { WIDE_ROW_TERMS(wideRow, row < wideSize ? row : wideSize - WIDTH_ROW) }
    UNROLL for (int r = 0; r < THIN_ROWS; r++) { THIN_ROW_TERMS(thinRows[r], r < thinSize ? r : thinSize - 1) }

    Accumulator sums[THIN_ROWS][WIDTH_ROW] = {{0}};
    for (unsigned k = firstK + threadK * WIDTH_K; k < endK; k += IN_FLIGHT * THREADS_K * WIDTH_K) {
        WIDE_VECTOR wide[IN_FLIGHT], wideZero = {{0}};
        THIN_VECTOR thin[IN_FLIGHT][THIN_ROWS], thinZero = {{0}};
        UNROLL for (int q = 0; q < IN_FLIGHT; q++) {
            const unsigned at = k + q * THREADS_K * WIDTH_K;
            Terms terms;
            { WIDE_K_TERMS(terms, at) }
            wide[q] = wideZero;
            if ((at < endK) & WIDE_INSIDE(wideRow, terms)) wide[q] = WIDE_AT(wideRow.offset[0] + terms.offset[0]);
            { THIN_K_TERMS(terms, at) }
            UNROLL for (int r = 0; r < THIN_ROWS; r++) {
                thin[q][r] = thinZero;
                if ((at < endK) & THIN_INSIDE(thinRows[r], terms)) thin[q][r] = THIN_AT(thinRows[r].offset[0] + terms.offset[0]);
            }
        }
        UNROLL for (int q = 0; q < IN_FLIGHT; q++) UNROLL for (int r = 0; r < THIN_ROWS; r++) UNROLL for (int j = 0; j < WIDTH_ROW * WIDTH_K; j++)
            sums[r][j % WIDTH_ROW] += (Accumulator)THIN_GET(thin[q][r], j % WIDTH_K) * (Accumulator)WIDE_GET(wide[q], j);
    }

    UNROLL for (int r = 0; r < THIN_ROWS; r++) UNROLL for (int j = 0; j < WIDTH_ROW; j++)
        shared.sums[r * WIDE_ROWS + threadRow * WIDTH_ROW + j][threadK] = sums[r][j];
    __syncthreads(); // the partial sums are written
    const int ownThin = thread / WIDE_ROWS, ownWide = firstRow + thread % WIDE_ROWS;
    if (ownThin >= thinSize || ownWide >= wideSize) return;
    Accumulator total[1] = {0};
    UNROLL for (int part = 0; part < THREADS_K; part++) total[0] += shared.sums[thread][part];
    const int m = THIN_IS_M ? ownThin : ownWide, n = THIN_IS_M ? ownWide : ownThin;
    Terms columns[1];
    { OUT_COLUMN_TERMS(columns[0], n) }
    STORE(m, n, columns, total)
}
