/* Measures the bare cost of a two-rank collective on this machine: the floor to approach.
 *
 *   floor shm allreduce|reduce_scatter|allgather|alltoall BYTES...
 *   floor tcp allreduce|reduce_scatter|allgather|alltoall BYTES...
 *
 * Prints "op bytes microseconds" for each size that has a floor, timed as in mpi_baseline.c. The
 * ranks are two threads, with no protocol beyond the handshakes that they need:
 *
 *   shm, under a cache line   they swap one line, which could carry both flag and data
 *   shm, larger               each reads the other's memory in place, and writes only its own
 *   tcp, under a cache line   they swap the bytes over loopback, polling
 *
 * These are plain loops on huge pages. Streaming stores can beat them beyond the cache, and so can
 * an eager message below a few KiB.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <time.h>

#include "timing.h"

enum { HUGE_PAGE = 2 << 20 };
typedef void step_t(int me, size_t count);

/* Two lines apart, because a CPU may fetch lines in pairs. */
static struct {
    _Alignas(128) atomic_long turn;
} flags[2];
static float *in[2], *out[2];
static int sockets[2];

static bool over_tcp;
static op_t op;
static char **sizes;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void meet(int me) {
    static _Thread_local long turn;
    atomic_store_explicit(&flags[me].turn, ++turn, memory_order_release);
    while (atomic_load_explicit(&flags[!me].turn, memory_order_acquire) < turn) {}
}

static void swap_line(int me, size_t count) {
    (void)count;
    meet(me);
}

static void swap_over_tcp(int me, size_t count) {
    ssize_t bytes = count * sizeof(float), got = 0;
    if (send(sockets[me], in[me], bytes, 0) != bytes) perror("send"), exit(1);
    while (got < bytes) {
        ssize_t more = recv(sockets[me], (char *)out[me] + got, bytes - got, MSG_DONTWAIT);
        if (more < 0 && errno != EAGAIN) perror("recv"), exit(1);
        if (more > 0) got += more;
    }
}

static void sum(float *restrict to, const float *restrict a, const float *restrict b, size_t n) {
    for (size_t i = 0; i < n; i++) to[i] = a[i] + b[i];
}

static void read_in_place(int me, size_t count) {
    size_t half = count / 2, mine = op == ALLGATHER ? 0 : me * half;
    meet(me);
    if (op == ALLREDUCE) {
        sum(out[me], in[0], in[1], count);
    } else if (op == REDUCE_SCATTER) {
        sum(out[me], in[0] + mine, in[1] + mine, half);
    } else {
        memcpy(out[me], in[0] + mine, half * sizeof(float));
        memcpy(out[me] + half, in[1] + mine, half * sizeof(float));
    }
    meet(me);
}

static float *filled(size_t count) {
    float *data = allocate(count, HUGE_PAGE);
    /* Only advice: without huge pages the floor is a little higher. */
    madvise(data, (count * sizeof(float) + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    for (size_t i = 0; i < count; i++) data[i] = 1;
    return data;
}

static void measure(int me, step_t *step, size_t count) {
    size_t in_count = op == ALLGATHER ? count / 2 : count;
    long calls = 2 + (1 << 27) / (count * sizeof(float) + 32768);
    double seconds[BATCHES] = {0};
    in[me] = filled(count);
    out[me] = filled(count);
    for (int batch = 0; batch < BATCHES; batch++) {
        meet(me);
        for (long i = 0; i < calls; i++) {
            for (size_t at = 0; at < in_count; at += FLOATS_PER_LINE) in[me][at] = 1;
            double start = now();
            step(me, count);
            seconds[batch] += (now() - start) / calls;
        }
    }
    if (me == 0) print_median(op_names[op], count * sizeof(float), seconds);
    free(in[me]);
    free(out[me]);
}

static void *run_rank(void *rank) {
    int me = *(int *)rank;
    bind_rank(me);
    for (char **size = sizes; *size != NULL; size++) {
        size_t count = floats_in(*size, 2);
        if (count == 0) fprintf(stderr, "a size must be from 8 B to under 8 GiB\n"), exit(2);
        if (count < FLOATS_PER_LINE)
            measure(me, over_tcp ? swap_over_tcp : swap_line, count);
        else if (!over_tcp)
            measure(me, read_in_place, count);
    }
    return NULL;
}

static bool connect_sockets(void) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&at;
    socklen_t length = sizeof at;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
    return bind(listener, address, length) == 0 && listen(listener, 1) == 0 &&
           getsockname(listener, address, &length) == 0 &&
           connect(sockets[0], address, length) == 0 &&
           (sockets[1] = accept(listener, NULL, NULL)) >= 0 &&
           setsockopt(sockets[0], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
           setsockopt(sockets[1], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0;
}

int main(int argc, char **argv) {
    op = argc < 4 ? OP_COUNT : op_named(argv[2]);
    if (op == OP_COUNT || !((over_tcp = !strcmp(argv[1], "tcp")) || !strcmp(argv[1], "shm"))) {
        fprintf(stderr, "usage: floor shm|tcp OP BYTES...\n");
        return 2;
    }
    sizes = argv + 3;
    if (over_tcp && !connect_sockets()) return perror("loopback"), 1;

    int ranks[2] = {0, 1};
    pthread_t other;
    if ((errno = pthread_create(&other, NULL, run_rank, &ranks[1])) != 0)
        return perror("pthread_create"), 1;
    run_rank(&ranks[0]);
    return pthread_join(other, NULL);
}
