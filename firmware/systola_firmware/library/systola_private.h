/* What the library's files share. */
#ifndef SYSTOLA_PRIVATE_H
#define SYSTOLA_PRIVATE_H

#include "systola.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The NPU's tensors are little-endian, and this CPU is not"
#endif

/* For a function with many callers, which a compiler would copy into each even at -Os. */
#ifdef __GNUC__
#define SYSTOLA_SHARED_ __attribute__((noinline))
#else
#define SYSTOLA_SHARED_
#endif

/* An aligned word of memory that the caller may have declared with any type. */
static inline uint32_t systola_word_(const uint8_t *bytes) {
#ifdef __GNUC__
    typedef uint32_t __attribute__((may_alias)) any_word;
    return *(const any_word *)(const void *)bytes;
#else
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
#endif
}

static inline int systola_is_aligned_(uintptr_t address) { return address % SYSTOLA_ALIGNMENT == 0; }

/* The commands or the constants, inside the blob. */
const uint8_t *systola_section_(const systola_model *model, uint32_t region, uint32_t *size);

#endif
