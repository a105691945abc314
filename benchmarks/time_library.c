/* Times ./model.so on x.bin, from dlopen on, and writes y.bin. Its argument is the number of steady runs. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
  double start = now();
  void *library = dlopen("./model.so", RTLD_NOW);
  tilery_session *session;
  if (argc != 2 || !library || CALL(tilery_create)(1, &session)) return 1;
  size_t in = (size_t)CALL(tilery_input_bytes)(session, 0), out = (size_t)CALL(tilery_output_bytes)(session, 0);
  void *x = malloc(in), *y = malloc(out);
  const void *inputs[] = {x};
  if (fread(x, in, 1, fopen("x.bin", "rb")) != 1 || CALL(tilery_run)(session, inputs, &y)) return 1;
  printf("{\"first\": %f, \"runs\": [", now() - start);
  for (int run = 0; run < atoi(argv[1]); run++) {
    start = now();
    CALL(tilery_run)(session, inputs, &y);
    printf("%s%f", run ? ", " : "", now() - start);
  }
  printf("]}\n");
  return fwrite(y, out, 1, fopen("y.bin", "wb")) != 1;
}
