// What `gate.S` shares with the C. `crossings.c` asserts the offsets.
#pragma once

// Why a thread crosses between the program and the sandbox.
#define CROSS_EXPORT 0   // Through a library's stub. The function is the gate's number.
#define CROSS_CALLBACK 1 // By one of its indirect branches.
#define CROSS_SERVICE 2  // For the runtime, with no stack arguments.
#define CROSS_SIGNAL 3   // Likewise. The third argument is the signal's context.
#define CROSS_JUMP 4     // Likewise, and for good. The fourth argument is the target's rsp.

#define SIDE_IS_INSIDE 0
#define SIDE_DEFERRED 4

#define PASSAGE_REGISTERS 72
#define PASSAGE_REASON 256
#define REGISTERS_GENERAL 128
#define REGISTERS_SIZE 208

#define SANDBOX_CODE 0
#define CODE_SIZE 24
