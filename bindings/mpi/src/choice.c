/* Leaves to MPI the calls that it makes faster, or that return earlier there. */
#include "shim.h"

/* An MPI sends shorter messages eagerly, so the root of a broadcast or a leaf of a reduction returns
 * before the others have come. Programs rely on that, and every call of Ringspan's waits for all. */
enum { MOST_EAGER_BYTES = 256 << 10 };

bool is_eager(int64_t count, const type_t *type) {
    int64_t bytes;
    return __builtin_mul_overflow(count, type->bytes, &bytes) || bytes <= MOST_EAGER_BYTES;
}

/* Ringspan plans a call with uneven shards or a custom operator afresh each time. That takes about a
 * microsecond, which a shorter vector than this does not win back. */
enum { LEAST_PLANNED_BYTES = 2 << 10 };
/* An uneven all-to-all also compares its counts first. No rank knows whether the others' shards are
 * short, so the ranks go by the mean of the previous calls, which they compare after this many. */
enum { LEAST_EXCHANGED_BYTES = 16 << 10, EXCHANGES_FOR_EACH_VOTE = 32 };

static int choose_for_exchange(group_t *group, size_t bytes) {
    if (group->exchanges > 0 && group->exchanges % EXCHANGES_FOR_EACH_VOTE == 0) {
        int code = agree(group, &group->exchanged_bytes);
        if (code != MPI_SUCCESS) return code;
        group->has_short_exchanges = group->exchanged_bytes < EXCHANGES_FOR_EACH_VOTE * LEAST_EXCHANGED_BYTES;
        group->exchanged_bytes = 0;
    }
    group->exchanges++;
    group->exchanged_bytes += (int64_t)(bytes < INT32_MAX ? bytes : INT32_MAX);
    return group->has_short_exchanges ? DECLINED : MPI_SUCCESS;
}

int choose(const call_t *call) {
    collective_t kind = call->collective;
    size_t vector_bytes = call->reduction ? call->from.bytes : call->to.bytes;
    size_t most = call->from.bytes > call->to.bytes ? call->from.bytes : call->to.bytes;
    bool is_planned = kind == ALLGATHERV || kind == REDUCE_SCATTER || (call->reduction && call->reduction->is_custom);
    if (is_planned && vector_bytes < LEAST_PLANNED_BYTES) return DECLINED;
    int code = enter_group(call->group, most);
    return code == MPI_SUCCESS && kind == ALLTOALLV ? choose_for_exchange(call->group, most) : code;
}
