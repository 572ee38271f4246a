/* A program that never calls MPI_Init, all of whose calls are left to MPI. Runs on 2 ranks. */
#include "../check.h"

int main(void) {
#if MPI_VERSION >= 4
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    use(comm);

    int own = rank + 1, all[2];
    FORWARDED(MPI_Allreduce(&own, all, 1, MPI_INT, MPI_SUM, comm));
    FORWARDED(MPI_Reduce(&own, all, 1, MPI_INT, MPI_SUM, 0, comm));
    FORWARDED(MPI_Gather(&own, 1, MPI_INT, all, 1, MPI_INT, 0, comm));
    FORWARDED(MPI_Scatter(all, 1, MPI_INT, &own, 1, MPI_INT, 0, comm));
    FORWARDED(MPI_Bcast(all, 2, MPI_INT, 0, comm));
    CHECK(all[0] == 1 && all[1] == 2);

    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    return MPI_Session_finalize(&session);
#else
    (void)calls;
    return 0;
#endif
}
