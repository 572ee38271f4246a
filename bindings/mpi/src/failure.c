/* Ends a call that has failed.
 *
 * Every rank learns in the same call of one rank's wrong arguments, or of a disagreement. The ranks
 * then compare their calls through MPI, and leave the communicator to it. Where they can, they also
 * let MPI make this call afresh: it tolerates some mistakes, and has its own error class for the rest.
 */
#include <limits.h>

#include "shim.h"

/* What a rank tells the others. They all learn the greatest of each number. */
typedef struct {
    /* Each is a value and its negation, which shows whether all ranks have the same. */
    int64_t call[2], root[2], reduced_bytes[2];
    /* The class of an error that is certain, or MPI_SUCCESS. */
    int64_t class;
    /* The failed call may have overwritten its input. */
    int64_t has_lost_input;
    /* A rank that did not enter the call. It is negated, so that the lowest one is the greatest. */
    int64_t refuser;
} account_t;

#define BOTH_SIGNS(value) {(int64_t)(value), -(int64_t)(value)}
enum { NO_REFUSER = INT_MIN };

static bool differs(const int64_t both_signs[2]) { return both_signs[0] != -both_signs[1]; }

/* The error of all ranks, or DECLINED. With different calls, roots or vectors, MPI might hang. */
static int judge(const account_t *all) {
    if (differs(all->call)) return MPI_ERR_OTHER;
    if (differs(all->root)) return MPI_ERR_ROOT;
    if (differs(all->reduced_bytes)) return MPI_ERR_TRUNCATE;
    if (all->class != MPI_SUCCESS) return (int)all->class;
    if (!all->has_lost_input) return DECLINED;
    return all->refuser == NO_REFUSER ? MPI_ERR_TRUNCATE : MPI_ERR_OTHER;
}

static bool overwrites_input(const call_t *call) {
    bool is_same_array = call->reduction || call->collective == ALLTOALL || call->collective == ALLTOALLV;
    return call->is_in_place && is_same_array && !call->to.is_staged;
}

static int settle(const call_t *call, bool has_entered, int class, const char *why) {
    group_t *group = call->group;
    account_t all = {
        .call = BOTH_SIGNS(group->calls * COLLECTIVES + call->collective),
        .root = BOTH_SIGNS(call->root),
        .reduced_bytes = BOTH_SIGNS(call->reduction ? call->from.bytes : 0),
        .class = class == DECLINED ? MPI_SUCCESS : class,
        .has_lost_input = has_entered && overwrites_input(call),
        .refuser = has_entered ? NO_REFUSER : -group->rank,
    };
    int code = REAL(PMPI_Allreduce)(MPI_IN_PLACE, &all, sizeof all / sizeof(int64_t), MPI_INT64_T,
                                    MPI_MAX, group->mpi);
    if (code != MPI_SUCCESS) return code;

    const char *name = collective_names[call->collective];
    int reporter = all.refuser == NO_REFUSER ? 0 : (int)-all.refuser;
    code = judge(&all);
    if (code == DECLINED) {
        if (group->rank == reporter)
            say("warning: a communicator is left to MPI from this %s on. Rank %d: %s", name, reporter, why);
    } else if (has_entered && all.refuser != NO_REFUSER) {
        say("%s failed on rank %d, because rank %d could not make it", name, group->rank, reporter);
    } else {
        say("%s failed on rank %d: %s", name, group->rank, why);
    }
    leave_to_mpi(group);
    return code == DECLINED ? code : raise_error(group, code);
}

int refuse(const call_t *call, int code, const char *why) {
    /* Ringspan refuses a null buffer, and ends the call of the ranks that have entered it. */
    ringspanAllReduce(NULL, NULL, 1, ringspanUint8, ringspanSum, call->group->comm, RINGSPAN_HOST);
    return settle(call, false, code, why);
}

int fail(const call_t *call, ringspanResult_t result) {
    const char *why = ringspanGetLastError();
    if (result == ringspanInvalidArgument || result == ringspanInvalidUsage)
        return settle(call, result == ringspanInvalidUsage, DECLINED, why);
    /* A rank that is inside MPI runs none of this library, so it cannot be asked what it has passed. */
    const char *hint = result == ringspanTimeout && call->collective != BARRIER
                           ? ". Check also that all ranks pass the same length: one whose call is short "
                             "or empty leaves it to MPI, and never joins the others"
                           : "";
    say("%s failed on rank %d: %s%s", collective_names[call->collective], call->group->rank, why, hint);
    return raise_error(call->group, MPI_ERR_OTHER);
}
