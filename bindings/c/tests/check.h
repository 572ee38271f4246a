/* What the test programs share. */
#include <ringspan.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ringspanComm_t comm;
static int rank, size;

#define CHECK(condition) check(condition, __FILE__, __LINE__, #condition)
#define OK(call) CHECK((call) == ringspanSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ringspanGetLastError(), words))

static void check(int holds, const char *file, int line, const char *text) {
    if (holds) return;
    fprintf(stderr, "%s:%d: rank %d: %s\nlast error: %s\n", file, line, rank, text,
            ringspanGetLastError());
    exit(1);
}

static void join(void) {
    OK(ringspanCommInitFromEnv(&comm));
    OK(ringspanCommUserRank(comm, &rank));
    OK(ringspanCommCount(comm, &size));
}
