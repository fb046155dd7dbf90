// Exceptions that cross the sandbox's gate. It is built twice: with LIBRARY, and as the program.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

struct Visitor {
    virtual ~Visitor() = default;
    virtual int visit(int number) = 0;
};

int parse(const std::string &text);
int walk(Visitor &visitor, int count, int *cleaned);
int in_thread(const std::vector<int> &numbers);

#ifdef LIBRARY

int parse(const std::string &text) {
    return std::stoi(text);
}

int walk(Visitor &visitor, int count, int *cleaned) {
    std::unique_ptr<int, std::function<void(int *)>> guard(cleaned, [](int *at) { ++*at; });
    int sum = 0;
    for (int number = 0; number < count; number++) {
        try {
            sum += visitor.visit(number);
        } catch (const std::range_error &error) {
            sum += error.what()[0];
        }
    }
    return sum;
}

int in_thread(const std::vector<int> &numbers) {
    int sum = 0;
    std::thread([&sum, numbers] {
        for (int number : numbers)
            sum += number;
    }).join();
    return sum;
}

#else

struct Picky : Visitor {
    std::unique_ptr<int> own = std::make_unique<int>(3);

    int visit(int number) override {
        if (number == 2)
            throw std::range_error("two");
        if (number == 5)
            throw std::logic_error("five");
        return number * *own;
    }
};

int main(int count, char **words) { // NOLINT: the last case lets one escape.
    Picky picky;
    int cleaned = 0;
    for (int i = 1; i < count; i++) {
        try {
            printf("%d\n", walk(picky, parse(words[i]), &cleaned));
        } catch (const std::logic_error &error) {
            printf("%s %d\n", error.what(), *picky.own);
        }
    }
    printf("%d %d\n", cleaned, in_thread({1, 2, 3}));
    fflush(stdout);
    return getenv("UNCAUGHT") ? parse("x") : 0;
}

#endif
