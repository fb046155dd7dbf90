// What each shape does to tags.
#include "../words.h"
#include "shapes.h"

#include <emmintrin.h>

enum { PAGE = 4096 };

static const vector untagged;

// Flows are replayed later than they ran, so only memory that cannot change still has their value.
static bool is_constant(struct shape *shape, uintptr_t address, unsigned size) {
    uintptr_t page = address & -(uintptr_t)PAGE;
    if (address + size > page + PAGE)
        return false;
    uint rights = 0;
    if (page != shape->constant_page && config_image_at(address) &&
        dr_query_memory((byte *)page, NULL, NULL, &rights) &&
        (rights & (DR_MEMPROT_READ | DR_MEMPROT_WRITE)) == DR_MEMPROT_READ)
        shape->constant_page = page;
    return page == shape->constant_page;
}

static bool find_value(struct shape *shape, unsigned index, const struct flow *flow,
                       const uint64_t *addresses, const uint8_t *captured, vector *value) {
    const struct term *term = &shape->terms[index];
    if (term->value == VALUE_IMMEDIATE) {
        value->words[0] = term->immediate;
    } else if (term->value == VALUE_CAPTURED) {
        for (unsigned i = 0; i < index; i++)
            captured += term_captured_size(&shape->terms[i]);
        for (size_t i = 0; i < term_captured_size(term) / 8; i++)
            value->words[i] = ((const word *)captured)[i];
    } else {
        const struct operand *input = &flow->inputs[term->input];
        uintptr_t address = addresses[input->record];
        return is_constant(shape, address, input->size) &&
               dr_safe_read((void *)address, input->size, value, NULL);
    }
    return true;
}

// All ones in each byte that is zero.
static uint64_t zero_bytes(uint64_t number) {
    return _mm_cvtsi128_si64(_mm_cmpeq_epi8(_mm_cvtsi64_si128((int64_t)number), (__m128i){0}));
}

static uint64_t move_by_mask(uint64_t bits, uint64_t mask, bool deposits) {
    uint64_t result = 0;
    for (uint64_t packed = 1; mask; mask &= mask - 1, packed <<= 1)
        if (bits & (deposits ? packed : mask & -mask))
            result |= deposits ? mask & -mask : packed;
    return result;
}

static uint64_t move_bits(const struct shape *shape, uint64_t bits, uint64_t control,
                          unsigned width) {
    // Only the shifts of vectors take counts as wide as the lane.
    uint64_t count = shape->lane ? control : control % (width == 64 ? 64 : 32);
    uint64_t turn = count % width;
    switch (shape->kind) {
    case SHAPE_LEFT:
        return count < width ? bits << count : 0;
    case SHAPE_RIGHT:
        return count < width ? bits >> count : 0;
    case SHAPE_SIGNED_RIGHT:
        return (int64_t)(bits << (64 - width)) >> (64 - width) >> count;
    case SHAPE_ROTATE_LEFT:
        return turn ? bits << turn | bits >> (width - turn) : bits;
    case SHAPE_ROTATE_RIGHT:
        return turn ? bits >> turn | bits << (width - turn) : bits;
    case SHAPE_CLEAR_HIGH:
        return (uint8_t)control < width ? bits & ((1ULL << (uint8_t)control) - 1) : bits;
    default:
        return move_by_mask(bits, low_bytes(control, width / 8), shape->kind == SHAPE_DEPOSIT);
    }
}

static const vector *tags_of(const struct shape *shape, unsigned index, const vector *inputs) {
    uint8_t input = shape->terms[index].input;
    return input == NO_INPUT ? &untagged : &inputs[input];
}

// A public byte of zeros decides an AND, and one of ones an OR.
static void apply_logic(struct shape *shape, const struct flow *flow, const vector *inputs,
                        const uint64_t *addresses, const uint8_t *captured, vector *result) {
    unsigned words = (flow->outputs[0].size + 7) / 8;
    for (unsigned w = 0; w < words; w++)
        result->words[w] =
            tags_of(shape, 0, inputs)->words[w] | tags_of(shape, 1, inputs)->words[w];
    for (unsigned i = 0; i < 2; i++) {
        vector value = {0};
        if (!find_value(shape, i, flow, addresses, captured, &value))
            continue;
        uint64_t deciding = shape->kind == SHAPE_OR || i == shape->control ? UINT64_MAX : 0;
        for (unsigned w = 0; w < words; w++)
            result->words[w] &=
                ~zero_bytes((value.words[w] ^ deciding) | tags_of(shape, i, inputs)->words[w]);
    }
}

static bool is_tagged(const vector *tags, unsigned size) {
    uint64_t all = 0;
    for (unsigned w = 0; 8 * w < size; w++)
        all |= tags->words[w];
    return all;
}

bool shape_apply(struct shape *shape, const struct flow *flow, const vector *inputs,
                 const uint64_t *addresses, const uint8_t *captured, vector *result) {
    if (shape->kind == SHAPE_SELECT) {
        if (*captured)
            result->words[0] = inputs[0].words[0];
        return true;
    }
    if (shape->kind < SHAPE_PERMUTE) {
        apply_logic(shape, flow, inputs, addresses, captured, result);
        return true;
    }
    vector control = {0};
    if (shape->control != NO_INPUT) {
        uint8_t input = shape->terms[shape->control].input;
        if ((input != NO_INPUT && is_tagged(&inputs[input], flow->inputs[input].size)) ||
            !find_value(shape, shape->control, flow, addresses, captured, &control))
            return false;
    }
    if (shape->kind == SHAPE_PERMUTE) {
        vector operands[MOST_TERMS + 1];
        for (unsigned i = 0; i < MOST_TERMS; i++)
            operands[i] = i == shape->control ? control : *tags_of(shape, i, inputs);
        operands[MOST_TERMS] = *result;
        shape->permute(operands);
        *result = operands[MOST_TERMS];
        return true;
    }
    unsigned size = flow->outputs[0].size;
    for (unsigned w = 0; 8 * w < size; w++) {
        uint64_t tags = tags_of(shape, !shape->control, inputs)->words[w];
        uint64_t count = control.words[shape->has_lane_counts ? w : 0];
        uint64_t bits = move_bits(shape, ~zero_bytes(tags), count, size < 8 ? 8 * size : 64);
        result->words[w] = ~zero_bytes(bits) & fold(tags) * EACH_BYTE;
    }
    return true;
}
