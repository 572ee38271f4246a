/* The stand-in's collectives. Only a fault makes one of these calls wait. */

#include <string.h>

#include "standin.h"

/* The operations that have completed in this process, once for each rank. */
_Atomic uint64_t sharp_standin_served;

static int begin(struct sharp_coll_comm *comm, const char *name)
{
    comm->context->started++;
    /* A group that was not allocated at the start needs the other ranks now. */
    if (!comm->allocated && comm->context->spec.oob_colls.barrier(comm->oob))
        return SHARP_COLL_EOOB;
    comm->allocated = true;
    return enter(comm->context, name);
}

static int post(struct sharp_coll_comm *comm, struct call call, struct sharp_coll_data_desc input,
                struct sharp_coll_data_desc output, void **result)
{
    struct sharp_coll_context *context = comm->context;
    struct request *request = &comm->requests[comm->posted % MAX_REQUESTS];
    if (request->state != FREE)
        return TOO_MANY;
    bool needs_streaming = call.kind == REDUCE_SCATTER || call.kind == ALL_GATHER;
    if (needs_streaming && !context->streaming)
        block();
    bool streams =
        context->streaming && (call.forces_streaming || call.output_bytes >= STREAMING_BYTES);
    bool has_type = call.kind == BARRIER || (offered_dtypes(context) >> call.dtype & 1);
    if (!has_type || (needs_streaming && !streams))
        return SHARP_COLL_ENOT_SUPP;
    if (call.dtype == SHARP_DTYPE_UNSIGNED_SHORT && suffers(context, WRONG_SIGN))
        call.dtype = SHARP_DTYPE_SHORT;

    struct cell *cell = &comm->cells[context->spec.world_rank][comm->posted % CELLS];
    cell->call = call;
    read_buffer(&input, cell->data, call.input_bytes);
    cell->number = ++comm->posted;

    bool stuck = suffers(context, HANG) || suffers(context, LATE) ||
                 (streams && suffers(context, STUCK_STREAMING));
    *request = (struct request){
        .context = context, .state = stuck ? STUCK : PENDING, .input = input, .output = output};
    if (call.output_bytes && output.mem_type == SHARP_MEM_TYPE_HOST && suffers(context, LATE))
        keep_writing(request);
    *result = request;
    return SHARP_COLL_SUCCESS;
}

int sharp_coll_do_barrier_nb(struct sharp_coll_comm *comm, void **request)
{
    int status = begin(comm, "do_barrier_nb");
    struct sharp_coll_data_desc none = {0};
    return status < 0 ? status : post(comm, (struct call){.kind = BARRIER}, none, none, request);
}

/* Posts a reduction whose input is `shards` times as long as its output. */
static int post_reduction(struct sharp_coll_comm *comm, int kind,
                          const struct sharp_coll_reduce_spec *spec, size_t shards, void **request)
{
    bool forces_streaming = spec->aggr_mode == SHARP_AGGREGATION_STREAMING;
    if (spec->unused || (spec->aggr_mode != SHARP_AGGREGATION_NONE && !forces_streaming))
        return INVALID;
    if (!can_reduce(spec->dtype, spec->op))
        return SHARP_COLL_ENOT_SUPP;
    size_t width = dtype_bytes(spec->dtype), bytes = spec->length * width;
    int status;
    if ((status = check_buffer(comm->context, &spec->sbuf_desc, bytes * shards)) < 0 ||
        (status = check_buffer(comm->context, &spec->rbuf_desc, bytes)) < 0)
        return status;
    if (suffers(comm->context, WHOLE_LENGTH))
        bytes = spec->length / shards * width;
    struct call call = {kind, spec->dtype, spec->op, bytes * shards, bytes, forces_streaming};
    return post(comm, call, spec->sbuf_desc, spec->rbuf_desc, request);
}

int sharp_coll_do_allreduce_nb(struct sharp_coll_comm *comm, struct sharp_coll_reduce_spec *spec,
                               void **request)
{
    int status = begin(comm, "do_allreduce_nb");
    return status < 0 ? status : post_reduction(comm, ALL_REDUCE, spec, 1, request);
}

