/* Runs any exported model on raw input files, and writes its outputs to standard output.

       cc run_model.c -I. ./model.so -o run_model
       ./run_model THREADS x.bin > y.bin

   NumPy's array.tofile writes such a file, and numpy.fromfile reads one. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void require(int holds, const char *what, const char *problem) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", what, problem);
  exit(1);
}

static void *allocated(int64_t bytes) {
  void *memory = malloc((size_t)bytes + 1);
  require(memory != NULL, "malloc", "out of memory");
  return memory;
}

static void *read_exactly(const char *path, int64_t bytes) {
  FILE *file = fopen(path, "rb");
  require(file != NULL, path, "cannot be opened");
  void *data = allocated(bytes);
  require(fread(data, 1, (size_t)bytes + 1, file) == (size_t)bytes, path, "does not have the input's size");
  fclose(file);
  return data;
}

int main(int argc, char **argv) {
  require(argc == 2 + TILERY_INPUTS, "usage", "run_model THREADS FILE_FOR_EACH_INPUT...");
  tilery_session *session;
  int status = tilery_create(atoi(argv[1]), &session);
  require(status == TILERY_OK, "tilery_create", tilery_error(status));

  const void *inputs[TILERY_INPUTS + 1];
  void *outputs[TILERY_OUTPUTS];
  for (int i = 0; i < TILERY_INPUTS; i++) inputs[i] = read_exactly(argv[2 + i], tilery_input_bytes(session, i));
  for (int i = 0; i < TILERY_OUTPUTS; i++) outputs[i] = allocated(tilery_output_bytes(session, i));

  status = tilery_run(session, inputs, outputs);
  require(status == TILERY_OK, "tilery_run", tilery_error(status));

  for (int i = 0; i < TILERY_OUTPUTS; i++) {
    size_t bytes = (size_t)tilery_output_bytes(session, i);
    require(fwrite(outputs[i], 1, bytes, stdout) == bytes, "standard output", "cannot be written");
    free(outputs[i]);
  }
  for (int i = 0; i < TILERY_INPUTS; i++) free((void *)inputs[i]);
  tilery_destroy(session);
  return 0;
}
