// Built with: c++ @compile_flags.txt objects.cc driver.o
// Each form of `new` and `delete`, exceptions that pass through checked code, and typical bugs.
#include "driver.h"

#include <map>
#include <memory>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

long destroyed;

template <size_t alignment> struct alignas(alignment) Counted {
    char bytes[alignment] = {1};
    ~Counted() {
        destroyed += bytes[0];
    }
};

template <class Type> Type *aligned(Type *object) {
    REQUIRE(object && reinterpret_cast<uintptr_t>(hidden(object)) % alignof(Type) == 0);
    return object;
}

template <class Type> void each_form() {
    delete aligned(new Type);
    delete aligned(new (std::nothrow) Type);
    delete[] aligned(new Type[5]);
    delete[] aligned(new (std::nothrow) Type[100]);
}

void forms() {
    each_form<Counted<8>>();
    each_form<Counted<64>>();
    each_form<Counted<4096>>();
    fact("destroyed", destroyed);
}

void impossible() {
    static long handled;
    auto huge = reinterpret_cast<size_t>(hidden(reinterpret_cast<void *>(1L << 60)));
    fact("null", !hidden(new (std::nothrow) char[huge]));
    std::set_new_handler([] {
        handled++;
        std::set_new_handler(nullptr);
    });
    try {
        hidden(new char[huge]);
    } catch (const std::bad_alloc &) {
        fact("handled", handled);
    }
}

__attribute__((noipa)) void descend(const std::vector<int> &numbers, size_t depth) {
    auto guard = std::make_unique<Counted<8>>();
    try {
        if (int step = numbers.at(depth))
            descend(numbers, depth + step);
    } catch (const std::out_of_range &) {
        if (depth % 3)
            throw;
        throw std::runtime_error(std::string(depth, 'x'));
    }
}

void exceptions() {
    long total = 0;
    for (size_t size = 1; size < 40; size++) {
        std::vector<int> numbers(size, 1);
        try {
            descend(numbers, 0);
        } catch (const std::runtime_error &error) {
            total += static_cast<long>(std::string(error.what()).size()) + numbers.back();
        }
    }
    fact("total", total);
    fact("destroyed", destroyed);
}

void containers() {
    std::map<std::string, std::shared_ptr<std::string>> names;
    for (int i = 0; i < 5000; i++) {
        std::ostringstream name;
        name << std::string(i % 50, 'n') << i * 0.25;
        names[name.str()] = std::make_shared<std::string>(name.str());
        if (i % 3 == 0)
            names.erase(names.begin());
    }
    std::string joined;
    for (const auto &entry : names)
        joined += *entry.second;
    fact("hash", static_cast<long>(std::hash<std::string>()(joined)));
}

void overflows_in_handler() {
    std::vector<int> numbers(8, 1);
    try {
        descend(numbers, 0);
    } catch (const std::runtime_error &) {
        fact("beyond", static_cast<int *>(hidden(numbers.data()))[8]);
    }
}

void keeps_a_reference() {
    std::vector<long> numbers(4);
    auto *first = static_cast<long *>(hidden(numbers.data()));
    numbers.resize(100);
    fact("stale", *first);
}

// The access is in the C++ library.
void appends_too_much() {
    std::string text;
    text.append(filled(32, 'a'), 33);
    fact("length", static_cast<long>(text.size()));
}

void deletes_twice() {
    auto *first = new long;
    delete static_cast<long *>(hidden(first));
    hidden(new long);
    delete first;
}

} // namespace

const test_case cases[] = {
    {"forms", forms},
    {"impossible", impossible},
    {"exceptions", exceptions},
    {"containers", containers},
    {"overflows-in-handler", overflows_in_handler},
    {"keeps-a-reference", keeps_a_reference},
    {"appends-too-much", appends_too_much},
    {"deletes-twice", deletes_twice},
    {},
};
