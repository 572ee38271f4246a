/* Serves the collectives that only move data, as bytes.
 *
 * Matching types have the same packed bytes, so no rank needs to know what its peers have passed. A
 * buffer whose parts lie packed already is used as it is; any other is *staged* through a copy.
 */
#include <stdlib.h>

#include "shim.h"

typedef struct {
    const buffer_t *buffer;
    type_t type;
    int parts;
    /* The packed parts, and the bytes in all of them and, if they differ, in each. */
    char *packed;
    size_t bytes, *part_bytes;
    bool is_staged;
} side_t;

static int64_t count_of(const side_t *side, int part) {
    return side->part_bytes ? list_at(side->buffer->counts, part) : side->buffer->count;
}

static size_t bytes_of(const side_t *side, int part) {
    return (size_t)(count_of(side, part) * side->type.bytes);
}

/* In integers, because a buffer may be MPI_BOTTOM. */
static uintptr_t address_of(const side_t *side, int part) {
    const buffer_t *buffer = side->buffer;
    uintptr_t index = side->part_bytes ? (uintptr_t)list_at(buffer->displacements, part)
                                       : (uintptr_t)part * (uintptr_t)buffer->count;
    return (uintptr_t)buffer->start + index * (uintptr_t)side->type.extent;
}

static size_t offset_of(const side_t *side, int part) {
    if (side->part_bytes == NULL) return (size_t)part * bytes_of(side, 0);
    size_t offset = 0;
    for (int before = 0; before < part; before++) offset += side->part_bytes[before];
    return offset;
}

/* Adds `times` parts of `count` elements to a side's bytes, if MPI would allow them. */
static bool add_parts(side_t *side, int64_t count, int times) {
    int64_t bytes;
    if (count < 0 || (count > 0 && side->type.handle == MPI_DATATYPE_NULL) ||
        __builtin_mul_overflow(count, side->type.bytes, &bytes) ||
        __builtin_mul_overflow(bytes, times, &bytes) ||
        __builtin_add_overflow(bytes, side->bytes, &bytes))
        return false;
    side->bytes = (size_t)bytes;
    return true;
}

static bool measure_uneven(side_t *side) {
    if (!side->buffer->counts.start || !side->buffer->displacements.start) return false;
    for (int part = 0; part < side->parts; part++) {
        size_t before = side->bytes;
        if (!add_parts(side, count_of(side, part), 1)) return false;
        side->part_bytes[part] = side->bytes - before;
        if (side->bytes == before) continue;
        if (before == 0) side->packed = (char *)address_of(side, part);
        side->is_staged |= address_of(side, part) != (uintptr_t)side->packed + before;
    }
    return true;
}

/* Says whether the buffer is valid. An uneven one keeps its parts' lengths in `room`. */
static bool measure(side_t *side, const buffer_t *buffer, int parts, size_t *room) {
    *side = (side_t){.buffer = buffer, .parts = parts, .packed = (char *)buffer->start};
    if (!describe_type(buffer->type, &side->type)) return false;
    side->part_bytes = buffer->counts.width ? room : NULL;
    if (!(side->part_bytes ? measure_uneven(side) : add_parts(side, buffer->count, parts)))
        return false;
    if (side->bytes == 0) return true;
    side->is_staged |= !side->type.is_dense;
    if (side->is_staged) side->packed = NULL;
    return buffer->start != MPI_IN_PLACE && (buffer->start != NULL || !side->type.is_dense);
}

