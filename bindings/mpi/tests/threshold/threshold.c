/* A mistake that the ranks cannot compare: only rank 0's broadcast is long enough to be served, and rank 1
 * waits for it inside MPI. With RINGSPAN_TIMEOUT set, rank 0 must fail and end the job. Runs on 2 ranks. */
#include "../check.h"

int main(void) {
    static char data[LONG_BYTES];
    MPI_Init(NULL, NULL);
    use(MPI_COMM_WORLD);
    SERVED(MPI_Barrier(MPI_COMM_WORLD));
    MPI_Bcast(data, rank == 0 ? LONG_BYTES : 8, MPI_BYTE, 0, MPI_COMM_WORLD);
    return MPI_Finalize();
}
