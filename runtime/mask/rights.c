// Which domain masked memory belongs to, and whether this thread has it open.
#include "../heap.h"

enum domain mask_domain_of(uintptr_t address) {
    address = (uintptr_t)planes_data_share((void *)address);
    if (heap_holds((void *)address))
        return heap_domain_of((void *)address);
    return is_on_protected_stack(address) ? any_stack_at(address) : CONNECTION;
}

bool mask_is_open(enum domain domain) {
    if (sealed.uses_permissions)
        return mask_keys_open(thread.held, domain);
    // Before start-up, nothing says that the processor has the instruction.
    if (!sealed.key_bits)
        return false;
    uint32_t keys;
    __asm__ volatile("rdpkru" : "=a"(keys) : "c"(0) : "edx");
    return mask_keys_open(keys, domain);
}

char *mask_open_alias(const void *address) {
    uintptr_t alias = mask_alias_of((uintptr_t)address);
    if (!alias || !mask_is_open(mask_domain_of(alias + MASK_BASE)))
        return NULL;
    mask_thread_ready();
    return (char *)alias;
}
