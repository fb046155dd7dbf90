"""Loops over bytes, which are masked eight turns at a time, and others that only look like them."""

from collections.abc import Iterator

from tests.support.instruction_forms import Form

COPY = "movzx eax,byte ptr [rsi+rbx]; mov [rdi+rbx],al"
COMBINE = "mov al,[rsi+rbx]; %s al,[rdx+rbx]; mov [rdi+rbx],al"
UP = "; inc rbx; cmp rbx,rcx; jne 1b"

# rdi is written, rsi and rdx are read, rcx has the length and rbx is zero.
LOOPS = [
    COPY + UP,
    COPY + "; add rbx,1; cmp rbx,rcx; jb 1b",
    COPY + "; inc rbx; cmp rcx,rbx; ja 1b",
    COPY + "; inc rbx; cmp ebx,ecx; jl 1b",
    COPY + "; inc rbx; cmp ecx,ebx; jg 1b",
    COPY + "; inc ebx; cmp ebx,29; jne 1b",
    COPY + "; inc rbx; sub ecx,1; jne 1b",
    *(COMBINE % operation + UP for operation in ("xor", "and", "or")),
    "mov al,[rsi+rbx]; xor [rdi+rbx],al" + UP,
    "mov al,[rsi+rbx]; mov {b},[rdx+rbx]; xor al,{b}; mov [rdi+rbx],al" + UP + "; mov {R},0",
    "mov al,[rsi]; inc rsi; inc rdi; mov [rdi-1],al; dec rcx; jne 1b",
    "inc rsi; mov al,[rsi-1]; xor al,[rdx]; inc rdx; mov [rdi],al; inc rdi; dec ecx; jne 1b",
    "mov al,[rsi+rbx]; inc rbx; cmp rbx,rcx; mov [rdi+rbx-1],al; jne 1b",
    # Near misses.
    COMBINE % "add" + UP,
    COPY + "; inc rbx; cmp rbx,rcx; jbe 1b",
    COPY + "; add rbx,2; cmp rbx,rcx; jb 1b",
    COPY + "; cmp rbx,rcx; lea rbx,[rbx+1]; jne 1b",
    COPY + "; inc rbx; cmp bl,cl; jne 1b",
    COPY + UP + "; mov ecx,eax",
    COPY + "; mov [rdi+rbx+1],al" + UP,
    "xor al,[rsi+rbx]; mov [rdi+rbx],al" + UP,
    "mov al,[rsi]; mov [rdi+rbx],al" + UP,
    "mov al,[rsi+rbx*2]; mov [rdi+rbx],al" + UP,
    "mov ah,[rsi+rbx]; mov [rdi+rbx],ah" + UP,
    "mov al,[rsi+rcx]; mov [rdi+rcx],al; dec rcx; jne 1b",
    "mov al,[rsi+rbx]; mov [rdi+rbx],bl" + UP,
]


def near(register: str) -> str:
    """Up to 16 bytes from the operand, by the register's random value."""
    return f"and {register},31; lea {register},[{{T}}+{register}-16]"


def ordinary(register: str) -> str:
    """Among the dumped vectors that no such case has."""
    return f"and {register},31; lea {{S}},[rip+forms_after+1024]; add {register},{{S}}"


def constant(register: str) -> str:
    return f"lea {register},[rip+forms_before+{{i}}]"


def loop_forms() -> Iterator[Form]:
    start = "lea {T},{a}; and ecx,31; add ecx,{n}; mov ebx,0"
    end = "sete bl; sub rdi,{T}; sub rsi,{S}; mov eax,0; mov edx,0; mov {S},0; mov {T},0; cmp ecx,1"
    for loop in LOOPS:
        for to, first, second in [
            (near, near, near),
            (near, near, constant),
            (near, constant, near),
            (ordinary, near, constant),
        ]:
            pointers = f"{first('rsi')}; {second('rdx')}; {to('rdi')}; mov {{S}},rsi; mov {{T}},rdi"
            yield Form(f"{start}; {pointers}; 1: {loop}; {end}", 1, is_fixed=True, strays=True)
