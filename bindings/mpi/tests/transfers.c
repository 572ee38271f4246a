/* The collectives that only move data, with ranks that pass different types for the same ints. */
#include "check.h"

enum { MOST_RANKS = 4, PAIRS = 600, ROOM = 4 * MOST_RANKS * (2 * PAIRS + 8), UNTOUCHED = -1 };
#define WORLD MPI_COMM_WORLD

/* A way to lay out pairs of ints. */
typedef struct {
    MPI_Datatype type;
    /* How many of the type make a pair, the ints that a pair spans, and where its two are. */
    int elements, span, places[2];
} layout_t;
enum { LAYOUTS = 4 };
static layout_t layouts[LAYOUTS];

static void make_layouts(void) {
    MPI_Datatype dense, strided, gapped, swapped;
    MPI_Type_contiguous(2, MPI_INT, &dense);
    MPI_Type_vector(2, 1, 2, MPI_INT, &strided);
    MPI_Type_create_resized(strided, 0, 4 * sizeof(int), &gapped);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped);
    layouts[0] = (layout_t){MPI_INT, 2, 2, {0, 1}};
    layouts[1] = (layout_t){dense, 1, 2, {0, 1}};
    layouts[2] = (layout_t){gapped, 1, 4, {0, 2}};
    layouts[3] = (layout_t){MPI_DATATYPE_NULL, 1, 2, {1, 0}};
    MPI_Type_contiguous(1, swapped, &layouts[3].type);
    for (int i = 1; i < LAYOUTS; i++) MPI_Type_commit(&layouts[i].type);
    MPI_Type_free(&strided);
    MPI_Type_free(&swapped);
}

/* A buffer with a part for each rank. Pairs and starts are in pairs, the rest in the type. */
typedef struct {
    layout_t layout;
    int pairs[MOST_RANKS], starts[MOST_RANKS], counts[MOST_RANKS], places[MOST_RANKS], data[ROOM];
} buffer_t;
static buffer_t send, recv, expected;

typedef enum { BCAST, ALLGATHER, ALLTOALL, ALLGATHERV, ALLTOALLV, CALLS } call_t;

static int pairs_between(call_t call, int from, int to) {
    if (call < ALLGATHERV) return PAIRS;
    return (call == ALLGATHERV ? from + 2 : from + to) % 3 * PAIRS;
}

/* Scattered parts are in reverse, with gaps. Packed ones may still start late. */
static void arrange(buffer_t *buffer, call_t call, int layout, int is_scattered) {
    buffer->layout = layouts[layout % LAYOUTS];
    int is_uneven = call >= ALLGATHERV, next = is_uneven ? 3 : 0, elements = buffer->layout.elements;
    for (int i = 0; i < size; i++) {
        int peer = is_uneven && is_scattered ? size - 1 - i : i;
        buffer->pairs[peer] = pairs_between(call, peer, rank);
        buffer->starts[peer] = next;
        buffer->counts[peer] = buffer->pairs[peer] * elements;
        buffer->places[peer] = next * elements;
        next += buffer->pairs[peer] + (is_uneven && is_scattered);
    }
    for (int at = 0; at < ROOM; at++) buffer->data[at] = UNTOUCHED;
}

static int *part(buffer_t *buffer, int peer) {
    return buffer->data + buffer->starts[peer] * buffer->layout.span;
}

static void fill(buffer_t *buffer, int peer, int from, int to) {
    const layout_t *layout = &buffer->layout;
    for (int at = 0; at < 2 * buffer->pairs[peer]; at++)
        part(buffer, peer)[at / 2 * layout->span + layout->places[at % 2]] = (from * 8 + to) << 16 | at;
}

static int exchange(call_t call, int in_place) {
    const void *own = in_place ? MPI_IN_PLACE : part(&send, rank);
    const void *all = in_place ? MPI_IN_PLACE : send.data;
    MPI_Datatype from = in_place ? MPI_DATATYPE_NULL : send.layout.type, to = recv.layout.type;
    int count = in_place ? 0 : send.counts[rank];
    if (call == ALLGATHER) return MPI_Allgather(own, count, from, recv.data, recv.counts[0], to, WORLD);
    if (call == ALLTOALL) return MPI_Alltoall(all, count, from, recv.data, recv.counts[0], to, WORLD);
    if (call == ALLTOALLV)
        return MPI_Alltoallv(all, in_place ? NULL : send.counts, in_place ? NULL : send.places, from,
                             recv.data, recv.counts, recv.places, to, WORLD);
#if MPI_VERSION >= 4
    MPI_Count counts[MOST_RANKS];
    MPI_Aint places[MOST_RANKS];
    for (int i = 0; i < size; i++) counts[i] = recv.counts[i], places[i] = recv.places[i];
    if (rank == 1) return MPI_Allgatherv_c(own, count, from, recv.data, counts, places, to, WORLD);
#endif
    return MPI_Allgatherv(own, count, from, recv.data, recv.counts, recv.places, to, WORLD);
}

/* The bits of `round` choose this rank's layouts, and whether the call is in place. */
static void try(call_t call, int round) {
    int choice = round + 5 * rank, in_place = round >> 6, root = round % size;
    int is_personal = call == ALLTOALL || call == ALLTOALLV;
    arrange(&send, call, choice, choice >> 4 & 1);
    arrange(&recv, call, choice >> 2, choice >> 5 & 1);
    expected = recv;
    if (call == BCAST) {
        fill(&expected, 0, root, 0);
        if (rank == root) recv = expected;
        SERVED(MPI_Bcast(recv.data, recv.counts[0], recv.layout.type, root, WORLD));
    } else {
        for (int peer = 0; peer < size; peer++) {
            fill(&expected, peer, peer, is_personal ? rank : 0);
            if (is_personal || peer == rank)
                fill(in_place ? &recv : &send, peer, rank, is_personal ? peer : 0);
        }
        SERVED(exchange(call, in_place));
    }
    CHECK(memcmp(recv.data, expected.data, sizeof recv.data) == 0);
}

/* A predefined type with padding, and a type that holds addresses. */
static void odd_types(void) {
    struct {
        short value;
        int index;
    } located[2] = {{1, rank}, {(short)rank, 2}};
    SERVED(MPI_Bcast(located, 2, MPI_SHORT_INT, 1, WORLD));
    CHECK(located[0].index == 1 && located[1].value == 1 && located[1].index == 2);

    int number = 70 + rank, length = 1;
    MPI_Aint address;
    MPI_Datatype absolute;
    MPI_Get_address(&number, &address);
    MPI_Type_create_hindexed(1, &length, &address, MPI_INT, &absolute);
    MPI_Type_commit(&absolute);
    SERVED(rank == 1 ? MPI_Bcast(&number, 1, MPI_INT, 0, WORLD)
                     : MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, WORLD));
    CHECK(number == 70);
    SERVED(MPI_Bcast(NULL, 0, rank == 1 ? MPI_INT : absolute, 0, WORLD));
    MPI_Type_free(&absolute);
}

void test_transfers(void) {
    use(WORLD);
    make_layouts();
    for (call_t call = BCAST; call < CALLS; call++)
        for (int round = 0; round < 128; round++) try(call, round);
    odd_types();
    for (int i = 1; i < LAYOUTS; i++) MPI_Type_free(&layouts[i].type);
}
