/* For scripts/cross: glibc's _dl_find_object, as far as GCC's unwinder uses it, made from what musl has. */
#define _GNU_SOURCE
#include <link.h>

struct found {
    unsigned long long flags;
    void *map_start, *map_end, *link_map, *eh_frame;
};

struct search {
    ElfW(Addr) address;
    void *eh_frame;
};

static int look_in(struct dl_phdr_info *object, size_t size, void *data)
{
    struct search *search = data;
    int contains = 0;

    search->eh_frame = 0;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        ElfW(Addr) start = object->dlpi_addr + segment->p_vaddr;

        if (segment->p_type == PT_LOAD && search->address - start < segment->p_memsz)
            contains = 1;
        if (segment->p_type == PT_GNU_EH_FRAME)
            search->eh_frame = (void *) start;
    }
    return contains;
}

int _dl_find_object(void *address, struct found *found)
{
    struct search search = {(ElfW(Addr)) address, 0};

    if (!dl_iterate_phdr(look_in, &search))
        return -1;
    found->eh_frame = search.eh_frame;
    return 0;
}
