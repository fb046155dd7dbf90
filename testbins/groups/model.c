// Built with: cc @compile_flags.txt model.c $(pkg-config --cflags --libs harden)
// Usage: model keys|pages SEED. Threads work at random on many groups, and compare what they can
// reach with a model. A lock for each group keeps the model exact.
#include "checks.h"

enum { GROUPS = 10000, HOT = 24, THREADS = 8, STEPS = 5000 };

static struct model {
    pthread_mutex_t lock;
    long *page, value;
    int rights;
} models[GROUPS];
static bool has_keys;

static void make(unsigned group) {
    models[group].page = (long *)new_group(group);
    models[group].value = models[group].rights = 0;
}

// Half of all picks come from a few groups, so that there are hits too.
static unsigned pick(unsigned *seed) {
    return rand_r(seed) % (rand_r(seed) % 2 ? HOT : GROUPS);
}

static void visit(unsigned group, int rights, unsigned *seed) {
    struct model *model = &models[group];
    int error;
    while ((error = harden_group_begin(group, rights)) == EAGAIN || error == ETIMEDOUT)
        sched_yield();
    OK(error);
    EXPECT(rights_to(model->page), rights | model->rights);
    EXPECT(model->page[1], model->value);
    if (rights == RW)
        model->page[1] = model->value = rand_r(seed);
    struct model *other = &models[pick(seed)];
    if (pthread_mutex_trylock(&other->lock) == 0) {
        EXPECT(rights_to(other->page), other->rights);
        pthread_mutex_unlock(&other->lock);
    }
    OK(harden_group_end(group));
}

static void *work(void *first) {
    unsigned seed = (size_t)first;
    for (int step = 0; step < (has_keys ? STEPS : STEPS / 10); step++) {
        unsigned group = pick(&seed), action = rand_r(&seed) % 16;
        struct model *model = &models[group];
        pthread_mutex_lock(&model->lock);
        EXPECT(rights_to(model->page), model->rights);
        if (action == 0) {
            OK(harden_group_unmap(group));
            EXPECT(harden_group_begin(group, R), ENOENT);
            make(group);
        } else if (action == 1) {
            model->rights = (int[]){NONE, NONE, R, RW}[rand_r(&seed) % 4];
            OK(harden_group_protect(group, model->rights));
        } else {
            visit(group, action % 2 ? R : RW, &seed);
        }
        EXPECT(rights_to(model->page), model->rights);
        pthread_mutex_unlock(&model->lock);
    }
    return NULL;
}

int main(int argc, char **argv) {
    EXPECT(argc, 3);
    has_keys = strcmp(argv[1], "keys") == 0;
    OK(harden_groups_init(0.5, 0, has_keys ? 0 : HARDEN_GROUPS_PAGES));
    for (unsigned group = 0; group < GROUPS; group++)
        make(group);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        threads[i] = spawn(work, (void *)(atoi(argv[2]) * (size_t)THREADS + i));
    for (size_t i = 0; i < THREADS; i++)
        join(threads[i]);
    puts("passed");
    return 0;
}
