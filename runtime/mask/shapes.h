// The C library's functions that give their pointers to the kernel, or keep them, or are too hot
// for a fault at each access; and what they do with each argument.
#pragma once

// clang-format off
#define STAT OUT(struct stat)
#define TIME IN(struct timespec)
#define SIGNALS BYTES(READ, KERNEL_SIGSET_SIZE)
#define MUTEX KEEP(pthread_mutex_t)
#define CONDITION KEEP(pthread_cond_t)
#define RWLOCK KEEP(pthread_rwlock_t)
#define SPAWN_SETTINGS IN(posix_spawn_file_actions_t), IN(posix_spawnattr_t)
#define ADDRESS_AND_LENGTH(n) BY_LENGTH_AT((n) + 1), BOTH(socklen_t)

// On x86-64, a name that ends in 64 is the same function.
#define AND_64(X, name, ...) X(name, __VA_ARGS__) X(name##64, __VA_ARGS__)

#define TRANSFERS(X)                                                                               \
    X(read, NO, BY(FILLED, 2)) X(__read_chk, NO, BY(FILLED, 2)) X(write, NO, BY(READ, 2))          \
    AND_64(X, pread, NO, BY(FILLED, 2)) AND_64(X, pwrite, NO, BY(READ, 2))                         \
    X(__pread_chk, NO, BY(FILLED, 2)) X(__pread64_chk, NO, BY(FILLED, 2))                          \
    X(readv, NO, PARTS(FILLED)) AND_64(X, preadv, NO, PARTS(FILLED))                               \
    X(writev, NO, PARTS(READ)) AND_64(X, pwritev, NO, PARTS(READ))                                 \
    X(preadv2, NO, PARTS(FILLED)) X(preadv64v2, NO, PARTS(FILLED))                                 \
    X(pwritev2, NO, PARTS(READ)) X(pwritev64v2, NO, PARTS(READ))                                   \
    X(recv, NO, BY(FILLED, 2)) X(__recv_chk, NO, BY(FILLED, 2)) X(send, NO, BY(READ, 2))           \
    X(recvfrom, NO, BY(FILLED, 2), NO, NO, ADDRESS_AND_LENGTH(4))                                  \
    X(sendto, NO, BY(READ, 2), NO, NO, ARRAY(READ, 5, char))                                       \
    X(recvmsg, NO, MESSAGE(FILLED)) X(sendmsg, NO, MESSAGE(READ))                                  \
    X(recvmmsg, NO, MESSAGES(FILLED), NO, NO, BOTH(struct timespec))                               \
    X(sendmmsg, NO, MESSAGES(READ))                                                                \
    AND_64(X, sendfile, NO, NO, BOTH(off_t))                                                       \
    X(copy_file_range, NO, BOTH(off_t), NO, BOTH(off_t))                                           \
    X(splice, NO, BOTH(off_t), NO, BOTH(off_t)) X(eventfd_read, NO, OUT(uint64_t))                 \
    X(getrandom, BY(FILLED, 1)) X(getentropy, BY(WRITTEN, 1))

#define STREAMS(X)                                                                                 \
    X(fread, ITEMS(FILLED, 1)) X(fread_unlocked, ITEMS(FILLED, 1))                                 \
    X(__fread_chk, ITEMS(FILLED, 2)) X(__fread_unlocked_chk, ITEMS(FILLED, 2))                     \
    X(fwrite, ITEMS(READ, 1)) X(fwrite_unlocked, ITEMS(READ, 1))                                   \
    X(fgets, ARRAY(LINE, 1, char)) X(fgets_unlocked, ARRAY(LINE, 1, char))                         \
    X(__fgets_chk, ARRAY(LINE, 2, char)) X(__fgets_unlocked_chk, ARRAY(LINE, 2, char))             \
    X(fputs, TEXT) X(fputs_unlocked, TEXT) X(puts, TEXT) X(perror, TEXT)                           \
    AND_64(X, fopen, TEXT, TEXT) AND_64(X, freopen, TEXT, TEXT) X(popen, TEXT, TEXT)               \
    X(setvbuf, NO, BY(TAKEN, 3)) X(setbuffer, NO, BY(TAKEN, 2)) X(setbuf, NO, BYTES(TAKEN, BUFSIZ))

