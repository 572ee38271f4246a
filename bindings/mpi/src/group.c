/* Gives an MPI communicator a Ringspan one, and keeps it as an attribute.
 *
 * Starting a group takes as long as thousands of small calls. MPI_COMM_WORLD gets one at its first
 * call. Any other communicator stays with MPI until its calls have cost about as much as a start would,
 * so that one with a short life loses little. Calls and bytes are counted, and not time, so that every
 * run of a program changes over at the same call and rounds its sums alike.
 */
#include <stdlib.h>

#include "shim.h"

/* Each group costs a thread, some descriptors and megabytes, and a program may have thousands of
 * communicators. Those beyond this many are left to MPI. */
enum { MOST_GROUPS = 32 };
/* A rank that is always the last to come never waits, and so runs MPI's progress engine this often. */
enum { CALLS_FOR_EACH_PROGRESS = 16 };
/* What a call's latency and the start of a group cost, as bytes that could be moved in that time. */
enum { CALL_COST_BYTES = 2 << 10, START_COST_BYTES = 64 << 20 };
/* The ranks compare their bytes at this call, and at each power of two after it. */
enum { FIRST_VOTE = 8 };

/* The groups that have started, or are about to. */
static group_t *_Atomic started[MOST_GROUPS];
/* The attribute of MPI_COMM_WORLD, which spares most calls a look-up. */
static group_t *world;
static bool is_open;
static int attribute;

static bool find_room(group_t *group) {
    for (int i = 0; i < MOST_GROUPS; i++)
        if (atomic_compare_exchange_strong(&started[i], &(group_t *){NULL}, group)) return true;
    return false;
}

void leave_to_mpi(group_t *group) {
    group->is_left_to_mpi = true;
    ringspanCommDestroy(group->comm);
    group->comm = NULL;
    for (int i = 0; i < 2; i++) trim_stage(&group->stages[i], 0);
    for (int i = 0; i < MOST_GROUPS; i++)
        if (started[i] == group) started[i] = NULL;
}

static int forget(MPI_Comm comm, int key, void *group, void *unused) {
    (void)comm, (void)key, (void)unused;
    leave_to_mpi(group);
    free(group);
    return MPI_SUCCESS;
}

int open_groups(void) {
    int code = PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget, &attribute, NULL);
    is_open = code == MPI_SUCCESS;
    return code;
}

void close_groups(void) {
    is_open = false;
    for (int i = 0; i < MOST_GROUPS; i++)
        if (started[i]) leave_to_mpi(started[i]);
    PMPI_Comm_free_keyval(&attribute);
}

int raise_error(const group_t *group, int code) {
    PMPI_Comm_call_errhandler(group->mpi, code);
    return code;
}

int agree(const group_t *group, int64_t *number) {
    return REAL(PMPI_Allreduce)(MPI_IN_PLACE, number, 1, MPI_INT64_T, MPI_MAX, group->mpi);
}

/* The program's attributes may make collective calls as they are deleted, before or after ours is, and in
 * another order on each rank. So a communicator that is being freed is left to MPI. */
typedef struct ending {
    MPI_Comm comm;
    const struct ending *outer;
} ending_t;
static _Thread_local const ending_t *ending;

int end_communicator(int (*end)(MPI_Comm *), MPI_Comm *comm) {
    ending_t inner = {comm ? *comm : MPI_COMM_NULL, ending};
    ending = &inner;
    int code = end(comm);
    ending = inner.outer;
    return code;
}

static bool is_ending(MPI_Comm comm) {
    for (const ending_t *it = ending; it; it = it->outer)
        if (it->comm == comm) return true;
    return false;
}

static int attach_group(MPI_Comm comm, group_t **attached) {
    int is_inter, size;
    PMPI_Comm_test_inter(comm, &is_inter);
    PMPI_Comm_size(comm, &size);
    group_t *group = malloc(sizeof *group + 4 * (size_t)size * sizeof *group->counts);
    if (group == NULL) return raise_error(&(group_t){.mpi = comm}, MPI_ERR_NO_MEM);
    *group = (group_t){.mpi = comm, .size = size, .is_left_to_mpi = is_inter || size == 1, .gpu = HOST};
    PMPI_Comm_rank(comm, &group->rank);
    int code = PMPI_Comm_set_attr(comm, attribute, group);
    *attached = code == MPI_SUCCESS ? group : NULL;
    if (code != MPI_SUCCESS) free(group);
    return code;
}

int find_group(MPI_Comm comm, group_t **group) {
    if (!is_open || comm == MPI_COMM_NULL) return DECLINED;
    if (comm == MPI_COMM_WORLD && world) {
        *group = world;
    } else {
        if (is_ending(comm)) return DECLINED;
        int found, code = PMPI_Comm_get_attr(comm, attribute, group, &found);
        if (code == MPI_SUCCESS && !found) code = attach_group(comm, group);
        if (code != MPI_SUCCESS) return code;
        if (comm == MPI_COMM_WORLD) world = *group;
    }
    return (*group)->is_left_to_mpi ? DECLINED : MPI_SUCCESS;
}

/* Processes that were spawned or connected to may not have this library. If a communicator has any,
 * every member finds some that are foreign to it. */
static bool has_foreigners(MPI_Comm comm) {
    MPI_Group members, everyone, foreign;
    int count;
    PMPI_Comm_group(comm, &members);
    PMPI_Comm_group(MPI_COMM_WORLD, &everyone);
    PMPI_Group_difference(members, everyone, &foreign);
    PMPI_Group_size(foreign, &count);
    if (foreign != MPI_GROUP_EMPTY) PMPI_Group_free(&foreign);
    PMPI_Group_free(&members);
    PMPI_Group_free(&everyone);
    return count > 0;
}

static int start_group(group_t *group) {
    int64_t lacks_room = !find_room(group);
    int code = agree(group, &lacks_room);
    if (code == MPI_SUCCESS) code = lacks_room ? DECLINED : meet(group);
    if (code != MPI_SUCCESS) leave_to_mpi(group);
    return code;
}

void count_served_call(group_t *group) {
    if (++group->calls % CALLS_FOR_EACH_PROGRESS == 0) advance_mpi(NULL);
}

int enter_group(group_t *group, size_t bytes) {
    if (group->comm) {
        count_served_call(group);
        return MPI_SUCCESS;
    }
    int64_t calls = ++group->calls;
    if (group == world) return start_group(group);

    /* In an uneven all-to-all, each rank knows only its own bytes. So a vote decides. */
    group->forwarded_bytes += (int64_t)(bytes < START_COST_BYTES ? bytes : START_COST_BYTES);
    if (calls < FIRST_VOTE || (calls & (calls - 1)) != 0) return DECLINED;
    if (calls == FIRST_VOTE && has_foreigners(group->mpi)) {
        leave_to_mpi(group);
        return DECLINED;
    }
    int64_t cost_bytes = calls * CALL_COST_BYTES + group->forwarded_bytes;
    int code = agree(group, &cost_bytes);
    if (code != MPI_SUCCESS) return code;
    return cost_bytes >= START_COST_BYTES ? start_group(group) : DECLINED;
}
