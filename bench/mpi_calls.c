/* Times the kinds of MPI call that mpi_baseline.c leaves out.
 *
 *   mpiexec -n RANKS mpi_calls [CASE...]
 *
 * Each case gives a line "case bytes microseconds": the median, over 7 batches of about 0.04 s, of the
 * slowest rank's mean time. The bytes are those of one rank's message. The input is written before each
 * call, untimed. Results are not checked here; the preload's tests do that.
 */
#define _GNU_SOURCE
#include <mpi.h>

#include "timing.h"

#define WORLD MPI_COMM_WORLD
enum { MOST_RANKS = 64, LINE = 64 };
static int rank, ranks;
static char *in, *out;
static MPI_Op own_sum;

static void broadcast(int bytes) { MPI_Bcast(in, bytes, MPI_BYTE, 0, WORLD); }
static void reduce(int bytes) { MPI_Reduce(in, out, bytes / 4, MPI_INT, MPI_SUM, 0, WORLD); }
static void gather(int bytes) { MPI_Gather(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, 0, WORLD); }
static void scatter(int bytes) { MPI_Scatter(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, 0, WORLD); }
static void minloc(int bytes) { MPI_Allreduce(in, out, bytes / 16, MPI_DOUBLE_INT, MPI_MINLOC, WORLD); }
static void own_op(int bytes) { MPI_Allreduce(in, out, bytes / 4, MPI_INT, own_sum, WORLD); }
static void own_reduce(int bytes) { MPI_Reduce(in, out, bytes / 4, MPI_INT, own_sum, 0, WORLD); }

static void own_reduce_scatter(int bytes) {
    MPI_Reduce_scatter_block(in, out, bytes / 4, MPI_INT, own_sum, WORLD);
}

static void reduce_scatter_in_place(int bytes) {
    MPI_Reduce_scatter_block(MPI_IN_PLACE, in, bytes / 4, MPI_INT, MPI_BXOR, WORLD);
}

static void add(void *lower, void *higher, int *count, MPI_Datatype *type) {
    (void)type;
    for (int at = 0, end = *count; at < end; at++) ((int *)higher)[at] += ((int *)lower)[at];
}

static void with_gaps(int bytes, int gathers) {
    int counts[MOST_RANKS], starts[MOST_RANKS];
    for (int peer = 0; peer < ranks; peer++) counts[peer] = bytes, starts[peer] = peer * (bytes + LINE);
    if (gathers) MPI_Allgatherv(in, bytes, MPI_BYTE, out, counts, starts, MPI_BYTE, WORLD);
    else MPI_Alltoallv(in, counts, starts, MPI_BYTE, out, counts, starts, MPI_BYTE, WORLD);
}

static void alltoallv_with_gaps(int bytes) { with_gaps(bytes, 0); }
static void allgatherv_with_gaps(int bytes) { with_gaps(bytes, 1); }

/* The whole life of a communicator. */
static void live(int calls, int bytes) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    while (calls--) MPI_Allreduce(in, out, bytes / 4, MPI_INT, MPI_SUM, copy);
    MPI_Comm_free(&copy);
}

/* The last two end just after the preload has started a group, which is its worst case. */
static void life_of_1_call(int bytes) { live(1, bytes); }
static void life_of_8_calls(int bytes) { live(8, bytes); }
static void life_of_32768_calls(int bytes) { live(32768, bytes); }

typedef struct {
    const char *name;
    void (*call)(int bytes);
    int sizes[3];
} case_t;
#define CASE(call, ...) {#call, call, {__VA_ARGS__}}
enum { LARGE = 512 << 10, HUGE = 8 << 20 };

static const case_t cases[] = {
    CASE(broadcast, 8, LARGE, HUGE),
    CASE(reduce, 8, LARGE, HUGE),
    CASE(gather, 8, LARGE, HUGE),
    CASE(scatter, 8, LARGE, HUGE),
    CASE(minloc, 16, LARGE, HUGE),
    CASE(own_op, 8, LARGE, HUGE),
    CASE(own_reduce, LARGE, HUGE),
    CASE(own_reduce_scatter, 8, LARGE, HUGE),
    CASE(reduce_scatter_in_place, 8, LARGE, HUGE),
    CASE(alltoallv_with_gaps, 8, LARGE, HUGE),
    CASE(allgatherv_with_gaps, 8, LARGE, HUGE),
    CASE(life_of_1_call, 8),
    CASE(life_of_8_calls, 8, HUGE),
    CASE(life_of_32768_calls, 8),
};

typedef struct {
    void (*call)(int bytes);
    int bytes;
} sized_call_t;

static void write_input(const void *context, int index) {
    size_t bytes = (size_t)ranks * ((const sized_call_t *)context)->bytes;
    for (size_t at = 0; at < bytes; at += LINE) in[at] = (char)index;
}

static void make_call(const void *context) {
    const sized_call_t *sized = context;
    sized->call(sized->bytes);
}

static void measure(const case_t *chosen, int bytes) {
    timed_t timed = {write_input, make_call, &(sized_call_t){chosen->call, bytes}, .most_calls = 100000};
    double seconds[BATCHES];
    time_batch(timed, PROBE_CALLS);
    time_batches(timed, seconds);
    if (rank == 0) print_median(chosen->name, (size_t)bytes, seconds);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (ranks > MOST_RANKS) MPI_Abort(WORLD, 2);
    bind_rank(rank);
    MPI_Op_create(add, 1, &own_sum);
    size_t floats = (size_t)ranks * (HUGE + LINE) / sizeof(float);
    in = memset(allocate(floats, PAGE), 0, floats * sizeof(float));
    out = memset(allocate(floats, PAGE), 0, floats * sizeof(float));
    for (const case_t *timed = cases; timed < cases + sizeof cases / sizeof *cases; timed++) {
        int is_chosen = argc == 1;
        for (int arg = 1; arg < argc; arg++) is_chosen |= strcmp(argv[arg], timed->name) == 0;
        for (int i = 0; is_chosen && i < 3 && timed->sizes[i] > 0; i++) measure(timed, timed->sizes[i]);
    }
    return MPI_Finalize();
}
