/* What the C benchmarks have in common, so that they are timed and placed alike. Those that use MPI
 * include mpi.h first. */
#ifndef RINGSPAN_BENCH_TIMING_H
#define RINGSPAN_BENCH_TIMING_H

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 7, FLOATS_PER_LINE = 16 };

typedef enum { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, OP_COUNT } op_t;
static const char *const op_names[OP_COUNT] = {"allreduce", "reduce_scatter", "allgather",
                                               "alltoall"};

/* Returns OP_COUNT for a name that is not one. */
static inline op_t op_named(const char *name) {
    op_t op = ALLREDUCE;
    while (op < OP_COUNT && strcmp(name, op_names[op]) != 0) op++;
    return op;
}

/* The floats in a vector of `bytes`, or 0 unless that is a number from `least` to INT32_MAX. */
static inline int floats_in(const char *bytes, int least) {
    char *end;
    unsigned long long count = strtoull(bytes, &end, 10) / sizeof(float);
    return *end == '\0' && count >= (unsigned)least && count <= INT32_MAX ? (int)count : 0;
}

static inline float *allocate(size_t count, size_t alignment) {
    size_t padded = (count * sizeof(float) + alignment - 1) / alignment * alignment;
    float *data = aligned_alloc(alignment, padded);
    if (data == NULL) perror("aligned_alloc"), exit(1);
    return data;
}

/* Binds the calling thread to entry `rank` of BENCH_CPUS, a list such as "0,2", if that is set. */
static inline void bind_rank(int rank) {
    const char *entry = getenv("BENCH_CPUS");
    if (entry == NULL) return;
    for (int skipped = 0; skipped < rank; skipped++) {
        entry = strchr(entry, ',');
        if (entry == NULL) fprintf(stderr, "BENCH_CPUS has no entry %d\n", rank), exit(2);
        entry++;
    }
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(atoi(entry), &mask);
    if (sched_setaffinity(0, sizeof mask, &mask) != 0) perror("sched_setaffinity"), exit(1);
}

static inline int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Prints "name bytes microseconds" for the median batch. */
static inline void print_median(const char *name, size_t bytes, double seconds[BATCHES]) {
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    printf("%s %zu %.3f\n", name, bytes, seconds[BATCHES / 2] * 1e6);
    fflush(stdout);
}

#ifdef MPI_VERSION

enum { PAGE = 4096, PROBE_CALLS = 2 };
static const double BATCH_SECONDS = 0.04;

/* A call to time. Both functions are given `context`. */
typedef struct {
    /* Runs before each call, untimed. `index` counts the calls of a batch. */
    void (*write_input)(const void *context, int index);
    void (*call)(const void *context);
    const void *context;
    /* The limit for one batch. */
    int most_calls;
} timed_t;

/* Returns the slowest rank's mean time for a call, in seconds. It is inlined, so that the timed call is direct. */
static inline __attribute__((always_inline)) double time_batch(timed_t timed, int calls) {
    double total = 0, slowest;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < calls; i++) {
        timed.write_input(timed.context, i);
        double start = MPI_Wtime();
        timed.call(timed.context);
        total += MPI_Wtime() - start;
    }
    /* Non-blocking, so that a library preloaded for timing does not carry the figures. */
    MPI_Request request;
    MPI_Iallreduce(&total, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return slowest / calls;
}

/* Times batches of about BATCH_SECONDS each, of a call that has been warmed up. */
static inline __attribute__((always_inline)) void time_batches(timed_t timed, double seconds[BATCHES]) {
    double fitting = BATCH_SECONDS / time_batch(timed, PROBE_CALLS);
    int calls = fitting < timed.most_calls ? 1 + (int)fitting : timed.most_calls;
    for (int i = 0; i < BATCHES; i++) seconds[i] = time_batch(timed, calls);
}

#endif

#endif
