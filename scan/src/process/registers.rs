//! Reads the registers of a paused thread, including PKRU.

use std::arch::x86_64::__cpuid_count;
use std::io;
use std::sync::LazyLock;

const NT_PRSTATUS: usize = 1;
const NT_X86_XSTATE: usize = 0x202;

/// The start of `user_regs_struct`.
const GENERAL: [&str; 15] = [
    "r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi",
    "rdi",
];

// Offsets in the fixed part of an XSAVE area.
const X87_OFFSET: usize = 32;
const XMM_OFFSET: usize = 160;
const ENABLED_COMPONENTS_OFFSET: usize = 464;

// XSAVE components, whose offsets differ between processors.
const YMM_HIGH: usize = 2;
const OPMASK: usize = 5;
const ZMM_HIGH: usize = 6;
const ZMM_16_TO_31: usize = 7;
const PKRU: usize = 9;

static COMPONENT_OFFSETS: LazyLock<[usize; PKRU + 1]> = LazyLock::new(|| {
    // SAFETY: every x86-64 processor has CPUID. Only older compilers call it unsafe.
    #[allow(unused_unsafe)]
    std::array::from_fn(|component| unsafe { __cpuid_count(0xd, component as u32) }.ebx as usize)
});

pub struct Thread {
    pub tid: i32,
    pub registers: Vec<Register>,
    pub open_keys: Vec<u8>,
}

pub struct Register {
    pub name: String,
    pub bytes: Vec<u8>,
}

pub fn read(tid: i32) -> io::Result<Thread> {
    let general = register_set(tid, NT_PRSTATUS)?;
    let xsave = Xsave(register_set(tid, NT_X86_XSTATE)?);
    let mut registers = Vec::new();
    let mut add = |name: String, bytes: &[u8]| {
        let bytes = bytes.to_vec();
        registers.push(Register { name, bytes });
    };
    for (name, bytes) in GENERAL.into_iter().zip(general.chunks(8)) {
        add(name.into(), bytes);
    }
    for number in 0..8 {
        add(format!("st{number}"), xsave.at(X87_OFFSET + 16 * number, 8));
        add(format!("k{number}"), xsave.element(OPMASK, number, 8));
    }
    for number in 0..16 {
        let parts = [
            xsave.at(XMM_OFFSET + 16 * number, 16),
            xsave.element(YMM_HIGH, number, 16),
            xsave.element(ZMM_HIGH, number, 32),
        ];
        let bytes = parts.concat();
        let width = match bytes.len() {
            64 => 'z',
            32 => 'y',
            _ => 'x',
        };
        add(format!("{width}mm{number}"), &bytes);
        add(
            format!("zmm{}", number + 16),
            xsave.element(ZMM_16_TO_31, number, 64),
        );
    }
    let open_keys = match xsave.element(PKRU, 0, 4).try_into() {
        Ok(pkru) => open_keys(u32::from_le_bytes(pkru)),
        Err(_) => Vec::new(),
    };
    Ok(Thread {
        tid,
        registers,
        open_keys,
    })
}

/// Each key has two bits in PKRU; the lower one disables all access.
fn open_keys(pkru: u32) -> Vec<u8> {
    (1..16).filter(|key| (pkru >> (2 * key)) & 1 == 0).collect()
}

/// An XSAVE area as ptrace gives it. State that the processor lacks reads as empty.
struct Xsave(Vec<u8>);

impl Xsave {
    fn at(&self, offset: usize, length: usize) -> &[u8] {
        self.0.get(offset..offset + length).unwrap_or_default()
    }

    fn element(&self, component: usize, number: usize, size: usize) -> &[u8] {
        match self.at(ENABLED_COMPONENTS_OFFSET + component / 8, 1) {
            [enabled] if enabled & (1 << (component % 8)) != 0 => {
                self.at(COMPONENT_OFFSETS[component] + number * size, size)
            }
            _ => &[],
        }
    }
}

fn register_set(tid: i32, kind: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0u8; 16 << 10];
    let mut buffer = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };
    // SAFETY: the kernel writes at most `iov_len` bytes to `bytes`, which outlives the call.
    if unsafe { libc::ptrace(libc::PTRACE_GETREGSET, tid, kind, &raw mut buffer) } == -1 {
        return Err(io::Error::last_os_error());
    }
    bytes.truncate(buffer.iov_len);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::open_keys;

    #[test]
    fn a_read_only_key_is_open() {
        assert_eq!(open_keys(0x5555_5554), []);
        assert_eq!(open_keys(0x5555_5590), [1, 3]);
    }
}
