// Built with: cc @compile_flags.txt -shared -fPIC loopback.c
// gnutls-serv has no option for the address to listen on. Preloaded, this keeps it on loopback.
#include <dlfcn.h>
#include <netdb.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **result) {
    __typeof__(&getaddrinfo) next = dlsym(RTLD_NEXT, "getaddrinfo");
    return next(name ? name : "127.0.0.1", service, hints, result);
}
