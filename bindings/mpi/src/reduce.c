/* Serves the reductions. */
#include "shim.h"

static ringspanResult_t issue(const call_t *call, ringspanStream_t stream) {
    const reduction_t *how = call->reduction;
    const void *input = call->from.data;
    void *output = call->to.data;
    size_t elems = (size_t)call->from.buffer.count * how->elems;
    ringspanComm_t comm = call->group->comm;
    switch (call->collective) {
    case ALLREDUCE:
        return ringspanAllReduce(input, output, elems, how->type, how->op, comm, stream);
    case REDUCE:
        return ringspanReduce(input, output, elems, how->type, how->op, call->root, comm, stream);
    case REDUCE_SCATTER_BLOCK:
        return ringspanReduceScatter(input, output, elems, how->type, how->op, comm, stream);
    default:
        return ringspanReduceScatterv(input, output, call->group->counts, how->type, how->op, comm,
                                      stream);
    }
}

/* Notes the length of each rank's shard in Ringspan's elements, and says whether all are valid. */
static bool count_shards(call_t *call, list_t counts, buffer_t *whole, buffer_t *shard) {
    group_t *group = call->group;
    if (counts.start == NULL) return false;
    for (int rank = 0; rank < group->size; rank++) {
        int64_t count = list_at(counts, rank);
        if (count < 0 || __builtin_add_overflow(whole->count, count, &whole->count)) return false;
        group->counts[rank] = (size_t)count * call->reduction->elems;
    }
    shard->count = list_at(counts, group->rank);
    return true;
}

/* Whether an allreduce can go to Ringspan as it is, with no `call_t`. Measuring and locating its sides
 * would add about an eighth to the time of a short one. */
static bool is_plain(const group_t *group, const reduction_t *how, const void *send, const buffer_t *recv) {
    uintptr_t to = (uintptr_t)recv->start, from = send == MPI_IN_PLACE ? to : (uintptr_t)send;
    return group->comm && !how->is_custom && recv->count > 0 && recv->count <= INT32_MAX &&
           recv->start != MPI_IN_PLACE && recv->start != send && ((from | to) & (how->alignment - 1)) == 0 &&
           gpu_holding(to) == HOST && (from == to || gpu_holding(from) == HOST);
}

static int serve_plain(group_t *group, reduction_t *how, const void *send, const buffer_t *recv, size_t bytes) {
    void *output = (void *)recv->start;
    bool is_in_place = send == MPI_IN_PLACE;
    count_served_call(group);
    ringspanResult_t result = ringspanAllReduce(is_in_place ? output : send, output, (size_t)recv->count * how->elems,
                                                how->type, how->op, group->comm, RINGSPAN_HOST);
    if (result == ringspanSuccess) return MPI_SUCCESS;
    call_t failed = {
        .collective = ALLREDUCE, .group = group, .is_in_place = is_in_place, .reduction = how, .from.bytes = bytes,
    };
    return fail(&failed, result);
}

int serve_reduce(collective_t collective, const void *send, const buffer_t *recv, MPI_Op op,
                 int root, MPI_Comm comm) {
    if (root < 0) return DECLINED;
    type_t type;
    describe_type(recv->type, &type);
    if (collective == REDUCE && is_eager(recv->count, &type)) return DECLINED;
    group_t *group;
    int code = find_group(comm, &group);
    if (code != MPI_SUCCESS) return code;
    reduction_t reduction;
    if (root >= group->size || !find_reduction(&type, op, &reduction)) return DECLINED;
    if (collective == ALLREDUCE && is_plain(group, &reduction, send, recv))
        return serve_plain(group, &reduction, send, recv, (size_t)(recv->count * type.bytes));

    call_t call;
    begin_call(&call, collective, group, root);
    call.issue = issue;
    call.reduction = &reduction;
    call.is_in_place = send == MPI_IN_PLACE;
    /* In place, the whole vector is in `recv`, and the result goes to the start of that. */
    buffer_t output = {.start = recv->start, .type = recv->type, .count = recv->count}, input = output;
    if (!call.is_in_place) input.start = send;
    if (collective == REDUCE_SCATTER && !count_shards(&call, recv->counts, &input, &output))
        return DECLINED;
    bool has_output = collective != REDUCE || group->rank == root;
    if ((call.is_in_place && !has_output) ||
        !measure(&call.from, &input, &type, collective == REDUCE_SCATTER_BLOCK ? group->size : 1, NULL) ||
        (has_output && !measure(&call.to, &output, &type, 1, NULL)) || call.from.bytes == 0)
        return DECLINED;
    /* What lies beyond a shard must not change, and other ranks read the start until the call ends. */
    call.to.is_staged = call.is_in_place && collective != ALLREDUCE && collective != REDUCE;
    return serve(&call);
}
