/* The collectives that have counts. entries.c includes this once for each width of those. */

int FORM(MPI_Allreduce)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op,
                        MPI_Comm comm) {
    int code = serve_reduce(ALLREDUCE, send, recv, count, type, op, 0, comm);
    if (tally(ALLREDUCE, code)) return code;
    return FORM(PMPI_Allreduce)(send, recv, count, type, op, comm);
}

int FORM(MPI_Reduce)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op,
                     int root, MPI_Comm comm) {
    int code = serve_reduce(REDUCE, send, recv, count, type, op, root, comm);
    if (tally(REDUCE, code)) return code;
    return FORM(PMPI_Reduce)(send, recv, count, type, op, root, comm);
}

int FORM(MPI_Reduce_scatter_block)(const void *send, void *recv, COUNT count, MPI_Datatype type,
                                   MPI_Op op, MPI_Comm comm) {
    int code = serve_reduce(REDUCE_SCATTER_BLOCK, send, recv, count, type, op, 0, comm);
    if (tally(REDUCE_SCATTER_BLOCK, code)) return code;
    return FORM(PMPI_Reduce_scatter_block)(send, recv, count, type, op, comm);
}

int FORM(MPI_Reduce_scatter)(const void *send, void *recv, const COUNT counts[], MPI_Datatype type,
                             MPI_Op op, MPI_Comm comm) {
    int code = serve_reduce_scatter(send, recv, LIST(counts), type, op, comm);
    if (tally(REDUCE_SCATTER, code)) return code;
    return FORM(PMPI_Reduce_scatter)(send, recv, counts, type, op, comm);
}

int FORM(MPI_Allgather)(const void *send, COUNT send_count, MPI_Datatype send_type, void *recv,
                        COUNT recv_count, MPI_Datatype recv_type, MPI_Comm comm) {
    int code = serve_exchange(ALLGATHER, EVEN(send, send_count, send_type),
                              EVEN(recv, recv_count, recv_type), comm);
    if (tally(ALLGATHER, code)) return code;
    return FORM(PMPI_Allgather)(send, send_count, send_type, recv, recv_count, recv_type, comm);
}

int FORM(MPI_Allgatherv)(const void *send, COUNT send_count, MPI_Datatype send_type, void *recv,
                         const COUNT recv_counts[], const DISPLACEMENT recv_places[],
                         MPI_Datatype recv_type, MPI_Comm comm) {
    int code = serve_exchange(ALLGATHERV, EVEN(send, send_count, send_type),
                              UNEVEN(recv, recv_counts, recv_places, recv_type), comm);
    if (tally(ALLGATHERV, code)) return code;
    return FORM(PMPI_Allgatherv)(send, send_count, send_type, recv, recv_counts, recv_places,
                                 recv_type, comm);
}

int FORM(MPI_Alltoall)(const void *send, COUNT send_count, MPI_Datatype send_type, void *recv,
                       COUNT recv_count, MPI_Datatype recv_type, MPI_Comm comm) {
    int code = serve_exchange(ALLTOALL, EVEN(send, send_count, send_type),
                              EVEN(recv, recv_count, recv_type), comm);
    if (tally(ALLTOALL, code)) return code;
    return FORM(PMPI_Alltoall)(send, send_count, send_type, recv, recv_count, recv_type, comm);
}

int FORM(MPI_Alltoallv)(const void *send, const COUNT send_counts[],
                        const DISPLACEMENT send_places[], MPI_Datatype send_type, void *recv,
                        const COUNT recv_counts[], const DISPLACEMENT recv_places[],
                        MPI_Datatype recv_type, MPI_Comm comm) {
    int code = serve_exchange(ALLTOALLV, UNEVEN(send, send_counts, send_places, send_type),
                              UNEVEN(recv, recv_counts, recv_places, recv_type), comm);
    if (tally(ALLTOALLV, code)) return code;
    return FORM(PMPI_Alltoallv)(send, send_counts, send_places, send_type, recv, recv_counts,
                                recv_places, recv_type, comm);
}

int FORM(MPI_Bcast)(void *data, COUNT count, MPI_Datatype type, int root, MPI_Comm comm) {
    int code = serve_bcast(EVEN(data, count, type), root, comm);
    if (tally(BCAST, code)) return code;
    return FORM(PMPI_Bcast)(data, count, type, root, comm);
}

#undef FORM
#undef COUNT
#undef DISPLACEMENT
