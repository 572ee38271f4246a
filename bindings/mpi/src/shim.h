/* A library for LD_PRELOAD that serves an MPI program's collectives with Ringspan.
 *
 * The ranks of a call must all serve it or all leave it to MPI, and do not talk to decide. So a valid
 * call is declined only for what MPI requires to be the same on every rank: the communicator, and a
 * reduction's type and operator. The other collectives let ranks pass different types, so they are
 * served whatever the type, and a rank packs its own data if it has to.
 */
#ifndef RINGSPAN_MPI_SHIM_H
#define RINGSPAN_MPI_SHIM_H

#include <mpi.h>
#include <ringspan.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* In place of an MPI error code: the call is left to MPI. Invalid arguments are too, so that MPI
 * reports them as it always does. */
enum { DECLINED = -1 };

/* An array of counts or displacements, which are 32 or 64 bits wide. */
typedef struct {
    const void *start;
    size_t width;
} list_t;
#define LIST(array) ((list_t){array, sizeof *(array)})

static inline int64_t list_at(list_t list, int index) {
    if (list.width == sizeof(int)) return ((const int *)list.start)[index];
    int64_t wide;
    memcpy(&wide, (const char *)list.start + (size_t)index * sizeof wide, sizeof wide);
    return wide;
}

/* session.c: the time from MPI_Init to MPI_Finalize. */

/* A communicator of this process alone, on which the program sends nothing. */
extern MPI_Comm private_self;

void start_session(void);
void advance_mpi(void *unused);
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef enum {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER_BLOCK,
    REDUCE_SCATTER,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    BCAST,
    BARRIER,
    COLLECTIVES
} collective_t;
extern const char *const collective_names[COLLECTIVES];

/* Counts a call, and says whether it was served. */
bool tally(collective_t collective, int code);

/* group.c: the Ringspan communicator behind an MPI one. */

typedef struct {
    MPI_Comm mpi;
    ringspanComm_t comm;
    int rank, size;
    /* Room for two sets of counts, each with an entry for each rank. */
    size_t *counts;
} group_t;

int open_groups(void);
void close_groups(void);
/* The first use of a communicator starts its group, and so is collective. */
int find_group(MPI_Comm comm, group_t **group);
/* Reports a call's result as MPI would. */
int conclude(const group_t *group, collective_t collective, ringspanResult_t result);
/* Fails a call that this rank cannot make, here and on the ranks that have entered it. */
int give_up(const group_t *group, collective_t collective, int code, const char *why);

/* types.c: what MPI's types and operators are to Ringspan. */

typedef struct {
    ringspanDataType_t type;
    ringspanRedOp_t op;
    /* The bytes in one of Ringspan's elements, and how many of those make one of MPI's. */
    size_t elem_bytes, elems;
} reduction_t;

typedef struct {
    MPI_Datatype handle;
    int64_t bytes, extent;
    /* Its elements' bytes lie in order, with no gaps. */
    bool is_dense;
} type_t;

void learn_types(void);
bool find_reduction(MPI_Datatype type, MPI_Op op, reduction_t *reduction);
bool describe_type(MPI_Datatype handle, type_t *type);
/* Copies `count` elements to or from their packed form, and gives an MPI error code. */
int convert(const type_t *type, void *elements, int64_t count, void *packed, bool packs);

/* reduce.c and transfer.c: each gives an MPI error code, or DECLINED. */

int serve_reduce(collective_t collective, const void *send, void *recv, int64_t count,
                 MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm);
int serve_reduce_scatter(const void *send, void *recv, list_t counts, MPI_Datatype type, MPI_Op op,
                         MPI_Comm comm);

/* One buffer of a call that only moves data. It has a part for each rank, or just one. */
typedef struct {
    const void *start;
    MPI_Datatype type;
    /* The length of every part, unless there are `counts` and `displacements`. */
    int64_t count;
    list_t counts, displacements;
} buffer_t;

int serve_exchange(collective_t collective, const buffer_t *send, const buffer_t *recv,
                   MPI_Comm comm);
int serve_bcast(const buffer_t *data, int root, MPI_Comm comm);
int serve_barrier(MPI_Comm comm);

#endif
