/* Finds Ringspan's type and operator for a reduction, and the bytes of any other type. */
#include <limits.h>
#include <pthread.h>

#include "shim.h"

typedef enum { FLOAT, COMPLEX, SIGNED, UNSIGNED, BYTE, BOOL, TEXT } family_t;

typedef struct {
    MPI_Datatype handle;
    family_t family;
    int bytes;
} named_t;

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

static bool find_operator(family_t family, MPI_Op op, ringspanRedOp_t *found) {
    bool is_integer = family == SIGNED || family == UNSIGNED;
    bool is_real = is_integer || family == FLOAT, has_bits = is_integer || family == BYTE;
    if (op == MPI_SUM) return *found = ringspanSum, is_real || family == COMPLEX;
    if (op == MPI_MAX) return *found = ringspanMax, is_real;
    if (op == MPI_MIN) return *found = ringspanMin, is_real;
    if (op == MPI_PROD) return *found = ringspanProd, is_real;
    if (op == MPI_BAND) return *found = ringspanBitAnd, has_bits;
    if (op == MPI_BOR) return *found = ringspanBitOr, has_bits;
    if (op == MPI_BXOR) return *found = ringspanBitXor, has_bits;
    /* A bool is 0 or 1, whereas a true integer may have any bits. */
    if (op == MPI_LAND) return *found = ringspanBitAnd, family == BOOL;
    if (op == MPI_LOR) return *found = ringspanBitOr, family == BOOL;
    if (op == MPI_LXOR) return *found = ringspanBitXor, family == BOOL;
    return false;
}

static bool find_element(family_t family, size_t bytes, ringspanDataType_t *found) {
    if (family == FLOAT || family == COMPLEX) {
        *found = bytes == 4 ? ringspanFloat32 : ringspanFloat64;
        return bytes == 4 || bytes == 8;
    }
    bool is_signed = family == SIGNED;
    switch (bytes) {
    case 1: return *found = is_signed ? ringspanInt8 : ringspanUint8, true;
    case 2: return *found = is_signed ? ringspanInt16 : ringspanUint16, true;
    case 4: return *found = is_signed ? ringspanInt32 : ringspanUint32, true;
    case 8: return *found = is_signed ? ringspanInt64 : ringspanUint64, true;
    default: return false;
    }
}

bool find_reduction(MPI_Datatype type, MPI_Op op, reduction_t *reduction) {
    const named_t *known = find_named(type);
    if (known == NULL) return false;
    reduction->elems = known->family == COMPLEX ? 2 : 1;
    reduction->elem_bytes = known->family == COMPLEX ? known->bytes / 2 : known->bytes;
    return find_operator(known->family, op, &reduction->op) &&
           find_element(known->family, reduction->elem_bytes, &reduction->type);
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

/* A size that equals the extent does not show this, since a type may permute its parts. */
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

bool describe_type(MPI_Datatype handle, type_t *type) {
    const named_t *known = find_named(handle);
    if (known || handle == MPI_DATATYPE_NULL) {
        int bytes = known ? known->bytes : 0;
        *type = (type_t){handle, bytes, bytes, true};
        return true;
    }
    MPI_Count bytes, lower, extent;
    if (PMPI_Type_size_x(handle, &bytes) != MPI_SUCCESS || bytes < 0 ||
        PMPI_Type_get_extent_x(handle, &lower, &extent) != MPI_SUCCESS)
        return false;
    *type = (type_t){handle, bytes, extent, bytes == extent && keeps_order(handle)};
    return true;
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

/* One element of that many bytes, which exist and so are fewer than 2^61. */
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

int convert(const type_t *type, void *elements, int64_t count, void *packed, bool packs) {
    int64_t bytes = count * type->bytes;
    if (bytes == 0) return MPI_SUCCESS;
    if (type->is_dense) {
        memcpy(packs ? packed : elements, packs ? elements : packed, (size_t)bytes);
        return MPI_SUCCESS;
    }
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
