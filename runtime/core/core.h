/* The native core: a thread pool, and a walker over a table of kernel calls. */
#ifndef TILERY_CORE_H
#define TILERY_CORE_H

#include <stdint.h>

/* A kernel is a sequence of parallel loops, its phases, and a task is one iteration of such a loop.
   A call runs the tasks of one phase from `first` up to `last`, on the thread numbered `worker`. If
   `first` is negative it runs none, and writes the phase's task count to `tasks` if there is such a
   phase. A count of TILERY_JUMP ends the step, and takes its jump. */
#define TILERY_JUMP (-(INT64_C(1) << 62))
typedef int (*tilery_kernel)(const int64_t *args, int64_t phase, int64_t first, int64_t last,
                             int64_t worker, int64_t *tasks);

typedef struct tilery_pool tilery_pool;

/* NULL if memory is short. Workers start with the first phase that can use them. */
tilery_pool *tilery_pool_create(int threads);
/* Starts the workers now, unless this process has them. */
void tilery_pool_start(tilery_pool *pool);
void tilery_pool_destroy(tilery_pool *pool);
/* Returns when all tasks are done. One caller at a time; it works too, as worker 0. */
void tilery_pool_run(tilery_pool *pool, tilery_kernel kernel, const int64_t *args, int64_t phase,
                     int64_t tasks);

/* Makes this thread flush denormals to zero, since they slow arithmetic a hundredfold, and round to
   nearest. Returns the floating-point state to restore. */
uint64_t tilery_flush_denormals(void);
void tilery_restore_denormals(uint64_t state);

/* An argument is bases[base] + offset. Base 0 is zero, which makes the offset a plain number.
   With a negative base, it is the number that is stored at bases[-base] + offset. */
typedef struct {
  int64_t base, offset;
} tilery_argument;

/* One kernel call, with `arguments` entries of the table from `first_argument` on. The last of those are
   guards, which the kernel does not read: `only_if` flags that must be set for the step to run, and then
   `unless` flags that must be clear. `jump` is the step that it may branch to, or -1 to fail the run. */
typedef struct {
  tilery_kernel kernel;
  int64_t first_argument, arguments;
  int64_t only_if, unless, jump;
} tilery_step;

typedef struct {
  const tilery_step *steps;
  const tilery_argument *arguments;
  const int64_t *bases;
  int64_t pauses; /* whether a long loop returns now and then, so that it can be stopped */
} tilery_table;

/* Runs from step first until it leaves the range up to last, or pauses. Returns the step to go on from,
   or -1 - n if step n refused the run. If seconds is not NULL, each step's time is added to it. */
int64_t tilery_walk(tilery_pool *pool, const tilery_table *table, int64_t first, int64_t last,
                    double *seconds);

/* Seconds on the monotonic clock. */
double tilery_now(void);

#endif
