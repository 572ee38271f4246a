/* Serves the reductions. */
#include <stdlib.h>

#include "shim.h"

/* Lengths are in Ringspan's elements. */
typedef struct {
    collective_t collective;
    group_t *group;
    reduction_t how;
    int root;
    size_t input_elems, output_elems;
    /* Where this rank's result lies in the whole vector. */
    size_t offset_elems;
} call_t;

static ringspanResult_t issue(const call_t *call, const void *input, void *output) {
    ringspanDataType_t type = call->how.type;
    ringspanRedOp_t op = call->how.op;
    ringspanComm_t comm = call->group->comm;
    switch (call->collective) {
    case ALLREDUCE:
        return ringspanAllReduce(input, output, call->input_elems, type, op, comm, RINGSPAN_HOST);
    case REDUCE:
        return ringspanReduce(input, output, call->input_elems, type, op, call->root, comm,
                              RINGSPAN_HOST);
    case REDUCE_SCATTER_BLOCK:
        return ringspanReduceScatter(input, output, call->output_elems, type, op, comm,
                                     RINGSPAN_HOST);
    default:
        return ringspanReduceScatterv(input, output, call->group->counts, type, op, comm,
                                      RINGSPAN_HOST);
    }
}

/* MPI lets a buffer have any address, as in a packed struct. */
static int run_on_aligned_copy(const call_t *call, const void *input, void *recv) {
    size_t elem_bytes = call->how.elem_bytes, bytes = call->input_elems * elem_bytes;
    char *copy = malloc(bytes);
    if (copy == NULL)
        return give_up(call->group, call->collective, MPI_ERR_NO_MEM,
                       "there is no memory to copy a buffer that is not aligned");
    char *output = (char *)memcpy(copy, input, bytes) + call->offset_elems * elem_bytes;
    ringspanResult_t result = issue(call, copy, output);
    if (result == ringspanSuccess && call->output_elems > 0)
        memcpy(recv, output, call->output_elems * elem_bytes);
    free(copy);
    return conclude(call->group, call->collective, result);
}

/* With MPI_IN_PLACE the whole vector is in `recv`, and the result goes to the start of that. */
static int run(const call_t *call, const void *send, void *recv) {
    size_t elem_bytes = call->how.elem_bytes;
    bool is_in_place = send == MPI_IN_PLACE, has_output = call->output_elems > 0;
    const void *input = is_in_place ? recv : send;
    if (has_output && recv == MPI_IN_PLACE) return DECLINED;
    if (call->input_elems > 0 && (input == NULL || (has_output && recv == NULL))) return DECLINED;
    uintptr_t addresses = (uintptr_t)input | (has_output ? (uintptr_t)recv : 0);
    if (call->input_elems > 0 && (addresses & (elem_bytes - 1)))
        return run_on_aligned_copy(call, input, recv);
    char *output = is_in_place && has_output ? (char *)recv + call->offset_elems * elem_bytes : recv;
    ringspanResult_t result = issue(call, input, output);
    if (result == ringspanSuccess && output != recv)
        memmove(recv, output, call->output_elems * elem_bytes);
    return conclude(call->group, call->collective, result);
}

/* Whether memory could hold that many of MPI's elements, which have at most 16 bytes. */
static bool is_length(int64_t count) { return count >= 0 && count <= INT64_MAX / 16; }

static int begin(call_t *call, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    return find_reduction(type, op, &call->how) ? find_group(comm, &call->group) : DECLINED;
}

int serve_reduce(collective_t collective, const void *send, void *recv, int64_t count,
                 MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm) {
    call_t call = {.collective = collective, .root = root};
    int code = begin(&call, type, op, comm);
    if (code != MPI_SUCCESS) return code;
    int rank = call.group->rank, size = call.group->size;
    if (!is_length(count) || root < 0 || root >= size) return DECLINED;
    call.input_elems = call.output_elems = (size_t)count * call.how.elems;
    if (collective == REDUCE && rank != root) {
        if (send == MPI_IN_PLACE) return DECLINED;
        call.output_elems = 0;
    } else if (collective == REDUCE_SCATTER_BLOCK) {
        if (__builtin_mul_overflow(count, size, &count) || !is_length(count)) return DECLINED;
        call.input_elems = call.output_elems * (size_t)size;
        call.offset_elems = call.output_elems * (size_t)rank;
    }
    return run(&call, send, recv);
}

int serve_reduce_scatter(const void *send, void *recv, list_t counts, MPI_Datatype type, MPI_Op op,
                         MPI_Comm comm) {
    call_t call = {.collective = REDUCE_SCATTER};
    int code = counts.start ? begin(&call, type, op, comm) : DECLINED;
    if (code != MPI_SUCCESS) return code;
    int64_t total = 0;
    for (int rank = 0; rank < call.group->size; rank++) {
        int64_t count = list_at(counts, rank);
        if (!is_length(count) || !is_length(total += count)) return DECLINED;
        size_t elems = call.group->counts[rank] = (size_t)count * call.how.elems;
        if (rank == call.group->rank) call.offset_elems = call.input_elems, call.output_elems = elems;
        call.input_elems += elems;
    }
    return run(&call, send, recv);
}
