// SPDX-License-Identifier: GPL-2.0
/* Prints the rate of this machine's time stamp counter, which emulated guests share. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

static double now_ms(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC_RAW, &time);
	return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

int main(void)
{
	double started = now_ms();
	unsigned long long ticks = __rdtsc();

	usleep(500000);
	ticks = __rdtsc() - ticks;
	printf("%.0f\n", ticks / (now_ms() - started));
	return 0;
}
