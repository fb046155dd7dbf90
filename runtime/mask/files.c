// Connects masked files to the runtime, and tells them when the process has a second thread.
#include "../headers.h"
#include "../own.h"
#include "host.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

// A module that is not loaded yet is taken to have a function for every so many bytes.
enum { BYTES_PER_FUNCTION = 128 };

struct masking masking;

#define AT(field, offset) _Static_assert(offsetof(struct masking, field) == (offset), "offsets.h")
AT(targets, MASKING_TARGETS);
AT(target_mask, MASKING_TARGET_MASK);
AT(is_single_threaded, MASKING_IS_SINGLE_THREADED);
AT(errno_offset, MASKING_ERRNO_OFFSET);
AT(code, MASKING_CODE);

// The kernel clears this page in a child, however that was made. Each way into masked code compares
// `threads` with the C library's flag, so the only thread notices before it runs any more of it.
struct __attribute__((aligned(PAGE))) {
    uint8_t threads; // 0 after a fork, and otherwise 1 more than that flag.
    bool is_busy;
} mask_process;

static int (*next_dlclose)(void *);

static unsigned long begin_change(void) {
    unsigned long signals = mask_block_signals();
    while (__atomic_test_and_set(&mask_process.is_busy, __ATOMIC_ACQUIRE))
        KERNEL(sched_yield, 0);
    return signals;
}

static void end_change(unsigned long signals) {
    __atomic_clear(&mask_process.is_busy, __ATOMIC_RELEASE);
    mask_restore_signals(signals);
}

static void set_access(void *start, size_t size, int protection) {
    if (KERNEL(mprotect, start, size, protection) != 0)
        stop_running("cannot seal the links of masked code; raise vm.max_map_count");
}

static uintptr_t *links_of(const struct masked_file *file) {
    return (uintptr_t *)(file->bias + file->image->links);
}

static void set_alone(const struct masked_file *file, bool is_alone) {
    uintptr_t *link = &links_of(file)[MASK_LINK_ALONE / sizeof *link];
    uintptr_t value = is_alone ? (uintptr_t)INTPTR_MIN : 0;
    if (*link == value)
        return;
    set_access(links_of(file), PAGE, PROT_READ | PROT_WRITE);
    *link = value;
    set_access(links_of(file), PAGE, PROT_READ);
}

void mask_catch_up(void) {
    bool is_alone = *masking.is_single_threaded;
    if (mask_process.threads == 1 + is_alone)
        return;
    unsigned long signals = begin_change();
    if (!mask_process.threads) {
        mask_forks++;
        generator_seed();
        variables_lock();
    }
    if (!is_alone)
        mask_share();
    for (unsigned i = 0; i < masking.file_count; i++)
        if (masking.files[i].image)
            set_alone(&masking.files[i], is_alone);
    __atomic_store_n(&mask_process.threads, 1 + is_alone, __ATOMIC_RELEASE);
    end_change(signals);
}

static void after_fork_in_child(void) {
    mask_process.threads = 0;
    mask_process.is_busy = false;
    mask_catch_up();
}

static const struct mask_image *image_of(const struct dl_phdr_info *file) {
    return images_noted(file, MASK_NOTE_FORMAT);
}

static void find_code(const struct dl_phdr_info *file, unsigned index) {
    uintptr_t start = 0;
    uintptr_t end = 0;
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++) {
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X))
            continue;
        start = start ? start : file->dlpi_addr + part->p_vaddr;
        end = file->dlpi_addr + part->p_vaddr + part->p_memsz;
    }
    __atomic_store_n(&masking.code[index].start, start, __ATOMIC_RELEASE);
    __atomic_store_n(&masking.code[index].end, end, __ATOMIC_RELEASE);
}

static void fill_links(const struct masked_file *file) {
    const void **links = (const void **)links_of(file);
    mask_helpers_link((void **)links);
    links[MASK_LINK_CALL / sizeof *links] = mask_link_call;
    links[MASK_LINK_JUMP / sizeof *links] = mask_link_jump;
    links[MASK_LINK_CALL_KEEPING / sizeof *links] = mask_link_keeping;
    links[MASK_LINK_STOP / sizeof *links] = mask_link_stop;
    links[MASK_LINK_FRESH / sizeof *links] = generator_link();
    set_access(links, PAGE, PROT_READ);
    set_alone(file, *masking.is_single_threaded);
}

