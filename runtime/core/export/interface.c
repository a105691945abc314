/* The functions of interface.h, for the model that model.h describes. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop
#include "model.h"

#define MAX_THREADS 1024
#define ALIGNMENT 64
#define HUGE_PAGE (2 << 20)

struct tilery_session {
  tilery_pool *pool;
  char *memory; /* the arena, the variables, and the scratch of threads beyond the plan */
  tilery_argument *arguments;
  /* Three tables of sizes at the end of `bases`: as of the last resize, as a resize is trying them, and
     as the last run found those that depend on data. */
  int64_t *sizes, *proposed, *found;
  const char *refusal;
  atomic_bool busy, stopped;
  int64_t bases[];
};

static int port_count(void) { return model.inputs + model.labels + model.outputs; }

/* The ports that the caller fills, which come first. */
static int fed_count(void) { return model.inputs + model.labels; }

/* Of one table of sizes, with the operation count at its end. */
static size_t sizes_bytes(void) { return (size_t)(model.size_count + 1) * sizeof(int64_t); }

static int64_t bytes_of(const tilery_session *session, int port) {
  int64_t bytes = model.ports[port].item_bytes;
  for (int64_t axis = 0; axis < model.ports[port].rank; axis++)
    bytes *= session->sizes[model.ports[port].first_size + axis];
  return bytes;
}