#define FILES(X)                                                                                   \
    AND_64(X, open, TEXT) AND_64(X, openat, NO, TEXT) AND_64(X, creat, TEXT) X(opendir, TEXT)      \
    X(__open_2, TEXT) X(__open64_2, TEXT) X(__openat_2, NO, TEXT) X(__openat64_2, NO, TEXT)        \
    AND_64(X, stat, TEXT, STAT) AND_64(X, lstat, TEXT, STAT) AND_64(X, fstat, NO, STAT)            \
    AND_64(X, fstatat, NO, TEXT, STAT) X(statx, NO, TEXT, NO, NO, OUT(struct statx))               \
    AND_64(X, statfs, TEXT, OUT(struct statfs)) AND_64(X, fstatfs, NO, OUT(struct statfs))         \
    AND_64(X, statvfs, TEXT) AND_64(X, scandir, TEXT) AND_64(X, truncate, TEXT) X(pathconf, TEXT)  \
    X(access, TEXT) X(eaccess, TEXT) X(euidaccess, TEXT) X(faccessat, NO, TEXT)                    \
    X(chdir, TEXT) X(chroot, TEXT) X(chmod, TEXT) X(fchmodat, NO, TEXT) X(chown, TEXT)             \
    X(lchown, TEXT) X(fchownat, NO, TEXT) X(mkdir, TEXT) X(mkdirat, NO, TEXT) X(rmdir, TEXT)       \
    X(mkfifo, TEXT) X(mknod, TEXT) X(unlink, TEXT) X(unlinkat, NO, TEXT) X(remove, TEXT)           \
    X(rename, TEXT, TEXT) X(renameat, NO, TEXT, NO, TEXT) X(renameat2, NO, TEXT, NO, TEXT)         \
    X(link, TEXT, TEXT) X(linkat, NO, TEXT, NO, TEXT) X(symlink, TEXT, TEXT)                       \
    X(symlinkat, TEXT, NO, TEXT) X(readlink, TEXT, BY(FILLED, 2))                                  \
    X(__readlink_chk, TEXT, BY(FILLED, 2)) X(readlinkat, NO, TEXT, BY(FILLED, 3))                  \
    X(getcwd, BY(LINE, 1)) X(__getcwd_chk, BY(LINE, 1))                                            \
    X(realpath, TEXT, BYTES(LINE, PATH_MAX)) X(__realpath_chk, TEXT, BYTES(LINE, PATH_MAX))        \
    AND_64(X, mkstemp, TEMPLATE) AND_64(X, mkostemp, TEMPLATE) AND_64(X, mkstemps, TEMPLATE)       \
    X(mkdtemp, TEMPLATE) X(memfd_create, TEXT) X(inotify_add_watch, NO, TEXT)                      \
    X(utime, TEXT) X(utimes, TEXT) X(futimens, NO, IN(struct timespec[2]))                         \
    X(utimensat, NO, TEXT, IN(struct timespec[2])) X(getdents64, NO, BY(FILLED, 2))                \
    X(getxattr, TEXT, TEXT, BY(FILLED, 3)) X(fgetxattr, NO, TEXT, BY(FILLED, 3))                   \
    X(setxattr, TEXT, TEXT, BY(READ, 3)) X(fsetxattr, NO, TEXT, BY(READ, 3))                       \
    X(pipe, OUT(int[2])) X(pipe2, OUT(int[2])) X(ioctl, NO, NO, CONTROL(BY_REQUEST, 1))            \
    AND_64(X, fcntl, NO, NO, CONTROL(BY_COMMAND, 1)) X(ttyname_r, NO, BY(CHANGED, 2))

