//! What the functions of the C library do with pointers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// It only reads and writes memory.
    Pure,
    /// It is too quick, or too much part of its caller, to close the domain for.
    Slight,
    /// It may hand its pointers to the kernel, which reports closed memory with no fault.
    System,
    /// It passes the environment to the kernel as well.
    Exec,
    /// It returns twice, or looks at its caller, so no gate may stand before it.
    Bound,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yields {
    Number,
    /// A pointer into its first argument.
    First,
    Pointer,
}

#[derive(Clone, Copy, Debug)]
pub struct Known {
    pub work: Work,
    pub yields: Yields,
    /// A bit for each argument that may be a pointer.
    pub pointers: u8,
    /// It may take or give a floating-point value, outside a variadic list.
    pub is_floating: bool,
}

pub const ALL_ARGUMENTS: u8 = 0x3f;

/// Names stand without `__`, `64`, `_chk`, `_unlocked` and the like.
#[rustfmt::skip]
const KNOWN: &[(Work, Yields, u8, &str)] = {
    use {Work::*, Yields::*};
    &[
        (Pure, First, 0b1, "memset memchr memrchr rawmemchr strchr strrchr strchrnul index rindex basename"),
        (Pure, First, 0b11, "memcpy memmove mempcpy memccpy strcpy strncpy stpcpy stpncpy strcat strncat \
                             strstr strcasestr strpbrk"),
        (Pure, First, 0b101, "memmem"),
        (Pure, Number, 0b1, "strlen strnlen bzero explicit_bzero atoi atol atoll"),
        (Pure, Number, 0b11, "memcmp bcmp bcopy strcmp strncmp strcasecmp strncasecmp strspn strcspn strlcpy \
                              strlcat strtol strtoul strtoll strtoull strtoimax strtoumax"),
        (Pure, Number, 0, "toupper tolower abs labs htonl htons ntohl ntohs stack_chk_fail assert_fail abort"),
        (Pure, Pointer, 0, "errno_location ctype_b_loc ctype_tolower_loc ctype_toupper_loc tls_get_addr"),
        // `free` and its kin take a protected pointer with the domain closed.
        (Slight, Pointer, 0, "malloc calloc memalign aligned_alloc realloc reallocarray _Znwm _Znam \
                              cxa_allocate_exception cxa_begin_catch pthread_getspecific"),
        (Slight, Number, 0, "free _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm malloc_usable_size getc fgetc _IO_getc getchar \
                             putc fputc _IO_putc putchar ungetc uflow overflow feof ferror fileno \
                             _Unwind_Resume cxa_throw cxa_rethrow cxa_end_catch"),
        (Slight, Number, 0b1, "posix_memalign pthread_mutex_lock pthread_mutex_trylock pthread_mutex_unlock \
                               longjmp _longjmp siglongjmp"),
        (System, Number, 0b1, "open open_2 creat access unlink mkdir rmdir chdir chroot chmod chown remove \
                               getrandom getentropy fwrite fread fputs puts pipe pipe2 poll mkstemp"),
        (System, Pointer, 0b11, "fopen opendir realpath"),
        (System, Number, 0b11, "stat lstat rename link symlink readlink"),
        (System, Number, 0b10, "read write pread pwrite readv writev preadv pwritev send recv sendmsg recvmsg \
                                connect bind fstat openat unlinkat mkdirat epoll_wait waitpid"),
        (System, Number, 0b110, "accept accept4 getsockname getpeername fstatat xstat lxstat"),
        (System, Number, 0b100, "ioctl fcntl fxstat"),
        (System, Number, 0b1100, "sendfile"),
        (System, Number, 0b1_1000, "setsockopt getsockopt epoll_ctl"),
        (System, Number, 0b11_0010, "sendto recvfrom"),
        (System, Number, 0b11_1110, "syscall"),
        (Exec, Number, ALL_ARGUMENTS, "execl execlp execle posix_spawn posix_spawnp"),
        (Exec, Number, 0b111, "execv execvp execve execvpe fexecve"),
        (Exec, Pointer, 0b11, "system popen"),
        (Bound, Number, 0b11, "setjmp _setjmp sigsetjmp getcontext setcontext swapcontext makecontext backtrace"),
        (Bound, Number, 0, "vfork mcount _mcount fentry__"),
        (Bound, Pointer, 0b111, "dlopen dlmopen dlsym dlvsym"),
        (Other, First, 0b1, "fgets getcwd strtok"),
        (Other, First, 0b111, "strtok_r"),
        (Other, Pointer, 0b1, "strdup strndup getenv secure_getenv gettext getpass"),
        (Other, Pointer, 0b11, "dcgettext dgettext"),
        (Other, Pointer, 0, "strerror mmap"),
        (Other, Number, 0b1, "perror time mlock munlock"),
        (Other, Number, 0b11, "getline getdelim pthread_cond_wait"),
        (Other, Number, 0, "close fclose fflush exit _exit fork sleep usleep pause alarm kill raise getpid lseek \
                            listen socket shutdown dup dup2 isatty munmap"),
        (Other, Number, ALL_ARGUMENTS, "printf fprintf dprintf sprintf snprintf sscanf scanf fscanf"),
    ]
};

/// They may store a pointer where an argument points.
const STORE_POINTERS: &str = "getline getdelim posix_memalign asprintf vasprintf strtok_r strsep \
    strtol strtoul strtoll strtoull strtod memcpy memmove pthread_join";

/// A floating-point value is an argument or the result, outside a variadic list.
const FLOATING: &str = "strtod strtof strtold atof wcstod wcstof difftime drand48 erand48 ecvt fcvt gcvt \
    ecvt_r fcvt_r strfromd strfromf ldexp ldexpf frexp frexpf modf modff copysign copysignf scalbn \
    scalbnf isnan isnanf isinf isinff finite finitef signbit signbitf strtod_l strtof_l strtof32 \
    strtof128 strtof32x strfromf128";

fn stem(name: &str) -> &str {
    let prefixes = ["__isoc99_", "__isoc23_", "__"];
    let name = prefixes
        .iter()
        .find_map(|p| name.strip_prefix(p))
        .unwrap_or(name);
    let suffixes = ["_chk", "_unlocked", "64"];
    (suffixes.iter()).fold(name, |name, end| name.strip_suffix(end).unwrap_or(name))
}

fn is_among(list: &str, name: &str) -> bool {
    let name = stem(name);
    list.split_whitespace().any(|known| known == name)
}

pub fn describe(name: &str) -> Known {
    let row = KNOWN.iter().find(|row| is_among(row.3, name));
    let &(work, yields, pointers, _) =
        row.unwrap_or(&(Work::Other, Yields::Pointer, ALL_ARGUMENTS, ""));
    Known {
        work,
        yields,
        pointers,
        is_floating: is_among(FLOATING, name),
    }
}

pub fn may_store_pointers(name: &str) -> bool {
    is_among(STORE_POINTERS, name) || describe(name).yields == Yields::Pointer
}

pub fn is_named(name: &str, names: &str) -> bool {
    is_among(names, name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variants_of_a_name_are_one_function() {
        assert_eq!(describe("__pread64_chk").work, Work::System);
        assert_eq!(describe("__fgets_unlocked_chk").yields, Yields::First);
        assert_eq!(describe("__sigsetjmp").work, Work::Bound);
        assert_eq!(describe("unheard_of").pointers, ALL_ARGUMENTS);
    }
}
