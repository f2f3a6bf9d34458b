// Preloaded, this puts a Rust program's time of day an hour ahead. libfaketime would also stall librdkafka's timers.
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    if (result == 0 && clock == CLOCK_REALTIME) {
        time->tv_sec += 3600;
    }
    return result;
}
