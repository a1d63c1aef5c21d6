// Threads that share a handle or have their own, and children that are forked before and after the first call.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client.h"

static void *convolve(void *shared) {
  cudnnHandle_t h = shared;
  if (!shared) OK(cudnnCreate(&h));
  for (int i = 0; i < 200; i++) {
    int width = 2 + i % 5;
    float x[] = {i, 1, 0, 0, 0, 0}, y[5];
    OK(cudnnConvolutionForward(h, &one, tensor(1, 1, 1, width), x, filter(NCHW, 1, 1, 1, 2), FLOATS(1, 10), convolution(CUDNN_CROSS_CORRELATION),
                               1, NULL, 0, &zero, tensor(1, 1, 1, width - 1), y));
    EQUAL(y, i + 10);
  }
  return NULL;
}

static int child_status(int (*run)(void)) {
  int status = -1;
  pid_t child = fork();
  if (child == 0) _exit(run());
  waitpid(child, &status, 0);
  return status;
}

static int works(void) { return convolve(NULL), failures; }
static int is_refused(void) { return cudnnSetStream(handle, NULL) != CUDNN_STATUS_NOT_INITIALIZED; }

int main(void) {
  CHECK(child_status(works) == 0);
  OK(cudnnCreate(&handle));
  pthread_t threads[6];
  for (int i = 0; i < 6; i++) pthread_create(&threads[i], NULL, convolve, i % 2 ? handle : NULL);
  CHECK(child_status(is_refused) == 0);
  for (int i = 0; i < 6; i++) pthread_join(threads[i], NULL);
  return failures != 0;
}
