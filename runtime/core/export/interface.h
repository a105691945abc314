/* The interface of a model that Tilery exported. The library needs only libc, libm and pthread.

   Arrays are contiguous, in the graph's own layout, and may have any alignment. A session serves one
   call at a time. Any number of sessions run at once, and they share the weights. */
#ifndef TILERY_MODEL_INTERFACE_H
#define TILERY_MODEL_INTERFACE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* PORTS */

enum {
  TILERY_OK = 0,
  TILERY_NULL_POINTER = 1,
  TILERY_BAD_THREADS = 2,
  TILERY_BAD_INDEX = 3,
  TILERY_BAD_SHAPE = 4,
  TILERY_OVERLAP = 5,
  TILERY_BUSY = 6,
  TILERY_NO_MEMORY = 7,
  TILERY_UNSUPPORTED_CPU = 8,
  TILERY_OUT_OF_RANGE = 9,
  TILERY_STOPPED = 10
};

typedef struct tilery_session tilery_session;

/* JSON: the format version, inputs and outputs in order, arena bytes and CPU features needed. */
const char *tilery_manifest(void);
/* What a status means. */
const char *tilery_error(int status);

/* Takes all the memory and threads that the session will use. threads is from 1 to 1024. */
int tilery_create(int threads, tilery_session **out);
/* NULL is allowed. */
void tilery_destroy(tilery_session *session);

/* Takes one pointer for each input and each output. Inputs are never written. If one holds an index
   that a gather does not take, nothing runs. */
int tilery_run(tilery_session *session, const void *const *inputs, void *const *outputs);
/* From any thread or a signal handler: a run that is in a loop of the model soon returns TILERY_STOPPED. */
void tilery_stop(tilery_session *session);

/* Takes each input's whole shape, in which only open sizes may change. The entries of labels are not
   read. If it fails, the session keeps its shapes. */
int tilery_resize(tilery_session *session, const int64_t *const *input_shapes);
/* Why a resize or a run last returned TILERY_BAD_SHAPE or TILERY_OUT_OF_RANGE, or "". */
const char *tilery_refusal(const tilery_session *session);

/* Write one size for each axis, as of the last resize. An output's size that depends on data is at its
   bound until a run, and then is what the last run found. Its bytes are always those of the bound. */
int tilery_input_shape(const tilery_session *session, int input, int64_t *shape);
int tilery_output_shape(const tilery_session *session, int output, int64_t *shape);
/* These three give -1 for a bad argument. */
int64_t tilery_input_bytes(const tilery_session *session, int input);
int64_t tilery_output_bytes(const tilery_session *session, int output);
/* The operations in one run, by the plain algorithms. */
int64_t tilery_flops(const tilery_session *session);

/* A training session's own parameters, optimizer state and learning rate, to read or write between
   runs. Count index up from 0 until the status is TILERY_BAD_INDEX. */
int tilery_variable(tilery_session *session, int index, const char **name, float **values, int64_t *count);

#ifdef __cplusplus
}
#endif

#endif
