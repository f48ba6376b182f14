/* Shows the blocks of a home-made pool of GPU memory to gpumemtrace. See docs/own-pools.md.
 *
 * This file is all there is to add: a program links to nothing of ours, and when it is not being
 * recorded these functions do nothing. Before glibc 2.34, link with -ldl.
 */
#ifndef GPUMEMTRACE_H
#define GPUMEMTRACE_H

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

typedef struct gpumemtrace_pool {
    int number;
    void (*allocated)(int number, const void *block, size_t size);
    void (*freed)(int number, const void *block);
} gpumemtrace_pool;

/* Call it once for each pool, which serves one device. Reports call the pool by `name`. */
static inline gpumemtrace_pool gpumemtrace_pool_create(const char *name) {
    gpumemtrace_pool pool = {0, NULL, NULL};
    void *program = dlopen(NULL, RTLD_LAZY);
    void *found[3];
    int (*declare)(const char *name);
    found[0] = dlsym(program, "gpumemtrace_declare_pool");
    found[1] = dlsym(program, "gpumemtrace_declare_allocation");
    found[2] = dlsym(program, "gpumemtrace_declare_free");
    dlclose(program);
    if (found[0] && found[1] && found[2]) {
        memcpy(&declare, &found[0], sizeof declare);
        memcpy(&pool.allocated, &found[1], sizeof pool.allocated);
        memcpy(&pool.freed, &found[2], sizeof pool.freed);
        pool.number = declare(name);
    }
    return pool;
}

/* Call it after the pool has cut a block, or with NULL if it has refused a request of that size. */
static inline void gpumemtrace_pool_allocated(const gpumemtrace_pool *pool, const void *block, size_t size) {
    if (pool->number) pool->allocated(pool->number, block, size);
}

/* Call it before the pool can hand the block out again. */
static inline void gpumemtrace_pool_freed(const gpumemtrace_pool *pool, const void *block) {
    if (pool->number) pool->freed(pool->number, block);
}

#endif
