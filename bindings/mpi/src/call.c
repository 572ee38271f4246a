/* Runs a call: stages the sides that Ringspan cannot use where they are, and delivers the result. */
#include "shim.h"

/* A group keeps the memory of a staged copy that is no larger than this. */
enum { MOST_KEPT_BYTES = 32 << 20 };

static bool is_direct(const side_t *side) { return side->bytes > 0 && !side->is_staged; }

static bool do_sides_overlap(const side_t *from, const side_t *to) {
    uintptr_t input = (uintptr_t)from->data, output = (uintptr_t)to->data;
    return is_direct(from) && is_direct(to) && input < output + to->span_bytes &&
           output < input + from->span_bytes;
}

/* The standard forbids passing one buffer twice in place of MPI_IN_PLACE. Open MPI lets these pass, and
 * programs have come to rely on it. */
static bool passes_for_in_place(const call_t *call) {
    collective_t kind = call->collective;
    return mpi_allows_aliasing && (kind == ALLGATHER || kind == ALLGATHERV || kind == GATHER ||
                                   (kind == ALLREDUCE && call->from.buffer.count == 1));
}

/* Gives the GPU on which the call runs, or HOST, and marks the sides that are not there as staged. */
static int choose_memory(call_t *call) {
    side_t *sides[] = {&call->from, &call->to};
    const reduction_t *reduction = call->reduction;
    int gpu = call->to.bytes > 0 ? call->to.gpu : call->from.gpu, kept = call->group->gpu;
    if (gpu == AMD_GPU || (reduction && reduction->is_custom) || (kept != HOST && kept != gpu)) gpu = HOST;
    for (int i = 0; i < 2; i++) {
        side_t *side = sides[i];
        /* MPI lets a buffer have any address, as in a packed struct. */
        if (reduction) side->is_staged |= ((uintptr_t)side->data & (reduction->alignment - 1)) != 0;
        if (side->bytes > 0 && (side->is_staged || side->gpu != gpu)) gpu = HOST;
    }
    for (int i = 0; i < 2; i++) sides[i]->is_staged |= sides[i]->gpu != gpu;
    return gpu;
}

/* Gives an MPI error code. */
static int prepare(call_t *call, ringspanStream_t *stream) {
    int code, gpu = choose_memory(call);
    *stream = gpu == HOST ? RINGSPAN_HOST : stream_of(gpu);
    if (*stream == NULL) return MPI_ERR_OTHER;
    if (gpu != HOST) call->group->gpu = gpu;
    stage_t *stages = call->group->stages;
    if ((code = stage(&call->from, &stages[0])) || (code = stage(&call->to, &stages[1])) ||
        (code = copy_parts(&call->from, true)))
        return code;
    return call->reduction ? open_reduction(call->reduction, &call->from) : MPI_SUCCESS;
}

static int run(call_t *call) {
    side_t *from = &call->from, *to = &call->to;
    if (locate(to) != MPI_SUCCESS) return refuse(call, DECLINED, "the receive buffer is invalid");
    if (call->is_in_place && from->parts == 0) take_part(to, call->group->rank, from);
    if (locate(from) != MPI_SUCCESS) return refuse(call, DECLINED, "the send buffer is invalid");
    if (!call->is_in_place && do_sides_overlap(from, to)) {
        /* The parts of one side may lie in the other's gaps. */
        if (from->span_bytes > from->bytes || to->span_bytes > to->bytes) from->is_staged = true;
        else if (passes_for_in_place(call)) call->is_in_place = true;
        else return refuse(call, DECLINED, "the send buffer overlaps the receive buffer");
    }

    ringspanStream_t stream;
    int code = prepare(call, &stream);
    if (code == MPI_ERR_NO_MEM) return refuse(call, DECLINED, "there is no memory to copy a buffer");
    if (code != MPI_SUCCESS) return refuse(call, DECLINED, "the send buffer cannot be read");

    ringspanResult_t result = call->issue(call, stream);
    if (call->reduction) code = close_reduction(call->reduction);
    if (result != ringspanSuccess) return fail(call, result);
    if (code == MPI_SUCCESS && !call->discards_output) code = copy_parts(to, false);
    return code == MPI_SUCCESS ? code : raise_error(call->group, code);
}

int serve(call_t *call) {
    int code = choose(call);
    if (code != MPI_SUCCESS) return code;
    if (call->sent_to_self != call->received_from_self)
        return refuse(call, call->sent_to_self > call->received_from_self ? MPI_ERR_TRUNCATE : DECLINED,
                      "the counts and types give different lengths for what the rank sends itself "
                      "and what it receives from itself");
    code = run(call);
    for (int i = 0; i < 2; i++) trim_stage(&call->group->stages[i], MOST_KEPT_BYTES);
    return code;
}
