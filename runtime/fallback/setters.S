// What a gate around instructions calls, since it cannot know whether the process will have keys.
#include "../domain.inc"

.macro setter name, state
function \name
    set_keys \state
    ret
end \name
.endm

setter open_connection, SEALED_CONNECTION
setter open_long_term, SEALED_OPEN

    .section .data.rel.ro, "aw"
    .p2align 3
label level_setters
    .quad close_domains, open_connection, open_long_term
