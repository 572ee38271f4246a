/* Finds where the bytes of MPI's types lie, and packs them. */
#include <limits.h>
#include <pthread.h>

#include "shim.h"

/* In a type that spans no more than this, one byte can hold any offset. */
enum { SHORT_TYPE_BYTES = 256 };

static named_t named[64];
static int named_count;

/* Handles need not be constants, and an MPI that was built without Fortran lacks its types. */
void learn_types(void) {
    const struct {
        MPI_Datatype handle;
        family_t family;
    } all[] = {
        {MPI_DOUBLE, FLOAT},
        {MPI_FLOAT, FLOAT},
        {MPI_INT, SIGNED},
        {MPI_BYTE, BYTE},
        {MPI_CHAR, TEXT},
        {MPI_LONG, SIGNED},
        {MPI_LONG_LONG, SIGNED},
        {MPI_SHORT, SIGNED},
        {MPI_SIGNED_CHAR, SIGNED},
        {MPI_UNSIGNED, UNSIGNED},
        {MPI_UNSIGNED_LONG, UNSIGNED},
        {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
        {MPI_UNSIGNED_SHORT, UNSIGNED},
        {MPI_UNSIGNED_CHAR, UNSIGNED},
        {MPI_INT8_T, SIGNED},
        {MPI_INT16_T, SIGNED},
        {MPI_INT32_T, SIGNED},
        {MPI_INT64_T, SIGNED},
        {MPI_UINT8_T, UNSIGNED},
        {MPI_UINT16_T, UNSIGNED},
        {MPI_UINT32_T, UNSIGNED},
        {MPI_UINT64_T, UNSIGNED},
        {MPI_AINT, SIGNED},
        {MPI_OFFSET, SIGNED},
        {MPI_COUNT, SIGNED},
        {MPI_C_BOOL, BOOL},
        {MPI_CXX_BOOL, BOOL},
        {MPI_C_FLOAT_COMPLEX, COMPLEX},
        {MPI_C_DOUBLE_COMPLEX, COMPLEX},
        {MPI_CXX_FLOAT_COMPLEX, COMPLEX},
        {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
        {MPI_INTEGER, SIGNED},
        {MPI_REAL, FLOAT},
        {MPI_DOUBLE_PRECISION, FLOAT},
        {MPI_COMPLEX, COMPLEX},
        {MPI_DOUBLE_COMPLEX, COMPLEX},
#if defined MPI_INTEGER4 && defined MPI_INTEGER8
        {MPI_INTEGER4, SIGNED},
        {MPI_INTEGER8, SIGNED},
#endif
#if defined MPI_INTEGER1 && defined MPI_INTEGER2
        {MPI_INTEGER1, SIGNED},
        {MPI_INTEGER2, SIGNED},
#endif
#if defined MPI_COMPLEX8 && defined MPI_COMPLEX16
        {MPI_COMPLEX8, COMPLEX},
        {MPI_COMPLEX16, COMPLEX},
#endif
#if defined MPI_REAL4 && defined MPI_REAL8
        {MPI_REAL4, FLOAT},
        {MPI_REAL8, FLOAT},
#endif
    };
    _Static_assert(sizeof all / sizeof *all <= sizeof named / sizeof *named, "the table is full");
    named_count = 0;
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        int bytes = 0;
        if (all[i].handle != MPI_DATATYPE_NULL) PMPI_Type_size(all[i].handle, &bytes);
        if (bytes > 0) named[named_count++] = (named_t){all[i].handle, all[i].family, bytes};
    }
}

static const named_t *find_named(MPI_Datatype handle) {
    for (int i = 0; i < named_count; i++)
        if (named[i].handle == handle) return &named[i];
    return NULL;
}

/* Gives a type's combiner. Where MPI has the large-count form, only that takes every type. */
static int combiner_of(MPI_Datatype type) {
    int combiner = MPI_UNDEFINED;
#if MPI_VERSION >= 4
    MPI_Count ints, addresses, counts, types;
    PMPI_Type_get_envelope_c(type, &ints, &addresses, &counts, &types, &combiner);
#else
    int ints, addresses, types;
    PMPI_Type_get_envelope(type, &ints, &addresses, &types, &combiner);
#endif
    return combiner;
}

/* Whether a type's bytes are known to lie in their packed order. A size that equals the extent is not
 * enough for that, since a type may permute its parts. */
static bool keeps_order(MPI_Datatype type) {
    int combiner = combiner_of(type), length;
    if (combiner != MPI_COMBINER_DUP && combiner != MPI_COMBINER_CONTIGUOUS)
        return combiner == MPI_COMBINER_NAMED;
    MPI_Aint address;
    MPI_Datatype inner;
#if MPI_VERSION >= 4
    MPI_Count count;
    int code = PMPI_Type_get_contents_c(type, 1, 1, 1, 1, &length, &address, &count, &inner);
#else
    int code = PMPI_Type_get_contents(type, 1, 1, 1, &length, &address, &inner);
#endif
    if (code != MPI_SUCCESS) return false;
    bool keeps = keeps_order(inner);
    combiner = combiner_of(inner);
    bool is_predefined = combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL ||
                         combiner == MPI_COMBINER_F90_COMPLEX || combiner == MPI_COMBINER_F90_INTEGER;
    if (!is_predefined) PMPI_Type_free(&inner);
    return keeps;
}

void describe_type(MPI_Datatype handle, type_t *type) {
    type->handle = handle;
    type->named = find_named(handle);
    MPI_Count bytes = type->named ? type->named->bytes : 0;
    /* A send to nobody checks the type. Asking for its size would raise an error on MPI_COMM_WORLD. */
    if (!type->named && (handle == MPI_DATATYPE_NULL || private_self == MPI_COMM_NULL ||
                         PMPI_Send(&bytes, 1, handle, MPI_PROC_NULL, 0, private_self) ||
                         PMPI_Type_size_x(handle, &bytes) || bytes < 0)) {
        type->handle = MPI_DATATYPE_NULL;
        bytes = 0;
    }
    type->bytes = bytes;
}

/* Packs an element in which each byte holds its own offset, which shows where MPI takes each from. */
static int find_runs(type_t *type) {
    unsigned char offsets[SHORT_TYPE_BYTES], packed[SHORT_TYPE_BYTES];
    int position = 0, count = 0;
    for (int at = 0; at < type->span; at++) offsets[at] = (unsigned char)at;
    void *element = (void *)((uintptr_t)offsets - (uintptr_t)type->first);
    int code = PMPI_Pack(element, 1, type->handle, packed, sizeof packed, &position, private_self);
    if (code != MPI_SUCCESS || position != type->bytes) return code;
    for (int at = 0; at < position; at++) {
        if (at == 0 || packed[at] != packed[at - 1] + 1) {
            if (count == MOST_RUNS) return MPI_SUCCESS;
            type->runs[count++] = (run_t){.offset = packed[at]};
        }
        type->runs[count - 1].bytes++;
    }
    type->run_count = count;
    return MPI_SUCCESS;
}

int find_layout(type_t *type) {
    type->run_count = 0;
    if (type->named) {
        type->lower_bound = type->first = 0;
        type->extent = type->span = type->bytes;
        type->is_dense = true;
        return MPI_SUCCESS;
    }
    MPI_Count lower_bound, extent, first, span;
    int code;
    if ((code = PMPI_Type_get_extent_x(type->handle, &lower_bound, &extent)) ||
        (code = PMPI_Type_get_true_extent_x(type->handle, &first, &span)))
        return code;
    type->lower_bound = lower_bound;
    type->extent = extent;
    type->first = first;
    type->span = span;
    bool is_short = type->bytes <= SHORT_TYPE_BYTES && span <= SHORT_TYPE_BYTES;
    if (is_short && (code = find_runs(type))) return code;
    type->is_dense = type->bytes == extent && first == 0 &&
                     (is_short ? type->run_count == 1 : keeps_order(type->handle));
    return MPI_SUCCESS;
}

/* When this is inlined with a constant length, each copy is a single move. */
static inline void copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                                int64_t count, size_t bytes) {
    for (; count > 0; count--, to += to_stride, from += from_stride) memcpy(to, from, bytes);
}

