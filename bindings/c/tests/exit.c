/* Rank 0 exits with a send on its way and a message unread, and destroys nothing. Runs on 2 ranks,
 * over TCP. */
#include <unistd.h>

#include "check.h"

/* More than a new socket's receive window, and less than the two ends' buffers together. */
enum { BYTES = 1 << 20, UNREAD_BYTES = 5000 };
static char data[BYTES];

/* The program's own exit handlers may still make calls. */
static void send_last(void) {
    memset(data, 7, BYTES);
    OK(ringspanSend(data, BYTES, ringspanUint8, 1, comm, RINGSPAN_HOST));
}

int main(void) {
    atexit(getenv("RINGSPAN_RANK")[0] == '0' ? send_last : abort);
    join();
    if (rank == 0) {
        OK(ringspanRecv(data, UNREAD_BYTES, ringspanUint8, 1, comm, RINGSPAN_HOST));
        OK(ringspanBarrier(comm));
        return 0;
    }
    for (int i = 0; i < 2; i++) OK(ringspanSend(data, UNREAD_BYTES, ringspanUint8, 0, comm, RINGSPAN_HOST));
    OK(ringspanBarrier(comm));
    usleep(300 * 1000);
    OK(ringspanRecv(data, BYTES, ringspanUint8, 0, comm, RINGSPAN_HOST));
    CHECK(data[0] == 7 && data[BYTES - 1] == 7);
    _exit(0);
}