#define SOCKETS(X)                                                                                 \
    X(bind, NO, ARRAY(READ, 2, char)) X(connect, NO, ARRAY(READ, 2, char))                         \
    X(accept, NO, ADDRESS_AND_LENGTH(1)) X(accept4, NO, ADDRESS_AND_LENGTH(1))                     \
    X(getsockname, NO, ADDRESS_AND_LENGTH(1)) X(getpeername, NO, ADDRESS_AND_LENGTH(1))            \
    X(getsockopt, NO, NO, NO, ADDRESS_AND_LENGTH(3))                                               \
    X(setsockopt, NO, NO, NO, ARRAY(READ, 4, char)) X(socketpair, NO, NO, NO, OUT(int[2]))         \
    X(poll, ARRAY(CHANGED, 1, struct pollfd)) X(__poll_chk, ARRAY(CHANGED, 1, struct pollfd))      \
    X(ppoll, ARRAY(CHANGED, 1, struct pollfd), NO, TIME, SIGNALS)                                  \
    X(__ppoll_chk, ARRAY(CHANGED, 1, struct pollfd), NO, TIME, SIGNALS)                            \
    X(select, NO, DESCRIPTORS, DESCRIPTORS, DESCRIPTORS, BOTH(struct timeval))                     \
    X(pselect, NO, DESCRIPTORS, DESCRIPTORS, DESCRIPTORS, TIME, SIGNALS)                           \
    X(epoll_ctl, NO, NO, NO, IN(struct epoll_event))                                               \
    X(epoll_wait, NO, ARRAY(FILLED, 2, struct epoll_event))                                        \
    X(epoll_pwait, NO, ARRAY(FILLED, 2, struct epoll_event), NO, NO, SIGNALS)

#define PROCESSES(X)                                                                               \
    X(time, OUT(time_t)) X(gettimeofday, OUT(struct timeval), OUT(struct timezone))                \
    X(clock_gettime, NO, OUT(struct timespec)) X(clock_getres, NO, OUT(struct timespec))           \
    X(gmtime_r, IN(time_t), OUT(struct tm)) X(localtime_r, IN(time_t), OUT(struct tm))             \
    X(nanosleep, TIME, BOTH(struct timespec))                                                      \
    X(clock_nanosleep, NO, NO, TIME, BOTH(struct timespec))                                        \
    X(setitimer, NO, IN(struct itimerval), OUT(struct itimerval))                                  \
    X(getitimer, NO, OUT(struct itimerval)) X(times, OUT(struct tms))                              \
    X(timer_settime, NO, NO, IN(struct itimerspec), OUT(struct itimerspec))                        \
    X(timerfd_settime, NO, NO, IN(struct itimerspec), OUT(struct itimerspec))                      \
    X(wait, BOTH(int)) X(waitpid, NO, BOTH(int)) X(waitid, NO, NO, BOTH(siginfo_t))                \
    X(wait3, BOTH(int), NO, BOTH(struct rusage)) X(wait4, NO, BOTH(int), NO, BOTH(struct rusage))  \
    X(getrusage, NO, OUT(struct rusage)) X(uname, OUT(struct utsname))                             \
    X(sysinfo, OUT(struct sysinfo)) X(getgroups, NO, ARRAY(FILLED, 0, gid_t))                      \
    X(setgroups, NO, ARRAY(READ, 0, gid_t)) X(getresuid, OUT(uid_t), OUT(uid_t), OUT(uid_t))       \
    X(getresgid, OUT(gid_t), OUT(gid_t), OUT(gid_t)) X(sched_getaffinity, NO, NO, BY(WRITTEN, 1))  \
    X(sched_setaffinity, NO, NO, BY(READ, 1)) X(sigsuspend, SIGNALS) X(sigwait, SIGNALS)           \
    X(sigpending, BYTES(WRITTEN, KERNEL_SIGSET_SIZE)) X(signalfd, NO, SIGNALS)                     \
    X(sigwaitinfo, SIGNALS, OUT(siginfo_t)) X(sigtimedwait, SIGNALS, OUT(siginfo_t), TIME)         \
    X(sigaltstack, IN(stack_t), OUT(stack_t)) X(system, TEXT)                                      \
    X(posix_spawn, BOTH(pid_t), TEXT, SPAWN_SETTINGS, WORDS, WORDS)                                \
    X(posix_spawnp, BOTH(pid_t), TEXT, SPAWN_SETTINGS, WORDS, WORDS)                               \
    X(mlock, PAGES(0)) X(mlock2, PAGES(0)) X(munlock, PAGES(0)) X(madvise, PAGES(2))               \
    X(mprotect, PAGES(0))

