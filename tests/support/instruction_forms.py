"""The instruction forms that have a memory operand, as templates in Intel syntax.

| In braces | Stands for |
|---|---|
| m, a | The operand, with and without its size |
| r, s | Registers of the operand's size. R, S and T are 64-bit, e is 32-bit, h is a high byte |
| x, y, z | Vector registers of the form's width. X and Y are the xmm parts of the first two |
| op, i, n | The mnemonic, a byte, and a small count |

A template leaves no address in a register or in memory, since stock and masked ones differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

CF, PF, AF, ZF, SF, OF = 0x1, 0x4, 0x10, 0x40, 0x80, 0x800
STATUS = CF | PF | AF | ZF | SF | OF
ALL, WIDE, LONG = (1, 2, 4, 8), (2, 4, 8), (4, 8)
CONDITIONS = "o no b ae e ne be a s ns p np l ge le g"


@dataclass(frozen=True)
class Form:
    template: str
    size: int
    width: int = 16
    needs: str = "avx2"
    undefined: int = 0
    is_aligned: bool = False
    # It names rax, rbx, rcx, rdx, rsi or rdi, or uses them unnamed.
    is_fixed: bool = False
    # It reaches beyond `size` bytes.
    strays: bool = False
    # Only the registers that the ABI keeps are compared.
    calls: bool = False
    # It is not supported, and must stop the program.
    stops: bool = False


def forms(mnemonics: str, templates: str, sizes: Sequence[int], **traits: Any) -> list[Form]:
    return [
        Form(template.strip().replace("{op}", mnemonic), size, **traits)
        for mnemonic in mnemonics.split()
        for template in templates.split("|")
        for size in sizes
    ]


def vector_forms(
    mnemonics: str,
    templates: str,
    widths: Sequence[int] = (16, 32),
    part: int = 1,
    size: int | None = None,
    **traits: Any,
) -> list[Form]:
    """The operand has `size` bytes, or else that `part` of the width."""
    return [
        form
        for width in widths
        for form in forms(mnemonics, templates, [size or width // part], width=width, **traits)
    ]


def integer_forms() -> Iterator[Form]:
    both = "{op} {m},{r} | {op} {r},{m} | {op} {m},{n}"
    locked = "lock {op} {m},{r} | lock {op} {m},{n}"
    yield from forms("mov add adc sub sbb cmp", both, ALL)
    yield from forms("and or xor test", both, ALL, undefined=AF)
    yield from forms("add adc sub sbb", locked, ALL, is_aligned=True)
    yield from forms("and or xor", locked, ALL, undefined=AF, is_aligned=True)
    yield from forms("mov add cmp", "{op} {m},-0x12345678", LONG)
    yield from forms("mov add sbb cmp xchg", "{op} {m},{h} | {op} {h},{m}", [1])
    yield from forms("inc dec neg not", "{op} {m} | lock {op} {m}", ALL, is_aligned=True)
    yield from forms("inc neg not", "{op} {m}", WIDE)
    shifts = "{op} {m},1 | {op} {m},{n} | and cl,7; {op} {m},cl"
    yield from forms("shl shr sar rol ror rcl rcr", shifts, ALL, undefined=AF | OF, is_fixed=True)
    yield from forms("shl rol", "{op} {m},cl", LONG, undefined=AF | OF, is_fixed=True)
    double = "{op} {m},{r},{n} | and cl,15; {op} {m},{r},cl"
    yield from forms("shld shrd", double, WIDE, undefined=AF | OF, is_fixed=True)
    bits = {"undefined": OF | SF | AF | PF}
    far = "movsx {R},{b}; {op} {m},{r}"
    yield from forms("bt bts btr btc", "{op} {m},{i}", WIDE, **bits)
    yield from forms("bt bts btr btc", far, WIDE, strays=True, **bits)
    far = far.replace("{op}", "lock {op}")
    yield from forms("bts btr btc", far, WIDE, strays=True, is_aligned=True, **bits)
    yield from forms("bsf bsr", "{op} {r},{m}", WIDE, undefined=STATUS & ~ZF)
    yield from forms("lzcnt tzcnt", "{op} {r},{m}", WIDE, **bits)
    yield from forms("popcnt", "{op} {r},{m}", WIDE)
    product = SF | ZF | AF | PF
    yield from forms("mul imul", "{op} {m}", ALL, undefined=product, is_fixed=True)
    yield from forms("imul", "{op} {r},{m} | {op} {r},{m},{i}", WIDE, undefined=product)
    quotient = "mov edx,0; and eax,0x7f; or {m},1; {op} {m}"
    yield from forms("div idiv", quotient, ALL, undefined=STATUS, is_fixed=True)
    yield from forms(" ".join(f"set{c}" for c in CONDITIONS.split()), "{op} {m}", [1])
    yield from forms(" ".join(f"cmov{c}" for c in CONDITIONS.split()), "{op} {r},{m}", [8])
    yield from forms("cmovb cmove", "{op} {r},{m}", [2, 4])
    yield from forms("movzx movsx", "{op} {e},{m} | {op} {R},{m}", [1, 2])
    yield from forms("movzx movsx", "{op} {w},{m}", [1])
    yield from forms("movsxd", "{op} {R},{m}", [4])
    yield from forms("xchg", "{op} {m},{r}", ALL, is_aligned=True)
    yield from forms("xadd", "{op} {m},{r} | lock {op} {m},{r}", ALL, is_aligned=True)
    exchanges = {"is_fixed": True, "is_aligned": True}
    for lock in ("", "lock "):
        exchange = lock + "{op} {m},{r}"
        yield from forms("cmpxchg", f"{exchange} | mov {{A}},{{m}}; {exchange}", ALL, **exchanges)
        for name, size, low, high in (
            ("cmpxchg8b", 8, "eax", "edx"),
            ("cmpxchg16b", 16, "rax", "rdx"),
        ):
            equal = f"mov {low},{{a}}; mov {high},{{a}}[{size // 2}]; "
            pair = lock + "{op} {a}"
            yield from forms(name, f"{pair} | {equal}{pair}", [size], **exchanges)
    yield from forms("movbe", "{op} {m},{r} | {op} {r},{m}", WIDE)
    yield from forms("movnti", "{op} {m},{r}", LONG)
    yield from forms("crc32", "{op} {e},{m}", [1, 2, 4])
    yield from forms("crc32", "{op} {R},{m}", [1, 8])
    yield from forms("andn", "{op} {r},{s},{m}", LONG, undefined=AF | PF)
    yield from forms("pdep pext", "{op} {r},{s},{m}", LONG)
    yield from forms("mulx", "{op} {r},{s},{m} | {op} {r},{r},{m}", LONG, is_fixed=True)
    yield from forms("bextr bzhi", "{op} {r},{m},{s}", LONG, undefined=AF | SF | PF)
    yield from forms("shlx shrx sarx", "{op} {r},{m},{s}", LONG)
    yield from forms("blsi blsr blsmsk", "{op} {r},{m}", LONG, undefined=AF | PF)
    yield from forms("rorx", "{op} {r},{m},{n}", LONG)
    yield from forms("adcx adox", "{op} {r},{m}", LONG, needs="adx")


def pointer_forms() -> Iterator[Form]:
    """The register that holds the address is also the other operand."""
    own = "lea {R},{a}; "
    yield from forms("mov", own + "{op} {r},[{R}]", LONG)
    yield from forms("movzx", own + "{op} {e},byte ptr [{R}]", [1])
    twice = own + "mov {S},{R}; "
    clear = "; mov {S},0; cmp {S},{S}"
    yield from forms("add", twice + "add {R},[{R}]; sub {R},{S}" + clear, [8])
    yield from forms(
        "mov xchg", twice + "{op} [{R}],{R}; sub [{S}],{S}; mov {R},0" + clear, [8], is_aligned=True
    )
    yield from forms("xadd", twice + "xadd [{R}],{R}; sub [{S}],{S}" + clear, [8])


def stack_and_branch_forms() -> Iterator[Form]:
    pairs = "push {m}; pop {r} | push {r}; pop {m} | push {m}; pop {m}"
    yield from forms("push", pairs, [8])
    yield from forms("push", pairs, [2], stops=True)
    yield from forms("push", "push -{n}; pop {m}", [8])
    yield from forms("pushf", "pushfq; pop {m}; and {m},0x8d5", [8], undefined=AF)
    yield from forms("popf", "and {m},0x8d5; push {m}; popfq", [8])
    yield from forms(
        "call",
        "lea {R},[rip+callee]; mov {m},{R}; call {m}; mov {m},rax; mov {R},0",
        [8],
        calls=True,
    )
    yield from forms(
        "jmp", "lea {R},[rip+1f]; mov {m},{R}; jmp {m}; ud2; 1: mov {m},0; mov {R},0", [8]
    )


def string_forms() -> Iterator[Form]:
    traits: dict[str, Any] = {"is_fixed": True, "strays": True}
    start = "lea rdi,{a}; lea {T},{a}; not {T}; mov ecx,{n}; "
    end = "; cld; lea rdi,[rdi+{T}]; lea rsi,[rsi+{T}]; mov {T},0"
    for size, letter in zip(ALL, "bwdq", strict=True):
        repeated = ["", "rep "]
        compared = ["", "repe ", "repne "]
        for name, prefixes in {
            "movs": repeated,
            "stos": repeated,
            "lods": [""],
            "cmps": compared,
            "scas": compared,
        }.items():
            for direction in ("", "std; "):
                for prefix in prefixes:
                    work = f"lea rsi,[rdi+{{d}}]; {direction}{prefix}{name}{letter}"
                    yield Form(start + work + end, size, **traits)
        mixed = "lea rdi,{a}; lea rsi,[rip+forms_before+128]; mov ecx,{n}; "
        for swap in ("", "xchg rsi,rdi; "):
            after = "; mov rax,[rip+forms_before+128]; mov esi,0; mov edi,0"
            yield Form(f"{mixed}{swap}rep movs{letter}{after}", size, **traits)
    yield Form(start + "mov rsi,rdi; mov ecx,0; rep movsb" + end, 1, **traits)
    yield Form("lea rbx,{a}; and eax,63; xlatb; mov ebx,0", 1, stops=True, **traits)


def legacy_forms() -> Iterator[Form]:
    result = "; fstp qword ptr [rip+forms_after+{spare}]"
    yield from forms("fld", "{op} {m}" + result, [4, 8])
    yield from forms("fild", "{op} {m}" + result, WIDE)
    yield from forms("fadd fmul fsubr fdiv", "fldpi; {op} {m}" + result, LONG)
    yield from forms("fiadd fimul", "fldpi; {op} {m}" + result, [2, 4])
    yield from forms("fstp", "fldpi; {op} {m}", [4, 8, 10])
    yield from forms("fld", "fldpi; fstp {m}; fld {m}" + result, [10])
    yield from forms("fistp fisttp", "fldpi; {op} {m}", WIDE)
    yield from forms("fldcw", "fnstcw {m}; fldcw {m}", [2])
    yield from forms("ldmxcsr", "mov {m},0x1f80; ldmxcsr {m}; mov {m},0; stmxcsr {m}", [4])
    around = "movq mm1,{R}; %s; movq {R},mm1; emms"
    yield from forms("movq paddb pxor pmullw pshufb psllq punpckhbw", around % "{op} mm1,{m}", [8])
    yield from forms("movd punpcklbw", around % "{op} mm1,{m}", [4])
    yield from forms("movq movntq", around % "{op} {m},mm1", [8])
    yield from forms("movd", around % "{op} {m},mm1", [4])


def sse_forms() -> Iterator[Form]:
    load, store, picked = "{op} {x},{m}", "{op} {m},{x}", "{op} {x},{m},{i}"
    aligned = {"is_aligned": True}
    yield from forms("movups movupd movdqu", f"{load} | {store}", [16])
    yield from forms("movaps movapd movdqa", f"{load} | {store}", [16], **aligned)
    yield from forms("lddqu", load, [16])
    yield from forms("movntdq movntps", store, [16], **aligned)
    yield from forms("movd movss", f"{load} | {store}", [4])
    yield from forms("movq movsd movlps movlpd movhps movhpd", f"{load} | {store}", [8])
    packed = """movntdqa pxor pand pandn por paddb paddd paddq psubw pmuludq pmulld pmaddwd pshufb
        pcmpeqb pcmpgtd punpcklbw punpckhqdq packuswb psllq psrad pminub pabsd ptest xorps andnpd
        addps mulpd sqrtps unpcklps cvtdq2ps cvttpd2dq movshdup"""
    yield from forms(packed, load, [16], **aligned)
    yield from forms("pshufd pshuflw palignr pblendw shufps shufpd", picked, [16], **aligned)
    yield from forms("pblendvb blendvps", "{op} {x},{m},xmm0", [16], **aligned)
    yield from forms("pcmpistri pcmpistrm", picked, [16], is_fixed=True)
    yield from forms("addss sqrtss comiss cvtss2sd cvtsi2sd pmovzxbd pmovsxwq", load, [4])
    scalars = "mulsd ucomisd cvtsd2ss cvtsi2ss cvtdq2pd cvtps2pd movddup pmovzxbw pmovsxdq"
    yield from forms(scalars, load, [8])
    yield from forms("pmovzxbq", load, [2])
    yield from forms("cvttsd2si", "{op} {e},{m} | {op} {R},{m}", [8])
    yield from forms("cvtss2si", "{op} {R},{m}", [4])
    yield from forms("roundsd cmpsd", "{op} {x},{m},{n}", [8])
    yield from forms("insertps", picked, [4])
    yield from forms("extractps vextractps", "{op} {m},{x},{i}", [4])
    for size, letter in zip(ALL, "bwdq", strict=True):
        yield from forms(f"pinsr{letter}", picked, [size])
        yield from forms(f"vpinsr{letter}", "{op} {x},{y},{m},{i}", [size])
        yield from forms(f"pextr{letter} vpextr{letter}", "{op} {m},{x},{i}", [size])
        yield from vector_forms(f"vpbroadcast{letter}", load, size=size)
    rounds = "aesenc aesenclast aesdec aesdeclast aesimc"
    yield from forms(rounds, load, [16], needs="aes", **aligned)
    yield from forms("aeskeygenassist pclmulqdq", picked, [16], needs="aes", **aligned)
    hashes = "sha1msg1 sha1msg2 sha1nexte sha256msg1 sha256msg2 sha256rnds2"
    yield from forms(hashes, load, [16], needs="sha_ni", **aligned)
    yield from forms("sha1rnds4", picked, [16], needs="sha_ni", **aligned)
    selected = "lea rdi,{a}; {op} {x},{y}; mov edi,0"
    yield from forms("maskmovdqu vmaskmovdqu", selected, [16], is_fixed=True, stops=True)


def avx_forms() -> Iterator[Form]:
    load, store, three = "{op} {x},{m}", "{op} {m},{x}", "{op} {x},{y},{m}"
    yield from vector_forms("vmovups vmovdqu", f"{load} | {store}")
    yield from vector_forms("vmovaps vmovdqa", f"{load} | {store}", is_aligned=True)
    yield from vector_forms("vmovntdq", store, is_aligned=True)
    yield from vector_forms("vlddqu vptest vpabsb vcvtdq2ps vsqrtpd vmovsldup", load)
    packed = """vpxor vpand vpandn vpaddd vpaddq vpmuludq vpshufb vpcmpeqd vpunpckldq vpsllvd
        vxorps vmulpd vpermilps vfmadd231ps"""
    yield from vector_forms(packed, three)
    yield from vector_forms("vpxor vpsubq", "{op} {x},{x},{m}")
    yield from vector_forms("vpsllq", three, size=16)
    yield from vector_forms("vpalignr vpblendd vshufps", three + ",{i}")
    yield from vector_forms("vpshufd", load + ",{i}")
    yield from vector_forms("vpblendvb", three + ",{z}")
    yield from vector_forms("vpermq", load + ",{i}", [32])
    yield from vector_forms("vpermd", three, [32])
    yield from vector_forms("vperm2i128", three + ",{i}", [32])
    yield from vector_forms("vinserti128 vinsertf128", three + ",{i}", [32], part=2)
    yield from vector_forms("vextracti128 vextractf128", store + ",{i}", [32], part=2)
    yield from vector_forms("vbroadcasti128 vbroadcastf128", load, [32], part=2)
    yield from vector_forms("vbroadcastss", load, size=4)
    yield from vector_forms("vbroadcastsd", load, [32], size=8)
    yield from vector_forms("vpmovzxbw vpmovsxdq vcvtps2pd vcvtph2ps", load, part=2)
    yield from vector_forms("vpmovzxbd", load, part=4)
    yield from vector_forms("vcvtps2ph", store + ",0", part=2)
    yield from vector_forms("vcvtpd2ps", "{op} {X},{m}")
    yield from forms("vmovd vmovss", f"{load} | {store}", [4])
    yield from forms("vmovq vmovsd", f"{load} | {store}", [8])
    yield from forms("vmovddup vucomisd", load, [8])
    yield from forms("vmovlps vmovhps vmovlpd vmovhpd", f"{three} | {store}", [8])
    yield from forms("vaddsd vcvtsi2sd vfmadd213sd", three, [8])
    masked = "vmaskmovps vmaskmovpd vpmaskmovd vpmaskmovq"
    yield from vector_forms(masked, three + " | {op} {m},{y},{x}")
    yield from vector_forms("vaesenc vaesdeclast", three, [16], needs="aes")
    yield from vector_forms("vpclmulqdq", three + ",{i}", [16], needs="aes")
    yield from vector_forms("vaesenc vaesdeclast", three, [32], needs="vaes")
    yield from vector_forms("vpclmulqdq", three + ",{i}", [32], needs="vpclmulqdq")
    for name, shift, index in [
        ("vpgatherdd vgatherdps", "vpsrld {y},{y},29", "y"),
        ("vpgatherqq", "vpsrlq {y},{y},61", "y"),
        ("vpgatherdq", "vpsrld {y},{y},29", "Y"),
    ]:
        gather = f"lea {{R}},{{a}}; {shift}; {{op}} {{x}},[{{R}}+{{{index}}}*4],{{z}}; mov {{R}},0"
        yield from vector_forms(name, gather, strays=True)


def avx512_forms() -> Iterator[Form]:
    def each(
        mnemonics: str, templates: str, widths: Sequence[int] = (16, 32, 64), **traits: Any
    ) -> list[Form]:
        return vector_forms(mnemonics, templates, widths, needs="avx512bw", **traits)

    loads = "{op} {x},{m} | {op} {x}{{k1}},{m} | {op} {x}{{k2}}{{z}},{m}"
    stores = "{op} {m},{x} | {op} {m}{{k1}},{x}"
    yield from each("vmovdqu8 vmovdqu64", f"{loads} | {stores}")
    yield from each("vmovdqa32", f"{loads} | {stores}", [64], is_aligned=True)
    yield from each("vpxorq vpaddd vpermt2d", "{op} {x},{y},{m} | {op} {x}{{k3}},{y},{m}")
    yield from each("vpternlogq valignd", "{op} {x},{y},{m},{i}", [64])
    yield from each("vpaddq vpandq", "{op} {x}{{k1}},{y},qword bcst {a}", size=8)
    yield from each("vpaddd", "{op} {x},{y},dword bcst {a}", size=4)
    yield from each("vpbroadcastd", loads, [64], size=4)
    yield from each("vbroadcasti32x4", loads, [32, 64], size=16)
    yield from each("vinserti64x4", "{op} {x},{y},{m},1", [64], part=2)
    yield from each("vextracti32x4", "{op} {m},{x},1 | {op} {m}{{k1}},{x},1", [64], part=4)
    yield from each("vpmovqd", stores, [64], part=2)
    yield from each("vpcmpeqb", "{op} k1,{x},{m} | {op} k1{{k2}},{x},{m}", [64])
    yield from each("vpexpandd", "{op} {x}{{k1}},{m}", [64])
    yield from each("vpcompressd", "{op} {m}{{k1}},{x}", [64])
    gather = "lea {R},{a}; vpsrld {y},{y},29; {op} {x}{{k1}},[{R}+{y}*4]; mov {R},0"
    yield from each("vpgatherdd", gather, [64], strays=True)
    for size, letter in zip(ALL, "bwdq", strict=True):
        yield from forms(f"kmov{letter}", "{op} k1,{m} | {op} {m},k1", [size], needs="avx512bw")
