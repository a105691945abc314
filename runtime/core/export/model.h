/* The description of a model, which an export generates as C and interface.c runs. */
#ifndef TILERY_MODEL_H
#define TILERY_MODEL_H

#include <stdbool.h>

#include "../core.h"

/* The table's bases. After these come one address for each port, and then every port's sizes. */
enum { BASE_ZERO, BASE_ARENA, BASE_WORKER_SCRATCH, BASE_WEIGHTS, BASE_VARIABLES, BASE_PORTS };

/* A port is an input or an output. Its shape starts at first_size among the sizes. */
typedef struct {
  int64_t first_size, rank, item_bytes;
} model_port;

/* An input that holds indices. From first_size on, the sizes give the lowest and the highest that are
   allowed, and then for each axis the first position, the count and the step of those that are read. */
typedef struct {
  int64_t port, first_size;
  enum { INDEX_INT64, INDEX_INT32, INDEX_UINT8, INDEX_INT8, INDEX_FLOAT32 } type;
  const char *refusal;
} model_indices;

typedef struct {
  const char *name;
  int64_t offset, count;
} model_array;

/* On x86-64, a bit of a register that CPUID fills. On aarch64, a bit of AT_HWCAP (word 0) or AT_HWCAP2,
   or on macOS a sysctl, which is empty for what every Apple CPU has. */
typedef struct {
  const char *name;
  uint32_t leaf, subleaf, word, bit;
  const char *sysctl;
} model_feature;

typedef struct {
  const tilery_step *steps;
  const tilery_argument *arguments;
  int64_t step_count, argument_count;
  const model_port *ports; /* inputs, then labels, then outputs */
  int inputs, labels, outputs;
  const int64_t *first_sizes; /* and after the sizes, the operation count */
  int64_t size_count;
  /* Fills in the sizes that follow from the inputs'. Returns why those are refused, or NULL. */
  const char *(*measure)(int64_t *sizes);
  /* After a run, writes the outputs' sizes that depend on data. */
  void (*settle)(int64_t *sizes, const char *arena);
  const char *const *refusals; /* for each step, the message if it fails the run */
  int64_t arena_bytes;
  /* The arena has room for the scratch of this many threads. */
  int64_t planned_threads, worker_scratch_bytes;
  const char *manifest, *weights;
  const char *first_variables; /* the variables' initial values */
  const model_array *variables;
  int64_t variable_count, variable_bytes;
  const model_indices *indices;  /* ends with an entry whose refusal is NULL */
  const model_feature *features; /* ends with an entry whose name is NULL */
} model_description;

extern const model_description model;

bool model_fits_cpu(void);

/* Floor division, as in Python. Only the sizes of an empty tensor divide by zero. */
static inline int64_t quotient(int64_t a, int64_t b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

#endif