/* It copies one run of many elements at a time, in blocks that stay in the cache until the next run. */
static void copy_runs(const type_t *type, uintptr_t elements, int64_t count, char *packed, bool packs) {
    const int64_t block = 128;
    int64_t to_stride = packs ? type->bytes : type->extent, from_stride = packs ? type->extent : type->bytes;
    for (int64_t done = 0; done < count; done += block) {
        int64_t some = count - done < block ? count - done : block;
        char *spread = (char *)(elements + (uintptr_t)(type->first + done * type->extent));
        char *flat = packed + done * type->bytes;
        for (const run_t *run = type->runs; run < type->runs + type->run_count; flat += run++->bytes) {
            char *to = packs ? flat : spread + run->offset, *from = packs ? spread + run->offset : flat;
            switch (run->bytes) {
            case 4: copy_strided(to, to_stride, from, from_stride, some, 4); break;
            case 8: copy_strided(to, to_stride, from, from_stride, some, 8); break;
            case 12: copy_strided(to, to_stride, from, from_stride, some, 12); break;
            default: copy_strided(to, to_stride, from, from_stride, some, run->bytes);
            }
        }
    }
}

typedef struct {
    void *start;
    int64_t count;
    MPI_Datatype type;
} message_t;

/* Unlike MPI_Pack, a message to oneself may hold an element of over 2 GiB. */
static int send_to_self(message_t from, message_t to) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&one_at_a_time);
#if MPI_VERSION >= 4
    int code = PMPI_Sendrecv_c(from.start, from.count, from.type, 0, 0, to.start, to.count,
                               to.type, 0, 0, private_self, MPI_STATUS_IGNORE);
