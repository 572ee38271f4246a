/* Derived communicators, intercommunicators, threads and errors. */
#include <pthread.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD
/* The most that the library serves at once, of which MPI_COMM_WORLD is one. */
enum { MOST_GROUPS = 32 };

static void derived(void) {
    MPI_Comm reversed, half, across;
    int ranks[4], members;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    SERVED(MPI_Allgather(&rank, 1, MPI_INT, ranks, 1, MPI_INT, reversed));
    for (int i = 0; i < size; i++) CHECK(ranks[i] == size - 1 - i);
    MPI_Comm_free(&reversed);

    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Comm_size(half, &members);
    COUNTED(members == 1, MPI_Allgather(&rank, 1, MPI_INT, ranks, 1, MPI_INT, half));
    for (int i = 0; i < members; i++) CHECK(ranks[i] == 2 * i + rank % 2);

    int one = 1, others;
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &across);
    FORWARDED(MPI_Allreduce(&one, &others, 1, MPI_INT, MPI_SUM, across));
    CHECK(others == size - members);
    MPI_Comm_free(&across);
    MPI_Comm_free(&half);
}

/* Ranks 0 and 1 use up their groups. The others have room, and must decide as those two do. */
static void too_many(void) {
    MPI_Comm pair, copies[MOST_GROUPS], late;
    MPI_Comm_split(WORLD, rank < 2 ? 0 : MPI_UNDEFINED, rank, &pair);
    for (int i = 0; rank < 2 && i < MOST_GROUPS; i++) {
        MPI_Comm_dup(pair, &copies[i]);
        COUNTED(i == MOST_GROUPS - 1, MPI_Barrier(copies[i]));
    }
    MPI_Comm_dup(WORLD, &late);
    FORWARDED(MPI_Barrier(late));
    MPI_Comm_free(&late);
    for (int i = 0; rank < 2 && i < MOST_GROUPS; i++) MPI_Comm_free(&copies[i]);
    if (rank < 2) MPI_Comm_free(&pair);
    /* This one is never freed. */
    MPI_Comm_dup(WORLD, &late);
    SERVED(MPI_Barrier(late));
}

enum { ROUNDS = 50 };

static void *sum_rounds(void *comm) {
    for (int round = 0; round < ROUNDS; round++) {
        int sum = round;
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm);
        CHECK(sum == round * size);
    }
    return NULL;
}

static void threads(void) {
    MPI_Comm comms[2];
    pthread_t thread;
    uint64_t before = calls(0);
    MPI_Comm_dup(WORLD, &comms[0]);
    MPI_Comm_dup(WORLD, &comms[1]);
    CHECK(pthread_create(&thread, NULL, sum_rounds, &comms[0]) == 0);
    sum_rounds(&comms[1]);
    CHECK(pthread_join(thread, NULL) == 0 && calls(0) == before + 2 * ROUNDS);
    MPI_Comm_free(&comms[0]);
    MPI_Comm_free(&comms[1]);
}

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static MPI_Comm returning_errors(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

/* The script that runs this looks for their messages. */
static void errors(void) {
    int data[16] = {0};
    MPI_Comm first = returning_errors(), second = returning_errors();
    CHECK(class_of(MPI_Bcast(data, 1, MPI_INT, size, first)) == MPI_ERR_ROOT);
    CHECK(class_of(MPI_Allreduce(data, data + 1, 4, MPI_INT, MPI_SUM, first)) == MPI_ERR_ARG);
    SERVED(MPI_Allreduce(data, data, 4, MPI_INT, MPI_SUM, first));
    CHECK(class_of(MPI_Bcast(data, 1 + (rank == 1), MPI_INT, 0, first)) == MPI_ERR_OTHER);

    int code = MPI_Allgather(data, 1 + (rank == 1), MPI_INT, data + 4, 1, MPI_INT, second);
    CHECK(class_of(code) == (rank == 1 ? MPI_ERR_TRUNCATE : MPI_ERR_OTHER));
    SERVED(MPI_Barrier(WORLD));
    MPI_Comm_free(&first);
    MPI_Comm_free(&second);
}

void test_communicators(void) {
    use(WORLD);
    derived();
    too_many();
    threads();
    errors();
}