int sharp_coll_do_reduce_scatter_nb(struct sharp_coll_comm *comm,
                                    struct sharp_coll_reduce_spec *spec, void **request)
{
    int status = begin(comm, "do_reduce_scatter_nb"), ranks = comm->context->spec.world_size;
    return status < 0 ? status : post_reduction(comm, REDUCE_SCATTER, spec, ranks, request);
}

int sharp_coll_do_allgather_nb(struct sharp_coll_comm *comm, struct sharp_coll_gather_spec *spec,
                               void **request)
{
    size_t bytes = spec->size * dtype_bytes(spec->dtype);
    size_t all_bytes = bytes * comm->context->spec.world_size;
    int status;
    if ((status = begin(comm, "do_allgather_nb")) < 0 ||
        (status = check_buffer(comm->context, &spec->sbuf_desc, bytes)) < 0 ||
        (status = check_buffer(comm->context, &spec->rbuf_desc, all_bytes)) < 0)
        return status;
    if (spec->unused)
        return INVALID;
    struct call call = {
        .kind = ALL_GATHER, .dtype = spec->dtype, .input_bytes = bytes, .output_bytes = all_bytes};
    return post(comm, call, spec->sbuf_desc, spec->rbuf_desc, request);
}

static bool same_call(const struct call *a, const struct call *b)
{
    return a->kind == b->kind && a->dtype == b->dtype && a->op == b->op &&
           a->input_bytes == b->input_bytes;
}

/* Completes the oldest operation, if every rank has posted the same one. */
static bool complete_next(struct sharp_coll_context *context)
{
    struct sharp_coll_comm *comm = &context->comm;
    struct request *request = &comm->requests[comm->completed % MAX_REQUESTS];
    if (request->state != PENDING)
        return false;
    int me = context->spec.world_rank, ranks = context->spec.world_size;
    size_t index = comm->completed % CELLS;
    const struct call call = comm->cells[me][index].call;
    for (int rank = 0; rank < ranks; rank++) {
        const struct cell *cell = &comm->cells[rank][index];
        if (cell->number != comm->completed + 1 || !same_call(&cell->call, &call))
            return false;
    }

    /* A NIC could have read the input at any time until now. */
    char *copy = (char *)context->copy;
    read_buffer(&request->input, copy, call.input_bytes);
    if (memcmp(copy, comm->cells[me][index].data, call.input_bytes))
        die("an input changed before its operation completed");
    size_t offset = call.kind == REDUCE_SCATTER ? me * call.output_bytes : 0;
    for (int rank = 0; call.kind != BARRIER && rank < ranks; rank++) {
        const char *data = comm->cells[rank][index].data + offset;
        if (call.kind == ALL_GATHER)
            memcpy(copy + rank * call.input_bytes, data, call.input_bytes);
        else if (rank == 0)
            memcpy(copy, data, call.output_bytes);
        else
            reduce(call.dtype, call.op, copy, data,
                   call.output_bytes / dtype_bytes(call.dtype));
    }
    write_buffer(&request->output, copy, call.output_bytes);
    request->state = COMPLETE;
    comm->completed++;
    sharp_standin_served++;
    return true;
}

int sharp_coll_progress(struct sharp_coll_context *context)
{
    int status = enter(context, "progress");
    while (status >= 0 && complete_next(context))
        continue;
    return status;
}

/* Like the real call it has no way to report an error, so a failing one says "not yet". */
int sharp_coll_req_test(void *handle)
{
    struct request *request = handle;
    if (request->state == FREE)
        die("a freed request was tested");
    return enter(request->context, "req_test") >= 0 && request->state == COMPLETE;
}

int sharp_coll_req_free(void *handle)
{
    struct request *request = handle;
    if (request->state != COMPLETE)
        die("a request was freed before it completed, or twice");
    int status = enter(request->context, "req_free");
    if (status >= 0)
        request->state = FREE;
    return status;
}
