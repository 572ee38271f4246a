/* Sums an array over all ranks.
 *
 *   cc all_reduce.c $(pkg-config --cflags --libs ringspan) -o all_reduce
 *   ringspan run --ranks 4 -- ./all_reduce
 */
#include <ringspan.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1000 };

static void check(ringspanResult_t result) {
    if (result == ringspanSuccess) return;
    fprintf(stderr, "%s: %s\n", ringspanGetErrorString(result), ringspanGetLastError());
    exit(1);
}

int main(void) {
    ringspanComm_t comm;
    int rank, size;
    check(ringspanCommInitFromEnv(&comm));
    check(ringspanCommUserRank(comm, &rank));
    check(ringspanCommCount(comm, &size));

    float data[COUNT];
    for (int i = 0; i < COUNT; i++) data[i] = (float)(rank + 1);
    check(ringspanAllReduce(data, data, COUNT, ringspanFloat32, ringspanSum, comm, RINGSPAN_HOST));
    printf("rank %d of %d has the sum %g\n", rank, size, data[COUNT - 1]);

    check(ringspanCommDestroy(comm));
    return 0;
}
