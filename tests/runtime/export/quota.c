/* Prints the number of threads that a kernel uses, on 64 cores, with the files under ROOT in place
   of /proc and /sys. It is linked with --wrap for both functions. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

FILE *__real_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode) {
  char moved[8192];
  snprintf(moved, sizeof moved, "%s%s", getenv("ROOT"), path);
  return __real_fopen(moved, mode);
}

int __wrap_sched_getaffinity(int process, size_t size, void *mask) {
  (void)process, (void)size;
  memset(mask, 0xff, 8);
  return 0;
}

int main(void) {
  float x[128];
  int64_t size = 128;
  TensorIRArray a = {x, TENSORIR_FLOAT32, 1, &size, 0};
  int status = kernel_main(&a, 0), threads = -2;
  for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
  printf("%d", threads);
  return status;
}
