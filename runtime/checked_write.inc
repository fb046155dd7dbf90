// Writes eax to PKRU. Whoever jumps straight to the WRPKRU gets no further than the UD2, unless the
// value has the `expected` bits under the `mask`. Both words must be read-only. `gadget-check` knows
// a gate by these five instructions.
.macro checked_write mask, expected
    wrpkru
    and eax, [rip + \mask]
    cmp eax, [rip + \expected]
    je .Lwritten\@
    ud2
.Lwritten\@:
.endm