static int link_file(struct dl_phdr_info *loaded, size_t size, void *unused) {
    (void)size, (void)unused;
    const struct mask_image *image = image_of(loaded);
    if (!image || *(const uintptr_t *)(loaded->dlpi_addr + image->links + MASK_LINK_CALL))
        return 0;
    unsigned long signals = begin_change();
    unsigned index = 0;
    while (index < MOST_IMAGES && masking.files[index].image)
        index++;
    if (index == MOST_IMAGES || image->generator != mask_generator)
        stop_starting("%s was masked for another program; harden them together", loaded->dlpi_name);
    set_access(&masking, sizeof masking, PROT_READ | PROT_WRITE);
    struct masked_file *file = &masking.files[index];
    *file = (struct masked_file){loaded->dlpi_addr,
                                 image,
                                 {(const char *)loaded->dlpi_addr + image->code, image->code_size}};
    masking.file_count += index == masking.file_count;
    variables_move(loaded, image);
    fill_links(file);
    targets_add(file);
    find_code(loaded, index);
    set_access(&masking, sizeof masking, PROT_READ);
    end_change(signals);
    return 0;
}

void mask_link_files(void) {
    dl_iterate_phdr(link_file, NULL);
}

static int has_image(struct dl_phdr_info *loaded, size_t size, void *file) {
    (void)size;
    return loaded->dlpi_addr == ((struct masked_file *)file)->bias &&
           image_of(loaded) == ((struct masked_file *)file)->image;
}

static void drop_file(struct masked_file *file) {
    set_access(&masking, sizeof masking, PROT_READ | PROT_WRITE);
    targets_remove(file);
    variables_drop(file);
    origins_forget(file);
    masking.code[file - masking.files].end = 0;
    *file = (struct masked_file){0};
    set_access(&masking, sizeof masking, PROT_READ);
}

// Another file may come to lie where a module was.
EXPORT int dlclose(void *handle) {
    if (!next_dlclose)
        next_dlclose = dlsym(RTLD_NEXT, "dlclose");
    // The links of a file that is gone must not be found out of date.
    if (masking.is_single_threaded)
        mask_catch_up();
    int result = next_dlclose(handle);
    for (unsigned i = 0; i < masking.file_count; i++) {
        if (!masking.files[i].image || dl_iterate_phdr(has_image, &masking.files[i]))
            continue;
        unsigned long signals = begin_change();
        if (masking.files[i].image)
            drop_file(&masking.files[i]);
        end_change(signals);
    }
    return result;
}

struct survey {
    unsigned generator;
    size_t entries;
};

static int survey_file(struct dl_phdr_info *loaded, size_t size, void *argument) {
    (void)size;
    struct survey *survey = argument;
    const struct mask_image *image = image_of(loaded);
    if (image && !survey->entries)
        survey->generator = image->generator;
    survey->entries += image ? image->entry_count + 1 : 0;
    return 0;
}

void mask_start(void) {
    static const char never;
    struct survey survey = {0};
    dl_iterate_phdr(survey_file, &survey);
    generators_start(survey.generator);
    for (unsigned i = 0; i < sealed.own->file_count; i++) {
        const struct own_file *file = own_file(sealed.tables->image_count + i);
        survey.entries += sealed.own_names[file->stock_path] ? file->size / BYTES_PER_FUNCTION : 0;
    }
    targets_start(survey.entries);
    const char *flag = dlsym(RTLD_DEFAULT, "__libc_single_threaded");
    masking.is_single_threaded = flag ? flag : &never;
    masking.errno_offset = (char *)&errno - (char *)__builtin_thread_pointer();
    madvise(&mask_process, sizeof mask_process, MADV_WIPEONFORK);
    mask_locks_start();
    pthread_atfork(NULL, NULL, after_fork_in_child);
    mask_catch_up();
    mask_link_files();
}
