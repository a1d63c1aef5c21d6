/* The least MIOpen client: it doubles a tensor. Its memory is the host's, so run it with TENSLET_DEVICE=cpu. */
#include <miopen/miopen.h>
#include <stdio.h>

int main(void) {
    miopenHandle_t handle;
    miopenTensorDescriptor_t desc;
    float x[] = {1, 2, 3}, two = 2;
    if (miopenCreate(&handle) || miopenCreateTensorDescriptor(&desc) || miopenSet4dTensorDescriptor(desc, miopenFloat, 1, 1, 1, 3) ||
        miopenScaleTensor(handle, desc, x, &two) || miopenDestroyTensorDescriptor(desc) || miopenDestroy(handle))
        return 1;
    printf("%g %g %g\n", x[0], x[1], x[2]);
    return 0;
}
