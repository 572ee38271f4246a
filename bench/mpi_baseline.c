/* Times one MPI collective on f32 sums, and checks its result.
 *
 *   mpiexec -n RANKS mpi_baseline allreduce|reduce_scatter|allgather|alltoall BYTES...
 *
 * BYTES is the whole vector, as in nccl-tests. Each size gives a line "op bytes microseconds": the
 * median, over 7 batches of about 0.04 s, of the slowest rank's mean time for a call. Calls are out
 * of place. The input is written before each one, untimed, as a real program's would be; otherwise
 * it would stay in every reader's cache and cost nothing to fetch.
 *
 * `ringspan bench --method fresh` times in the same way. Change both or neither.
 */
#define _GNU_SOURCE
#include <mpi.h>

#include "timing.h"

static int rank, ranks;

typedef struct {
    op_t op;
    float *in, *out;
    int count;
} arguments_t;

static void write_input(const void *context, int index) {
    const arguments_t *arguments = context;
    size_t in_count = arguments->op == ALLGATHER ? arguments->count / ranks : arguments->count;
    (void)index;
    for (size_t at = 0; at < in_count; at += FLOATS_PER_LINE) arguments->in[at] = rank + 1;
}

static inline void call(const void *context) {
    const arguments_t *arguments = context;
    op_t op = arguments->op;
    float *in = arguments->in, *out = arguments->out;
    MPI_Comm all = MPI_COMM_WORLD;
    int count = arguments->count, shard = count / ranks;
    if (op == ALLREDUCE) MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, all);
    if (op == REDUCE_SCATTER) MPI_Reduce_scatter_block(in, out, shard, MPI_FLOAT, MPI_SUM, all);
    if (op == ALLGATHER) MPI_Allgather(in, shard, MPI_FLOAT, out, shard, MPI_FLOAT, all);
    if (op == ALLTOALL) MPI_Alltoall(in, shard, MPI_FLOAT, out, shard, MPI_FLOAT, all);
}

static void check(op_t op, const float *out, int count) {
    int shard = count / ranks, reduces = op == ALLREDUCE || op == REDUCE_SCATTER;
    int length = op == ALLREDUCE ? count : op == REDUCE_SCATTER ? shard : shard * ranks;
    for (int i = 0; i < length; i++) {
        if (out[i] != (reduces ? ranks * (ranks + 1) / 2 : i / shard + 1)) {
            fprintf(stderr, "rank %d has a wrong result at element %d\n", rank, i);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static void measure(op_t op, int count) {
    float *in = allocate(count, PAGE), *out = allocate(count, PAGE);
    for (int i = 0; i < count; i++) in[i] = rank + 1, out[i] = 0;
    timed_t timed = {write_input, call, &(arguments_t){op, in, out, count}, .most_calls = 1000000};
    time_batch(timed, PROBE_CALLS);
    check(op, out, count);
    double seconds[BATCHES];
    time_batches(timed, seconds);
    if (rank == 0) print_median(op_names[op], count * sizeof(float), seconds);
    free(in);
    free(out);
}

static void refuse(const char *why) {
    fprintf(stderr, "%s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 2);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    bind_rank(rank);
    op_t op = argc < 3 ? OP_COUNT : op_named(argv[1]);
    if (op == OP_COUNT)
        refuse("usage: mpi_baseline allreduce|reduce_scatter|allgather|alltoall BYTES...");
    for (int arg = 2; arg < argc; arg++) {
        int count = floats_in(argv[arg], ranks);
        if (count == 0) refuse("a size must hold one element a rank, and be under 8 GiB");
        measure(op, count);
    }
    return MPI_Finalize();
}
