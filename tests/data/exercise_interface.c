/* Exercises the C interface of `small_graph`, exported with open sizes up to (2, 3, 24, 24). */
#include <assert.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define MOST (2 * 3 * 24 * 24 * sizeof(float))

static _Alignas(64) char input[MOST], expected[MOST];

static int resize(tilery_session *session, int64_t batch, int64_t channels, int64_t height, int64_t width) {
  const int64_t shape[] = {batch, channels, height, width}, *shapes[] = {shape};
  return tilery_resize(session, shapes);
}

static int run(tilery_session *session, const void *from, void *to) { return tilery_run(session, &from, &to); }

static void *repeat_on_own_session(void *threads) {
  tilery_session *session;
  assert(tilery_create((int)(intptr_t)threads, &session) == TILERY_OK);
  char *output = malloc(MOST + 1), *shifted = malloc(MOST + 3);
  memcpy(shifted + 3, input, MOST);
  for (int turn = 0; turn < 20; turn++) {
    assert(resize(session, 1, 3, 1 + turn, 5) == TILERY_OK && run(session, input, output) == TILERY_OK);
    assert(resize(session, 2, 3, 24, 24) == TILERY_OK && run(session, shifted + 3, output + 1) == TILERY_OK);
    assert(!memcmp(output + 1, expected, MOST));
  }
  tilery_destroy(session);
  free(output);
  free(shifted);
  return NULL;
}

static void *repeat_on_shared_session(void *session) {
  char *output = malloc(MOST);
  for (int turn = 0; turn < 50; turn++) {
    int status = run(session, input, output);
    assert(status == TILERY_BUSY || (status == TILERY_OK && !memcmp(output, expected, MOST)));
  }
  free(output);
  return NULL;
}

static void check_errors(tilery_session *session) {
  tilery_session *other = session;
  assert(tilery_create(0, &other) == TILERY_BAD_THREADS && !other);
  assert(tilery_create(-1, &other) == TILERY_BAD_THREADS && tilery_create(1025, &other) == TILERY_BAD_THREADS);
  assert(tilery_create(1, NULL) == TILERY_NULL_POINTER);
  tilery_destroy(NULL);

  void *output = expected;
  const void *given = input;
  assert(run(NULL, input, expected) == TILERY_NULL_POINTER);
  assert(run(session, NULL, expected) == TILERY_NULL_POINTER && run(session, input, NULL) == TILERY_NULL_POINTER);
  assert(tilery_run(session, NULL, &output) == TILERY_NULL_POINTER);
  assert(tilery_run(session, &given, NULL) == TILERY_NULL_POINTER);
  assert(run(session, input, input + 4) == TILERY_OVERLAP);

  const int64_t *none[] = {NULL};
  assert(tilery_resize(session, NULL) == TILERY_NULL_POINTER && tilery_resize(session, none) == TILERY_NULL_POINTER);
  assert(resize(NULL, 1, 3, 8, 8) == TILERY_NULL_POINTER);
  assert(resize(session, 1, 4, 8, 8) == TILERY_BAD_SHAPE && resize(session, -1, 3, 8, 8) == TILERY_BAD_SHAPE);
  assert(resize(session, 1, 3, INT64_MAX, 8) == TILERY_BAD_SHAPE && strstr(tilery_refusal(session), "at most 24"));
  assert(resize(session, 1, 3, 0, 8) == TILERY_BAD_SHAPE && strstr(tilery_refusal(session), "'c1'"));

  int64_t shape[TILERY_MAX_RANK], count;
  assert(tilery_output_shape(session, 0, shape) == TILERY_OK && shape[0] == 2 && shape[3] == 24);
  assert(tilery_output_shape(session, 1, shape) == TILERY_BAD_INDEX);
  assert(tilery_input_shape(session, -1, shape) == TILERY_BAD_INDEX);
  assert(tilery_output_shape(session, 0, NULL) == TILERY_NULL_POINTER);
  assert(tilery_output_shape(NULL, 0, shape) == TILERY_NULL_POINTER);
  assert(tilery_output_bytes(session, 0) == MOST && tilery_input_bytes(session, 1) == -1);
  const char *name;
  float *values;
  assert(tilery_variable(session, 0, &name, &values, &count) == TILERY_BAD_INDEX);
  for (int status = -1; status < 20; status++) assert(*tilery_error(status));
}

int main(void) {
  for (size_t i = 0; i < MOST / sizeof(float); i++) ((float *)input)[i] = (float)(i % 17) / 8;
  tilery_session *session;
  assert(tilery_create(2, &session) == TILERY_OK && resize(session, 2, 3, 24, 24) == TILERY_OK);
  check_errors(session);
  assert(run(session, input, expected) == TILERY_OK);

  pthread_t threads[5];
  for (intptr_t i = 0; i < 3; i++) pthread_create(&threads[i], NULL, repeat_on_own_session, (void *)(1 + 2 * i));
  for (int i = 3; i < 5; i++) pthread_create(&threads[i], NULL, repeat_on_shared_session, session);
  for (int i = 0; i < 5; i++) pthread_join(threads[i], NULL);
  tilery_destroy(session);
  return fwrite(expected, MOST, 1, stdout) != 1;
}
