// The system's C library would keep secret input in a buffer that any call on the stream may touch.
#include "own.h"

#include <stdio.h>

void system_input_start(void) {
    if (sealed.own->reads_secret_input)
        setvbuf(stdin, NULL, _IONBF, 0);
}
