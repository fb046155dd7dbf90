// Lets a test see which files a program has loaded.
#pragma once
#include <stdio.h>

static int print_maps(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    if (!maps)
        return 1;
    for (int c; (c = getc(maps)) != EOF;)
        putchar(c);
    return fclose(maps);
}
