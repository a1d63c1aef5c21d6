/* Prints the major versions of the two libraries whose headers are NVIDIA's. */
#include <stdio.h>

size_t cudnnGetVersion(void), cublasLtGetVersion(void);

int main(void) { return printf("%zu %zu\n", cudnnGetVersion() / 10000, cublasLtGetVersion() / 10000) < 0; }