#define LOCKS(X)                                                                                   \
    X(pthread_mutex_init, TAKE(pthread_mutex_t)) X(pthread_mutex_destroy, MUTEX)                   \
    X(pthread_mutex_lock, MUTEX) X(pthread_mutex_trylock, MUTEX) X(pthread_mutex_unlock, MUTEX)    \
    X(pthread_mutex_timedlock, MUTEX, TIME) X(pthread_mutex_clocklock, MUTEX, NO, TIME)            \
    X(pthread_mutex_consistent, MUTEX)                                                             \
    X(pthread_cond_init, TAKE(pthread_cond_t)) X(pthread_cond_destroy, CONDITION)                  \
    X(pthread_cond_signal, CONDITION) X(pthread_cond_broadcast, CONDITION)                         \
    X(pthread_cond_wait, CONDITION, MUTEX) X(pthread_cond_timedwait, CONDITION, MUTEX, TIME)       \
    X(pthread_cond_clockwait, CONDITION, MUTEX, NO, TIME)                                          \
    X(pthread_rwlock_init, TAKE(pthread_rwlock_t)) X(pthread_rwlock_destroy, RWLOCK)               \
    X(pthread_rwlock_rdlock, RWLOCK) X(pthread_rwlock_wrlock, RWLOCK)                              \
    X(pthread_rwlock_tryrdlock, RWLOCK) X(pthread_rwlock_trywrlock, RWLOCK)                        \
    X(pthread_rwlock_timedrdlock, RWLOCK, TIME) X(pthread_rwlock_timedwrlock, RWLOCK, TIME)        \
    X(pthread_rwlock_clockrdlock, RWLOCK, NO, TIME) X(pthread_rwlock_unlock, RWLOCK)               \
    X(pthread_rwlock_clockwrlock, RWLOCK, NO, TIME)                                                \
    X(pthread_barrier_init, TAKE(pthread_barrier_t))                                               \
    X(pthread_barrier_wait, KEEP(pthread_barrier_t))                                               \
    X(pthread_barrier_destroy, KEEP(pthread_barrier_t))                                            \
    X(sem_init, TAKE(sem_t)) X(sem_destroy, KEEP(sem_t)) X(sem_post, KEEP(sem_t))                  \
    X(sem_wait, KEEP(sem_t)) X(sem_trywait, KEEP(sem_t)) X(sem_getvalue, KEEP(sem_t), OUT(int))    \
    X(sem_timedwait, KEEP(sem_t), TIME) X(sem_clockwait, KEEP(sem_t), NO, TIME)                    \
    X(mtx_init, TAKE(pthread_mutex_t)) X(mtx_destroy, MUTEX) X(mtx_lock, MUTEX)                    \
    X(mtx_trylock, MUTEX) X(mtx_timedlock, MUTEX, TIME) X(mtx_unlock, MUTEX)                       \
    X(cnd_init, TAKE(pthread_cond_t)) X(cnd_destroy, CONDITION) X(cnd_signal, CONDITION)           \
    X(cnd_broadcast, CONDITION) X(cnd_wait, CONDITION, MUTEX)                                      \
    X(cnd_timedwait, CONDITION, MUTEX, TIME) X(pthread_timedjoin_np, NO, NO, TIME)                 \
    X(thrd_sleep, TIME, BOTH(struct timespec))

// The runtime exports these wrappers, so that libraries with no masked copy get them too.
#define EXPORTED(X) TRANSFERS(X) STREAMS(X) FILES(X) SOCKETS(X) PROCESSES(X) LOCKS(X)

// The runtime stands in front of these already, and goes on to the wrapper. Some of them read their
// arguments with every signal blocked.
#define BEHIND_RUNTIME(X)                                                                          \
    X(pthread_sigmask, NO, IN(sigset_t), BYTES(CHANGED, KERNEL_SIGSET_SIZE))                       \
    X(pthread_create, NO, IN(pthread_attr_t))                                                      \
    X(execv, TEXT, WORDS) X(execvp, TEXT, WORDS) X(execve, TEXT, WORDS, WORDS)                     \
    X(execvpe, TEXT, WORDS, WORDS) X(fexecve, NO, WORDS, WORDS) X(execveat, NO, TEXT, WORDS, WORDS)

// Only masked code gets these: the runtime has the name, or only old programs can link to it.
#define UNEXPORTED(X)                                                                              \
    AND_64(X, getrlimit, NO, OUT(struct rlimit)) AND_64(X, setrlimit, NO, IN(struct rlimit))       \
    AND_64(X, prlimit, NO, NO, IN(struct rlimit), OUT(struct rlimit))                              \
    X(prctl, NO, CONTROL(BY_OPTION, 0)) AND_64(X, __xstat, NO, TEXT, STAT)                         \
    AND_64(X, __lxstat, NO, TEXT, STAT) AND_64(X, __fxstat, NO, NO, STAT)
// clang-format on