static char *allocate(size_t bytes) {
  void *memory;
  if (posix_memalign(&memory, bytes >= HUGE_PAGE ? HUGE_PAGE : ALIGNMENT, bytes ? bytes : 1)) return NULL;
#ifdef MADV_HUGEPAGE
  if (bytes >= HUGE_PAGE) madvise(memory, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
#endif
  return memory;
}

const char *tilery_manifest(void) { return model.manifest; }

const char *tilery_error(int status) {
  switch (status) {
    case TILERY_OK: return "success";
    case TILERY_NULL_POINTER: return "a pointer is null";
    case TILERY_BAD_THREADS: return "threads must be from 1 to 1024";
    case TILERY_BAD_INDEX: return "there is no input, output or variable with that index";
    case TILERY_BAD_SHAPE: return "the model does not take these shapes";
    case TILERY_OVERLAP: return "an output overlaps an input or another output";
    case TILERY_BUSY: return "another thread is using the session";
    case TILERY_NO_MEMORY: return "out of memory";
    case TILERY_UNSUPPORTED_CPU: return "this CPU lacks one of the cpu_features in the model's manifest";
    case TILERY_OUT_OF_RANGE: return "an input holds an index that is out of range";
    case TILERY_STOPPED: return "the run was stopped";
    default: return "unknown status";
  }
}

int tilery_create(int threads, tilery_session **out) {
  if (!out) return TILERY_NULL_POINTER;
  *out = NULL;
  if (threads < 1 || threads > MAX_THREADS) return TILERY_BAD_THREADS;
  if (!model_fits_cpu()) return TILERY_UNSUPPORTED_CPU;

  size_t addresses = (size_t)(BASE_PORTS + port_count());
  tilery_session *session = calloc(1, sizeof *session + addresses * sizeof(int64_t) + 3 * sizes_bytes());
  if (!session) return TILERY_NO_MEMORY;
  int64_t extra = threads > model.planned_threads ? threads * model.worker_scratch_bytes : 0;
  session->memory = allocate((size_t)(model.arena_bytes + model.variable_bytes + extra));
  session->arguments = calloc((size_t)model.argument_count + 1, sizeof(tilery_argument));
  session->pool = tilery_pool_create(threads);
  if (!session->memory || !session->arguments || !session->pool) {
    tilery_destroy(session);
    return TILERY_NO_MEMORY;
  }

  char *variables = session->memory + model.arena_bytes;
  memcpy(variables, model.first_variables, (size_t)model.variable_bytes);
  session->bases[BASE_ARENA] = session->bases[BASE_WORKER_SCRATCH] = (int64_t)session->memory;
  session->bases[BASE_WEIGHTS] = (int64_t)model.weights;
  session->bases[BASE_VARIABLES] = (int64_t)variables;
  for (int64_t i = 0; i < model.argument_count; i++) {
    session->arguments[i] = model.arguments[i];
    if (extra && model.arguments[i].base == BASE_WORKER_SCRATCH)
      session->arguments[i].offset = model.arena_bytes + model.variable_bytes;
  }
  session->sizes = session->bases + addresses;
  session->proposed = session->sizes + model.size_count + 1;
  session->found = session->proposed + model.size_count + 1;
  memcpy(session->sizes, model.first_sizes, sizes_bytes());
  memcpy(session->found, session->sizes, sizes_bytes());
  tilery_pool_start(session->pool);
  *out = session;
  return TILERY_OK;
}

void tilery_destroy(tilery_session *session) {
  if (!session) return;
  if (session->pool) tilery_pool_destroy(session->pool);
  free(session->arguments);
  free(session->memory);
  free(session);
}

/* Writes the caller's addresses into the bases, unless one is null or an output overlaps another port. */
static int bind(tilery_session *session, const void *const *inputs, void *const *outputs) {
  int64_t *addresses = session->bases + BASE_PORTS;
  for (int port = 0; port < port_count(); port++) {
    bool is_fed = port < fed_count();
    int64_t start = (int64_t)(is_fed ? inputs[port] : outputs[port - fed_count()]);
    int64_t bytes = bytes_of(session, port);
    if (bytes && !start) return TILERY_NULL_POINTER;
    for (int other = 0; bytes && !is_fed && other < port; other++) {
      int64_t others = bytes_of(session, other);
      if (others && start < addresses[other] + others && addresses[other] < start + bytes)
        return TILERY_OVERLAP;
    }
    addresses[port] = start;
  }
  return TILERY_OK;
}

/* One index of an input, which may have any alignment. A double holds every valid index exactly. */
static double index_at(const model_indices *check, const char *input, int64_t position) {
  union { int64_t int64; int32_t int32; uint8_t uint8; int8_t int8; float float32; } item;
  int64_t bytes = model.ports[check->port].item_bytes;
  memcpy(&item, input + position * bytes, (size_t)bytes);
  switch (check->type) {
    case INDEX_INT64: return (double)item.int64;
    case INDEX_INT32: return item.int32;
    case INDEX_UINT8: return item.uint8;
    case INDEX_INT8: return item.int8;
    default: return __builtin_truncf(item.float32);
  }
}

/* Whether the indices are in range, from `axis` inwards. `outer` is the flat position on the axes before. */
static bool in_range(const tilery_session *session, const model_indices *check, int64_t axis, int64_t outer) {
  const model_port *port = &model.ports[check->port];
  const int64_t *limits = session->sizes + check->first_size, *run = limits + 2 + 3 * axis;
  if (axis == port->rank) {
    double index = index_at(check, (const char *)session->bases[BASE_PORTS + check->port], outer);
    return index >= (double)limits[0] && index <= (double)limits[1];
  }
  int64_t first = outer * session->sizes[port->first_size + axis] + run[0];
  for (int64_t i = 0; i < run[1]; i++)
    if (!in_range(session, check, axis + 1, first + i * run[2])) return false;
  return true;
}

static int check_indices(tilery_session *session) {
  for (const model_indices *check = model.indices; check->refusal; check++)
    if (!in_range(session, check, 0, 0)) {
      session->refusal = check->refusal;
      return TILERY_OUT_OF_RANGE;
    }
  return TILERY_OK;
}

static int walk(tilery_session *session) {
  tilery_table table = {model.steps, session->arguments, session->bases, .pauses = true};
  atomic_store(&session->stopped, false);
  for (int64_t next = 0; next < model.step_count;) {
    if (next && atomic_load(&session->stopped)) return TILERY_STOPPED;
    next = tilery_walk(session->pool, &table, next, model.step_count, NULL);
    if (next < 0) {
      session->refusal = model.refusals[-1 - next];
      return TILERY_BAD_SHAPE;
    }
  }
  model.settle(session->found, session->memory);
  return TILERY_OK;
}

void tilery_stop(tilery_session *session) {
  if (session) atomic_store(&session->stopped, true);
}

int tilery_run(tilery_session *session, const void *const *inputs, void *const *outputs) {
  if (!session || (!inputs && fed_count()) || !outputs) return TILERY_NULL_POINTER;
  if (atomic_exchange(&session->busy, true)) return TILERY_BUSY;
  int status = bind(session, inputs, outputs);
  if (status == TILERY_OK) status = check_indices(session);
  if (status == TILERY_OK) status = walk(session);
  atomic_store(&session->busy, false);
  return status;
}

int tilery_resize(tilery_session *session, const int64_t *const *input_shapes) {
  if (!session || (!input_shapes && model.inputs)) return TILERY_NULL_POINTER;
  for (int input = 0; input < model.inputs; input++)
    if (model.ports[input].rank && !input_shapes[input]) return TILERY_NULL_POINTER;
  if (atomic_exchange(&session->busy, true)) return TILERY_BUSY;
  for (int input = 0; input < model.inputs; input++)
    for (int64_t axis = 0; axis < model.ports[input].rank; axis++)
      session->proposed[model.ports[input].first_size + axis] = input_shapes[input][axis];
  const char *refusal = session->refusal = model.measure(session->proposed);
  if (!refusal) {
    memcpy(session->sizes, session->proposed, sizes_bytes());
    memcpy(session->found, session->proposed, sizes_bytes());
  }
  atomic_store(&session->busy, false);
  return refusal ? TILERY_BAD_SHAPE : TILERY_OK;
}

const char *tilery_refusal(const tilery_session *session) {
  return session && session->refusal ? session->refusal : "";
}

static int shape_of(const tilery_session *session, int port, bool exists, int64_t *shape) {
  if (!session) return TILERY_NULL_POINTER;
  if (!exists) return TILERY_BAD_INDEX;
  if (!shape && model.ports[port].rank) return TILERY_NULL_POINTER;
  for (int64_t axis = 0; axis < model.ports[port].rank; axis++)
    shape[axis] = session->found[model.ports[port].first_size + axis];
  return TILERY_OK;
}

static bool is_input(int input) { return input >= 0 && input < fed_count(); }

static bool is_output(int output) { return output >= 0 && output < model.outputs; }

int tilery_input_shape(const tilery_session *session, int input, int64_t *shape) {
  return shape_of(session, input, is_input(input), shape);
}

int tilery_output_shape(const tilery_session *session, int output, int64_t *shape) {
  return shape_of(session, is_output(output) ? fed_count() + output : 0, is_output(output), shape);
}

int64_t tilery_input_bytes(const tilery_session *session, int input) {
  return session && is_input(input) ? bytes_of(session, input) : -1;
}

int64_t tilery_output_bytes(const tilery_session *session, int output) {
  return session && is_output(output) ? bytes_of(session, fed_count() + output) : -1;
}

int64_t tilery_flops(const tilery_session *session) { return session ? session->sizes[model.size_count] : -1; }

int tilery_variable(tilery_session *session, int index, const char **name, float **values, int64_t *count) {
  if (!session || !name || !values || !count) return TILERY_NULL_POINTER;
  if (index < 0 || index >= model.variable_count) return TILERY_BAD_INDEX;
  *name = model.variables[index].name;
  *values = (float *)(session->memory + model.arena_bytes + model.variables[index].offset);
  *count = model.variables[index].count;
  return TILERY_OK;
}