static int stage(side_t *side) {
    return !side->is_staged || (side->packed = malloc(side->bytes)) ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

static void unstage(side_t *side) {
    if (side->is_staged) free(side->packed);
}

/* Packs or unpacks the parts from `first` up to `end`. */
static int copy_parts(const side_t *side, int first, int end, bool packs) {
    if (!side->is_staged) return MPI_SUCCESS;
    char *packed = side->packed + offset_of(side, first);
    for (int part = first; part < end; packed += bytes_of(side, part++)) {
        void *elements = (void *)address_of(side, part);
        int code = convert(&side->type, elements, count_of(side, part), packed, packs);
        if (code != MPI_SUCCESS) return code;
    }
    return MPI_SUCCESS;
}

static int fail_to_copy(const group_t *group, collective_t collective, int code) {
    const char *why = code == MPI_ERR_NO_MEM
                          ? "there is no memory for a packed copy of its buffer"
                          : "MPI cannot pack or unpack its datatype; is that committed?";
    return give_up(group, collective, code, why);
}

/* Hands the result to the program, unless the call has failed, and frees the copy. */
static int deliver(const group_t *group, collective_t collective, ringspanResult_t result,
                   side_t *side, bool receives) {
    int code = MPI_SUCCESS;
    if (result == ringspanSuccess && receives) code = copy_parts(side, 0, side->parts, false);
    unstage(side);
    if (code != MPI_SUCCESS) return fail_to_copy(group, collective, code);
    return conclude(group, collective, result);
}

static ringspanResult_t issue(const group_t *group, collective_t collective, const void *input,
                              const size_t *send_bytes, const side_t *to) {
    ringspanComm_t comm = group->comm;
    void *output = to->packed;
    switch (collective) {
    case ALLGATHER:
        return ringspanAllGather(input, output, bytes_of(to, 0), ringspanUint8, comm, RINGSPAN_HOST);
    case ALLGATHERV:
        return ringspanAllGatherv(input, output, to->part_bytes, ringspanUint8, comm, RINGSPAN_HOST);
    case ALLTOALL:
        return ringspanAlltoAll(input, output, bytes_of(to, 0), ringspanUint8, comm, RINGSPAN_HOST);
    default:
        return ringspanAlltoAllv(input, send_bytes, output, to->part_bytes, ringspanUint8, comm,
                                 RINGSPAN_HOST);
    }
}

int serve_exchange(collective_t collective, const buffer_t *send, const buffer_t *recv,
                   MPI_Comm comm) {
    group_t *group;
    int code = find_group(comm, &group);
    if (code != MPI_SUCCESS) return code;
    int rank = group->rank, size = group->size;
    bool gathers = collective == ALLGATHER || collective == ALLGATHERV;
    bool is_in_place = send->start == MPI_IN_PLACE;
    side_t to, from = {0};
    if (!measure(&to, recv, size, group->counts)) return DECLINED;
    if (!is_in_place) {
        if (!measure(&from, send, gathers ? 1 : size, group->counts + size)) return DECLINED;
        if (bytes_of(&from, gathers ? 0 : rank) != bytes_of(&to, rank))
            return give_up(group, collective, MPI_ERR_TRUNCATE,
                           "its counts and types give different lengths for what it sends itself "
                           "and what it receives from itself");
    }
    /* In place, what is sent starts out in the parts that will be received. */
    side_t *source = is_in_place ? &to : &from;
    int first = is_in_place && gathers ? rank : 0, end = gathers ? first + 1 : size;
    if ((code = stage(&to)) || (code = stage(&from)) || (code = copy_parts(source, first, end, true))) {
        unstage(&to), unstage(&from);
        return fail_to_copy(group, collective, code);
    }
    const char *input = first > 0 && to.bytes > 0 ? to.packed + offset_of(&to, first) : source->packed;
    ringspanResult_t result = issue(group, collective, input, source->part_bytes, &to);
    unstage(&from);
    return deliver(group, collective, result, &to, true);
}

int serve_bcast(const buffer_t *data, int root, MPI_Comm comm) {
    group_t *group;
    side_t side;
    int code = find_group(comm, &group);
    if (code != MPI_SUCCESS) return code;
    if (root < 0 || root >= group->size || !measure(&side, data, 1, NULL)) return DECLINED;
    bool is_root = group->rank == root;
    if ((code = stage(&side)) || (is_root && (code = copy_parts(&side, 0, 1, true)))) {
        unstage(&side);
        return fail_to_copy(group, BCAST, code);
    }
    ringspanResult_t result = ringspanBroadcast(side.packed, side.packed, side.bytes, ringspanUint8,
                                                root, group->comm, RINGSPAN_HOST);
    return deliver(group, BCAST, result, &side, !is_root);
}

int serve_barrier(MPI_Comm comm) {
    group_t *group;
    int code = find_group(comm, &group);
    return code == MPI_SUCCESS ? conclude(group, BARRIER, ringspanBarrier(group->comm)) : code;
}
