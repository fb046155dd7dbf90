// Part of `main.c`'s program: points and scalars.
#include "signer.h"

#include <string.h>

// The curve is -x^2 + y^2 = 1 + d x^2 y^2. In these coordinates, x = X/Z, y = Y/Z and xy = T/Z.
struct point {
    struct element x, y, z, t;
};

static const struct element zero;
static const struct element one = {{1}};
static const struct element d = {
    {0x34dca135978a3, 0x1a8283b156ebd, 0x5e7a26001c029, 0x739c663a03cbb, 0x52036cee2b6ff}};
static const struct element root_of_minus_one = {
    {0x61b274a0ea0b0, 0xd5a5fc8f189d, 0x7ef5e9cbd0c60, 0x78595a6804c9e, 0x2b8324804fc1d}};
static const struct point base = {
    {{0x62d608f25d51a, 0x412a4b4f6592a, 0x75b7171a4b31d, 0x1ff60527118fe, 0x216936d3cd6e5}},
    {{0x6666666666658, 0x4cccccccccccc, 0x1999999999999, 0x3333333333333, 0x6666666666666}},
    {{1}},
    {{0x68ab3a5b7dda3, 0xeea2a5eadbb, 0x2af8df483c27e, 0x332b375274732, 0x67875f0fd78b7}}};

// The order of the base point, in words from the lowest.
enum { WORDS = 4 };
static const uint64_t order[WORDS] = {0x5812631a5cf5d3ed, 0x14def9dea2f79cd6, 0, 1ULL << 60};

// The same formulas serve for doubling.
static void add(struct point *sum, const struct point *p, const struct point *q) {
    struct element xx, yy, zz, tt, cross, other, less, more;
    field_multiply(&xx, &p->x, &q->x);
    field_multiply(&yy, &p->y, &q->y);
    field_multiply(&zz, &p->z, &q->z);
    field_multiply(&tt, &p->t, &q->t);
    field_multiply(&tt, &tt, &d);
    field_multiply(&cross, &p->x, &q->y);
    field_multiply(&other, &p->y, &q->x);
    field_add(&cross, &cross, &other);
    field_add(&other, &yy, &xx);
    field_subtract(&less, &zz, &tt);
    field_add(&more, &zz, &tt);
    field_multiply(&sum->x, &cross, &less);
    field_multiply(&sum->y, &more, &other);
    field_multiply(&sum->z, &less, &more);
    field_multiply(&sum->t, &cross, &other);
}

static void multiply(struct point *product, const struct point *p, const uint8_t scalar[BYTES]) {
    *product = (struct point){zero, one, one, zero};
    for (int bit = 8 * BYTES - 1; bit >= 0; bit--) {
        struct point sum;
        add(product, product, product);
        add(&sum, product, p);
        uint8_t mask = -(scalar[bit / 8] >> bit % 8 & 1);
        uint8_t *kept = (uint8_t *)product;
        for (size_t i = 0; i < sizeof sum; i++)
            kept[i] ^= mask & (kept[i] ^ ((uint8_t *)&sum)[i]);
    }
}

static bool is_odd(const struct element *element) {
    uint8_t bytes[BYTES];
    field_encode(bytes, element);
    return bytes[0] & 1;
}

static void encode(uint8_t bytes[BYTES], const struct point *p) {
    struct element inverse, x, y;
    field_power(&inverse, &p->z, 255, 21);
    field_multiply(&x, &p->x, &inverse);
    field_multiply(&y, &p->y, &inverse);
    field_encode(bytes, &y);
    bytes[BYTES - 1] |= is_odd(&x) << 7;
}

static bool is_root(const struct element *root, const struct element *square) {
    struct element product;
    uint8_t first[BYTES], second[BYTES];
    field_multiply(&product, root, root);
    field_encode(first, &product);
    field_encode(second, square);
    return !memcmp(first, second, BYTES);
}

static bool decode_negated(struct point *p, const uint8_t bytes[BYTES]) {
    struct element square, divisor;
    field_decode(&p->y, bytes);
    field_multiply(&square, &p->y, &p->y);
    field_multiply(&divisor, &square, &d);
    field_add(&divisor, &divisor, &one);
    field_power(&divisor, &divisor, 255, 21);
    field_subtract(&square, &square, &one);
    field_multiply(&square, &square, &divisor);
    field_power(&p->x, &square, 252, 2);
    if (!is_root(&p->x, &square))
        field_multiply(&p->x, &p->x, &root_of_minus_one);
    if (is_odd(&p->x) == bytes[BYTES - 1] >> 7)
        field_subtract(&p->x, &zero, &p->x);
    p->z = one;
    field_multiply(&p->t, &p->x, &p->y);
    return is_root(&p->x, &square);
}

void curve_multiply_base(uint8_t point[BYTES], const uint8_t scalar[BYTES]) {
    struct point product;
    multiply(&product, &base, scalar);
    encode(point, &product);
}

bool curve_combine(uint8_t result[BYTES], const uint8_t s[BYTES], const uint8_t h[BYTES],
                   const uint8_t point[BYTES]) {
    struct point negated, first, second;
    if (!decode_negated(&negated, point))
        return false;
    multiply(&first, &base, s);
    multiply(&second, &negated, h);
    add(&first, &first, &second);
    encode(result, &first);
    return true;
}

// Long division, one bit at a time.
void scalar_reduce(uint8_t scalar[BYTES], const uint8_t wide[2 * BYTES]) {
    uint64_t rest[WORDS] = {0};
    for (int bit = 16 * BYTES - 1; bit >= 0; bit--) {
        uint64_t less[WORDS];
        uint64_t carry = wide[bit / 8] >> bit % 8 & 1;
        uint64_t borrow = 0;
        for (int i = 0; i < WORDS; i++) {
            uint64_t doubled = rest[i] << 1 | carry;
            carry = rest[i] >> 63;
            rest[i] = doubled;
            unsigned __int128 difference = (unsigned __int128)doubled - order[i] - borrow;
            less[i] = (uint64_t)difference;
            borrow = (uint64_t)(difference >> 127);
        }
        for (int i = 0; i < WORDS; i++)
            rest[i] ^= (borrow - 1) & (rest[i] ^ less[i]);
    }
    memcpy(scalar, rest, BYTES);
}

void scalar_multiply_add(uint8_t result[BYTES], const uint8_t a[BYTES], const uint8_t b[BYTES],
                         const uint8_t c[BYTES]) {
    uint8_t wide[2 * BYTES];
    uint32_t column = 0;
    for (int i = 0; i < 2 * BYTES; i++) {
        column += i < BYTES ? c[i] : 0;
        for (int j = i < BYTES ? 0 : i - BYTES + 1; j <= i && j < BYTES; j++)
            column += a[j] * b[i - j];
        wide[i] = (uint8_t)column;
        column >>= 8;
    }
    scalar_reduce(result, wide);
}
