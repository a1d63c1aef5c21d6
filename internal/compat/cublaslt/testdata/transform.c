/* cublasLtMatrixTransform between all orders, against the definition. */
#include "harness.h"

enum { rows = 37, columns = 45 };

static void run(cudaDataType from, cudaDataType to, cublasLtOrder_t order_a, cublasLtOrder_t order_c, cublasOperation_t op, float beta, bool on_device) {
    int batches = beta != 0 ? 2 : 1;
    shape sa = new_shape(from, order_a, op ? columns : rows, op ? rows : columns, batches, 3);
    shape sb = new_shape(from, CUBLASLT_ORDER_ROW, rows, columns, batches, 0), sc = new_shape(to, order_c, rows, columns, batches, 1);
    buffer a = random_buffer(from, batches * sa.stride, 1), b = random_buffer(from, batches * sb.stride, 1);
    buffer c = upload(new_buffer(to, batches * sc.stride)), factors = new_buffer(CUDA_R_32F, 2);
    store(CUDA_R_32F, factors.host, 0, 3), store(CUDA_R_32F, factors.host, 1, beta), upload(factors);
    const float *f = (float *)(on_device ? factors.device : factors.host);

    cublasLtMatrixTransformDesc_t desc;
    OK(cublasLtMatrixTransformDescCreate(&desc, CUDA_R_32F));
    SET(MatrixTransformDesc, desc, CUBLASLT_MATRIX_TRANSFORM_DESC_TRANSA, int32_t, op);
    SET(MatrixTransformDesc, desc, CUBLASLT_MATRIX_TRANSFORM_DESC_POINTER_MODE, int32_t, on_device);
    cublasStatus_t status = cublasLtMatrixTransform(lt, desc, f, a.device, sa.layout, f + 1, beta != 0 ? b.device : NULL,
                                                    beta != 0 ? sb.layout : NULL, c.device, sc.layout, stream);
    OK(cublasLtMatrixTransformDescDestroy(desc));
    if (vendor && status == CUBLAS_STATUS_NOT_SUPPORTED) {
        printf("order %d to %d is refused\n", order_a, order_c);
        return;
    }
    OK(status);
    download(c);
    for (int e = 0; e < batches * rows * columns; e++) {
        int batch = e / (rows * columns), i = e / columns % rows, j = e % columns;
        double want = 3 * at(a, place(sa, op, batch, i, j)) + beta * at(b, place(sb, CUBLAS_OP_N, batch, i, j));
        double got = at(c, place(sc, CUBLAS_OP_N, batch, i, j));
        if (got != want) {
            FAIL("order %d to %d, op %d: element (%d, %d, %d) is %g, want %g", order_a, order_c, op, batch, i, j, got, want);
            return;
        }
    }
}

int main(int argc, char **argv) {
    start(argc, argv);
    for (int order = CUBLASLT_ORDER_COL; order <= CUBLASLT_ORDER_COL32_2R_4R4; order++) {
        run(CUDA_R_8I, CUDA_R_8I, CUBLASLT_ORDER_COL, order, CUBLAS_OP_N, 0, false);
        run(CUDA_R_8I, CUDA_R_8I, order, CUBLASLT_ORDER_ROW, CUBLAS_OP_N, 0, false);
    }
    run(CUDA_R_32F, CUDA_R_32F, CUBLASLT_ORDER_COL, CUBLASLT_ORDER_COL, CUBLAS_OP_T, -2, false);
    run(CUDA_R_32F, CUDA_R_16F, CUBLASLT_ORDER_ROW, CUBLASLT_ORDER_COL32, CUBLAS_OP_T, 2, true);
    return finish();
}
