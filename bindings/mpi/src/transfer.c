/* Serves the collectives that only move data, as bytes. */
#include "shim.h"

static ringspanResult_t issue(const call_t *call, ringspanStream_t stream) {
    const side_t *from = &call->from, *to = &call->to;
    ringspanComm_t comm = call->group->comm;
    ringspanDataType_t byte = ringspanUint8;
    int root = call->root;
    switch (call->collective) {
    case ALLGATHER:
        return ringspanAllGather(from->data, to->data, from->bytes, byte, comm, stream);
    case ALLGATHERV:
        return ringspanAllGatherv(from->data, to->data, to->part_bytes, byte, comm, stream);
    case ALLTOALL:
        return ringspanAlltoAll(from->data, to->data, bytes_of(to, 0), byte, comm, stream);
    case ALLTOALLV:
        return ringspanAlltoAllvAt(from->data, from->part_bytes, from->part_starts, to->data,
                                   to->part_bytes, to->part_starts, byte, comm, stream);
    case GATHER:
        return ringspanGather(from->data, to->data, from->bytes, byte, root, comm, stream);
    case SCATTER:
        return ringspanScatter(from->data, to->data, to->bytes, byte, root, comm, stream);
    case BCAST: {
        const side_t *data = call->group->rank == root ? from : to;
        return ringspanBroadcast(data->data, data->data, data->bytes, byte, root, comm, stream);
    }
    default:
        return ringspanBarrier(comm);
    }
}

static int begin(call_t *call, collective_t collective, int root, MPI_Comm comm) {
    group_t *group;
    int code = find_group(comm, &group);
    if (code != MPI_SUCCESS) return code;
    begin_call(call, collective, group, root);
    call->issue = issue;
    return root < group->size ? MPI_SUCCESS : DECLINED;
}

int serve_exchange(collective_t collective, const buffer_t *send, const buffer_t *recv,
                   MPI_Comm comm) {
    call_t call;
    int code = begin(&call, collective, 0, comm);
    if (code != MPI_SUCCESS) return code;
    int rank = call.group->rank, size = call.group->size;
    size_t *room = call.group->counts;
    bool gathers = collective == ALLGATHER || collective == ALLGATHERV;
    type_t type;
    describe_type(recv->type, &type);
    if (!measure(&call.to, recv, &type, size, room)) return DECLINED;
    /* Only in an uneven all-to-all can other ranks have data when this one has none. */
    if (call.to.bytes == 0 && collective != ALLTOALLV) return DECLINED;
    call.is_in_place = send->start == MPI_IN_PLACE;
    call.to.may_have_gaps = collective == ALLTOALLV;
    /* In place, Ringspan would copy the input whole, and so read gaps that may not be mapped. */
    call.from.may_have_gaps = collective == ALLTOALLV && !call.is_in_place;
    if (call.is_in_place && gathers) return serve(&call);
    const buffer_t *input = call.is_in_place ? recv : send;
    if (input->type != recv->type) describe_type(input->type, &type);
    if (!measure(&call.from, input, &type, gathers ? 1 : size, room + 2 * size))
        return DECLINED;
    call.sent_to_self = bytes_of(&call.from, gathers ? 0 : rank);
    call.received_from_self = bytes_of(&call.to, rank);
    return serve(&call);
}

int serve_rooted(collective_t collective, const buffer_t *shard, const buffer_t *whole, int root,
                 MPI_Comm comm) {
    bool is_in_place = shard->start == MPI_IN_PLACE;
    if (root < 0) return DECLINED;
    type_t shard_type, whole_type;
    if (!is_in_place) {
        describe_type(shard->type, &shard_type);
        if (is_eager(shard->count, &shard_type)) return DECLINED;
    }
    call_t call;
    int code = begin(&call, collective, root, comm);
    if (code != MPI_SUCCESS) return code;
    bool gathers = collective == GATHER;
    side_t *own = gathers ? &call.from : &call.to, *all = gathers ? &call.to : &call.from;
    if (call.group->rank != root)
        return !is_in_place && measure(own, shard, &shard_type, 1, NULL) ? serve(&call) : DECLINED;

    describe_type(whole->type, &whole_type);
    if (!measure(all, whole, &whole_type, call.group->size, NULL)) return DECLINED;
    call.is_in_place = is_in_place;
    if (!is_in_place) {
        if (!measure(own, shard, &shard_type, 1, NULL)) return DECLINED;
        call.sent_to_self = bytes_of(&call.from, 0);
        call.received_from_self = bytes_of(&call.to, 0);
    } else if (is_eager(whole->count, &whole_type)) {
        return DECLINED;
    } else if (!gathers) {
        /* The send buffer may be read-only, so the root's own shard lands in a copy that is dropped. */
        measure(own, whole, &whole_type, 1, NULL);
        own->is_staged = call.discards_output = true;
    }
    return serve(&call);
}

int serve_bcast(const buffer_t *data, int root, MPI_Comm comm) {
    if (root < 0) return DECLINED;
    type_t type;
    describe_type(data->type, &type);
    if (is_eager(data->count, &type)) return DECLINED;
    call_t call;
    int code = begin(&call, BCAST, root, comm);
    if (code != MPI_SUCCESS) return code;
    side_t *side = call.group->rank == root ? &call.from : &call.to;
    return measure(side, data, &type, 1, NULL) ? serve(&call) : DECLINED;
}

int serve_barrier(MPI_Comm comm) {
    call_t call;
    int code = begin(&call, BARRIER, 0, comm);
    return code == MPI_SUCCESS ? serve(&call) : code;
}
