"""Prints what one copy of a library computes. Usage: use_library.py NAME PATH"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p, create_string_buffer

MESSAGE = bytes(range(256)) * 9
MODULE = b"define i64 @f(i64 %a, i64 %b) {\n%q = sdiv i64 %a, 7\n%r = mul i64 %q, %b\nret i64 %r\n}"


def function(library, name, result=c_void_p):
    """A C function whose result stays a pointer when it is passed on."""
    found = library[name]
    found.restype = result
    return (lambda *arguments: c_void_p(found(*arguments))) if result is c_void_p else found


def nettle(library):
    for name, size in (("sm3", 32), ("sha1", 20), ("sha512", 64), ("ripemd160", 20)):
        state, digest = create_string_buffer(1024), create_string_buffer(size)
        library[f"nettle_{name}_init"](state)
        library[f"nettle_{name}_update"](state, c_size_t(len(MESSAGE)), MESSAGE)
        library[f"nettle_{name}_digest"](state, c_size_t(size), digest)
        print(digest.raw.hex())


def crypto(library):
    for name in (b"SHA256", b"SHA3-512", b"BLAKE2B-512"):
        digest, size = create_string_buffer(64), c_size_t(len(MESSAGE))
        assert library.EVP_Q_digest(None, name, None, MESSAGE, size, digest, None)
        print(digest.raw.hex())


def llvm(library):
    def call(name, *arguments, result=c_void_p):
        return function(library, f"LLVM{name}", result)(*arguments)

    for backend, triple in (("X86", b"x86_64"), ("AArch64", b"aarch64"), ("AMDGPU", b"amdgcn")):
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
            call(f"Initialize{backend}{part}")
        module, target, listing, error = c_void_p(), c_void_p(), c_void_p(), c_char_p()
        text = call("CreateMemoryBufferWithMemoryRangeCopy", MODULE, c_size_t(len(MODULE)), b"f")
        call("ParseIRInContext", call("ContextCreate"), text, byref(module), byref(error))
        call("GetTargetFromTriple", triple, byref(target), byref(error))
        machine = call("CreateTargetMachine", target, triple, b"", b"", 2, 0, 0)
        call("TargetMachineEmitToMemoryBuffer", machine, module, 0, byref(error), byref(listing))
        size = call("GetBufferSize", listing, result=c_size_t)
        print(ctypes.string_at(call("GetBufferStart", listing), size).decode())


USES = {"libnettle": nettle, "libcrypto": crypto, "libLLVM-14": llvm}
USES[sys.argv[1]](ctypes.CDLL(sys.argv[2]))
