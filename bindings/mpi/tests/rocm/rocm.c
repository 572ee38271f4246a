/* Buffers that a stand-in for ROCm calls an AMD GPU's, on which the host faults. Runs on 2 ranks.
 *
 *   rocm STANDIN...
 *
 * It loads the runtimes after its first call, and initialises only the last. Link it with -rdynamic.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../check.h"
#include "standin.h"

#define WORLD MPI_COMM_WORLD
enum { N = LONG_BYTES / sizeof(int), INTS = 4 * N, BYTES = INTS * sizeof(int) };
static int host[INTS], *gpu, protection = PROT_READ | PROT_WRITE, copies;

/* The machine seems to have AMD's driver. */
int access(const char *path, int mode) {
    return strcmp(path, "/dev/kfd") == 0 ? 0 : faccessat(AT_FDCWD, path, mode, 0);
}

static void reveal(void) { CHECK(mprotect(gpu, BYTES, PROT_READ | PROT_WRITE) == 0); }
static void hide(void) { CHECK(mprotect(gpu, BYTES, protection) == 0); }

/* MPI can reach the memory, as one that is built for ROCm can. */
#define REACHES_THE_GPU(name, count_t)                                                                   \
    int name(const void *from, count_t from_count, MPI_Datatype from_type, int receiver, int send_tag,   \
             void *to, count_t to_count, MPI_Datatype to_type, int sender, int recv_tag, MPI_Comm comm,  \
             MPI_Status *status) {                                                                       \
        __typeof__(&name) real = dlsym(RTLD_NEXT, #name);                                                \
        copies++;                                                                                        \
        reveal();                                                                                        \
        int code = real(from, from_count, from_type, receiver, send_tag, to, to_count, to_type, sender,  \
                        recv_tag, comm, status);                                                         \
        hide();                                                                                          \
        return code;                                                                                     \
    }
#if MPI_VERSION >= 4
REACHES_THE_GPU(PMPI_Sendrecv_c, MPI_Count)
#else
REACHES_THE_GPU(PMPI_Sendrecv, int)
#endif

static void refill(void) {
    reveal();
    for (int at = 0; at < INTS; at++) host[at] = gpu[at] = at + rank;
    hide();
}

/* Element `at` of N from `data` on is `step * at + start`. */
static void holds(const int *data, int step, int start) {
    reveal();
    for (int at = 0; at < N; at++) CHECK(data[at] == step * at + start);
    hide();
}

static void try(int *input, int *output) {
    refill();
    SERVED(MPI_Allreduce(input, output + 2 * N, N, MPI_INT, MPI_SUM, WORLD));
    holds(output + 2 * N, 2, 1);
    SERVED(MPI_Bcast(output, N, MPI_INT, 1, WORLD));
    holds(output, 1, 1);

    refill();
    SERVED(MPI_Allreduce(MPI_IN_PLACE, output, N, MPI_INT, MPI_SUM, WORLD));
    holds(output, 2, 1);

    refill();
    int counts[] = {N, N}, reversed[] = {N, 0};
    SERVED(MPI_Alltoallv(input, counts, reversed, MPI_INT, output + 2 * N, counts, reversed, MPI_INT, WORLD));
    holds(output + 2 * N, 1, reversed[rank] + 1);

    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    SERVED(MPI_Allgather(input, N, spaced, output + 2 * N, N, MPI_INT, WORLD));
    holds(output + 3 * N, 2, 1);
    MPI_Type_free(&spaced);
}

int main(int argc, char **argv) {
    gpu = mmap(NULL, BYTES, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Init(NULL, NULL);
    use(WORLD);
    CHECK(size == 2 && argc > 1 && gpu != MAP_FAILED);
    try(host, host);
    void *runtime = NULL;
    for (int arg = 1; arg < argc; arg++) CHECK((runtime = dlopen(argv[arg], RTLD_NOW)) != NULL);
    __typeof__(&standin_describe) describe = dlsym(runtime, "standin_describe");

    /* Host memory needs no copy, whether or not the runtime has started, or knows it. */
    try(host, host);
    describe(gpu, BYTES, LOCKED, GPU);
    try(gpu, host);
    describe(gpu, BYTES, ALLOCATED, CPU);
    try(host, gpu);
    CHECK(copies == 0);

    protection = PROT_NONE;
    describe(gpu, BYTES, ALLOCATED, GPU);
    try(gpu, gpu);
    try(rank ? gpu : host, rank ? gpu : host);
    try(rank ? gpu : host, rank ? host : gpu);
    describe(gpu, BYTES, FROM_ANOTHER_PROCESS, CPU);
    try(gpu, gpu);
    return MPI_Finalize();
}
