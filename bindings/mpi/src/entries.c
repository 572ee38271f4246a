/* The functions that take the place of MPI's. */
#include "shim.h"

int MPI_Init(int *argc, char ***argv) {
    int code = PMPI_Init(argc, argv);
    if (code == MPI_SUCCESS) start_session();
    return code;
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    int code = PMPI_Init_thread(argc, argv, required, provided);
    if (code == MPI_SUCCESS) start_session();
    return code;
}

int MPI_Barrier(MPI_Comm comm) {
    int code = serve_barrier(comm);
    return tally(BARRIER, code) ? code : PMPI_Barrier(comm);
}

#define EVEN(start_, count_, type_) &(buffer_t){.start = start_, .type = type_, .count = count_}
#define UNEVEN(start, counts, displacements, type) \
    &(buffer_t){start, type, 0, LIST(counts), LIST(displacements)}

#define FORM(name) name
#define COUNT int
#define DISPLACEMENT int
#include "forms.h"

/* One rank may use the large-count form of a call while another does not. */
#if MPI_VERSION >= 4
#define FORM(name) name##_c
#define COUNT MPI_Count
#define DISPLACEMENT MPI_Aint
#include "forms.h"
#endif
