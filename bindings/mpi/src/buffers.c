/* Turns a buffer of MPI's into an array of bytes for Ringspan.
 *
 * Matching types have the same packed bytes, so no rank needs to know what its peers have passed. A
 * buffer whose parts lie packed already is used as it is, and so is one of an uneven all-to-all that
 * has gaps only between its parts. Any other is staged through a packed copy.
 */
#include <stdlib.h>

#include "shim.h"

/* Ringspan may pin all of an array for a NIC. So it is given none that is mostly gaps, as when parts
 * with absolute addresses lie in different allocations. */
enum { MOST_SPAN_FOR_EACH_BYTE = 16 };

static int64_t count_of(const side_t *side, int part) {
    return side->part_bytes ? list_at(side->buffer.counts, part) : side->buffer.count;
}

size_t bytes_of(const side_t *side, int part) {
    return (size_t)(count_of(side, part) * side->type.bytes);
}

/* In integers, because a buffer may be MPI_BOTTOM. */
static uintptr_t address_of(const side_t *side, int part) {
    const buffer_t *buffer = &side->buffer;
    uintptr_t index = side->part_bytes ? (uintptr_t)list_at(buffer->displacements, part)
                                       : (uintptr_t)part * (uintptr_t)buffer->count;
    return (uintptr_t)buffer->start + index * (uintptr_t)side->type.extent;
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

static bool add_uneven_parts(side_t *side) {
    if (!side->buffer.counts.start || !side->buffer.displacements.start) return false;
    for (int part = 0; part < side->parts; part++) {
        if (!add_parts(side, count_of(side, part), 1)) return false;
        side->part_bytes[part] = bytes_of(side, part);
    }
    return true;
}

bool measure(side_t *side, const buffer_t *buffer, const type_t *type, int parts, size_t *room) {
    side->buffer = *buffer;
    side->type = *type;
    side->parts = parts;
    if (buffer->counts.width) {
        side->part_bytes = room;
        side->part_starts = room + parts;
    }
    return (side->part_bytes ? add_uneven_parts(side) : add_parts(side, buffer->count, parts)) &&
           (side->bytes == 0 || buffer->start != MPI_IN_PLACE);
}

void take_part(const side_t *whole, int part, side_t *side) {
    side->buffer = (buffer_t){
        .start = (void *)address_of(whole, part),
        .type = whole->buffer.type,
        .count = count_of(whole, part),
    };
    side->type = whole->type;
    side->parts = 1;
    side->bytes = bytes_of(whole, part);
}

/* Finds the memory that holds all parts of an uneven side, and says whether it can be used as it is. */
static bool find_span(side_t *side) {
    uintptr_t low = UINTPTR_MAX, high = 0;
    bool is_packed = true;
    for (int part = 0; part < side->parts; part++) {
        if (side->part_bytes[part] == 0) continue;
        uintptr_t start = address_of(side, part), end = start + side->part_bytes[part];
        is_packed &= low == UINTPTR_MAX || start == high;
        if (start < low) low = start;
        if (end > high) high = end;
    }
    for (int part = 0; part < side->parts; part++) side->part_starts[part] = address_of(side, part) - low;
    side->data = (char *)low;
    side->span_bytes = high - low;
    return is_packed || (side->may_have_gaps && side->span_bytes / MOST_SPAN_FOR_EACH_BYTE <= side->bytes);
}

int locate(side_t *side) {
    side->gpu = HOST;
    if (side->bytes == 0) return MPI_SUCCESS;
    int code = find_layout(&side->type);
    if (code != MPI_SUCCESS) return code;
    side->data = (char *)side->buffer.start;
    side->span_bytes = side->bytes;
    if (side->part_bytes && !find_span(side)) side->is_staged = true;
    if (!side->type.is_dense) side->is_staged = true;
    uintptr_t first_byte = (uintptr_t)side->data + (uintptr_t)side->type.first;
    side->gpu = gpu_holding(first_byte);
    return first_byte == 0 ? MPI_ERR_BUFFER : MPI_SUCCESS;
}

void trim_stage(stage_t *memory, size_t most_bytes) {
    if (memory->bytes <= most_bytes) return;
    free(memory->start);
    *memory = (stage_t){0};
}

int stage(side_t *side, stage_t *memory) {
    if (!side->is_staged || side->bytes == 0) return MPI_SUCCESS;
    size_t start = 0;
    for (int part = 0; side->part_bytes && part < side->parts; start += side->part_bytes[part++])
        side->part_starts[part] = start;
    if (memory->bytes < side->bytes) {
        trim_stage(memory, 0);
        if ((memory->start = malloc(side->bytes)) == NULL) return MPI_ERR_NO_MEM;
        memory->bytes = side->bytes;
    }
    side->data = memory->start;
    return MPI_SUCCESS;
}

int copy_parts(const side_t *side, bool packs) {
    if (!side->is_staged || side->bytes == 0) return MPI_SUCCESS;
    char *packed = side->data;
    for (int part = 0; part < side->parts; packed += bytes_of(side, part++)) {
        if (bytes_of(side, part) == 0) continue;
        /* With absolute addresses, each part may be in another kind of memory. */
        uintptr_t elements = address_of(side, part);
        int gpu = gpu_holding(elements + (uintptr_t)side->type.first);
        int code = convert(&side->type, elements, gpu, count_of(side, part), packed, packs);
        if (code != MPI_SUCCESS) return code;
    }
    return MPI_SUCCESS;
}