#else
    /* The program's count came as an int, and `convert` has made the other fit one. */
    int code = PMPI_Sendrecv(from.start, (int)from.count, from.type, 0, 0, to.start,
                             (int)to.count, to.type, 0, 0, private_self, MPI_STATUS_IGNORE);
#endif
    pthread_mutex_unlock(&one_at_a_time);
    return code;
}

/* A type whose one element has that many bytes. They are in memory, so their count of GiB fits an int. */
static int make_long_type(int64_t bytes, MPI_Datatype *type) {
    const int64_t block = 1 << 30;
    int lengths[] = {(int)(bytes / block), (int)(bytes % block)};
    MPI_Aint places[] = {0, bytes - lengths[1]};
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_PACKED};
    int code = PMPI_Type_contiguous((int)block, MPI_PACKED, &parts[0]);
    if (code != MPI_SUCCESS) return code;
    code = PMPI_Type_create_struct(2, lengths, places, parts, type);
    PMPI_Type_free(&parts[0]);
    return code == MPI_SUCCESS ? PMPI_Type_commit(type) : code;
}

int convert(const type_t *type, uintptr_t address, int gpu, int64_t count, char *packed, bool packs) {
    int64_t bytes = count * type->bytes;
    void *elements = (void *)address;
    if (type->is_dense && gpu != HOST && gpu != AMD_GPU)
        return copy_with_gpu(gpu, elements, packed, (size_t)bytes, packs) ? MPI_SUCCESS : MPI_ERR_OTHER;
    if (type->is_dense && gpu == HOST) {
        memcpy(packs ? packed : elements, packs ? elements : packed, (size_t)bytes);
        return MPI_SUCCESS;
    }
    if (type->run_count > 0 && gpu == HOST) {
        copy_runs(type, address, count, packed, packs);
        return MPI_SUCCESS;
    }
    /* MPI packs the rest. If that is on a GPU, the program has an MPI that can read it. */
    message_t typed = {elements, count, type->handle}, flat = {packed, bytes, MPI_PACKED};
    if (bytes > INT_MAX) {
        flat.count = 1;
        int code = make_long_type(bytes, &flat.type);
        if (code != MPI_SUCCESS) return code;
    }
    int code = packs ? send_to_self(typed, flat) : send_to_self(flat, typed);
    if (bytes > INT_MAX) PMPI_Type_free(&flat.type);
    return code;
}
