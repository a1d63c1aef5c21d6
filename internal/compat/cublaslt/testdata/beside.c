/* With VENDOR defined, a stand-in for the vendor's libcublasLt. Otherwise a
 * program that is linked to it and runs with tenslet's preloaded, and passes
 * descriptors of both kinds, as PyTorch and libcublas do between them. */
#include "harness.h"

#define vendors_answer CUBLAS_STATUS_LICENSE_ERROR
#define vendors_version 42

#ifdef VENDOR
int cublasLtPrivate(void) { return vendors_answer; }
size_t cublasLtGetVersion(void) { return vendors_version; }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *desc, cublasComputeType_t compute, cudaDataType_t scale) { return vendors_answer; }
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *l, cudaDataType t, uint64_t rows, uint64_t columns, int64_t leading) { return vendors_answer; }
cublasStatus_t cublasLtMatmul(cublasLtHandle_t h, cublasLtMatmulDesc_t desc, const void *alpha, const void *a, cublasLtMatrixLayout_t la,
                              const void *b, cublasLtMatrixLayout_t lb, const void *beta, const void *c, cublasLtMatrixLayout_t lc, void *d,
                              cublasLtMatrixLayout_t ld, const cublasLtMatmulAlgo_t *algo, void *workspace, size_t bytes, cudaStream_t s) {
    return bytes == 7 ? vendors_answer : CUBLAS_STATUS_INTERNAL_ERROR;
}
#else
int cublasLtPrivate(void);

int main(void) {
    cublasLtMatmulDescOpaque_t vendors = {{0}};
    cublasLtMatmulDesc_t ours;
    cublasLtMatrixLayout_t l;
    cublasLtHandle_t blas = (cublasLtHandle_t)&vendors;
    float one = 1, zero = 0, x = 3, y = 0;
    CHECK(cublasLtPrivate() == vendors_answer && cublasLtGetVersion() == vendors_version);
    OK(cublasLtMatmulDescCreate(&ours, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    OK(cublasLtMatrixLayoutCreate(&l, CUDA_R_32F, 1, 1, 1));
    EXPECT(vendors_answer, cublasLtMatmul(blas, &vendors, &one, &x, l, &x, l, &zero, &y, l, &y, l, NULL, NULL, 7, NULL));
    OK(cublasLtMatmul(blas, ours, &one, &x, l, &x, l, &zero, &y, l, &y, l, NULL, NULL, 0, NULL));
    CHECK(y == 9);
    return failures != 0;
}
#endif
