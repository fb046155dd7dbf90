//! A safe face for Intel XED, the decoder that the rewriter does not use.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::ops::Range;
use std::sync::Once;
use std::{mem, ptr};

use xed_sys as sys;

/// No x86 instruction is longer.
pub const MAX_LENGTH: usize = 15;

/// One decoded 64-bit instruction. Its `Display` form is Intel syntax.
#[derive(Clone)]
pub struct Instruction {
    address: u64,
    bytes: [u8; MAX_LENGTH],
    /// Its pointer to the instruction's bytes is stale; `with_bytes` renews it.
    decoded: sys::xed_decoded_inst_t,
}

fn initialise() {
    static TABLES: Once = Once::new();
    // SAFETY: `Once` keeps every other use of XED waiting until its globals are written.
    TABLES.call_once(|| unsafe {
        sys::xed_tables_init();
        sys::xed_format_set_options(sys::xed_format_options_t {
            omit_unit_scale: 1,
            lowercase_hex: 1,
            ..mem::zeroed()
        });
    });
}

/// Calls an accessor of XED's on the decoded instruction.
macro_rules! get {
    ($instruction:expr, $accessor:ident $(, $argument:expr)*) => {
        // SAFETY: the instruction was decoded without error, and the accessor reads only its fields.
        unsafe { sys::$accessor(&$instruction.decoded $(, $argument)*) }
    };
}

impl Instruction {
    /// The instruction at the start of `code`, which lies at `address`, if it is valid and whole.
    pub fn decode(code: &[u8], address: u64) -> Option<Self> {
        initialise();
        let available = code.len().min(MAX_LENGTH);
        let mut bytes = [0; MAX_LENGTH];
        bytes[..available].copy_from_slice(&code[..available]);
        // SAFETY: zeroes are XED's blank state, and it reads at most `available` bytes.
        unsafe {
            let mut decoded: sys::xed_decoded_inst_t = mem::zeroed();
            sys::xed_decoded_inst_set_mode(
                &mut decoded,
                sys::XED_MACHINE_MODE_LONG_64,
                sys::XED_ADDRESS_WIDTH_64b,
            );
            // Without this, ENDBR64 and its kin decode as the no-ops that they once were.
            sys::xed3_operand_set_cet(&mut decoded, 1);
            let error = sys::xed_decode(&mut decoded, bytes.as_ptr(), available as u32);
            (error == sys::XED_ERROR_NONE).then_some(Self {
                address,
                bytes,
                decoded,
            })
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn length(&self) -> usize {
        get!(self, xed_decoded_inst_get_length) as usize
    }

    /// The address of the next instruction.
    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.length() as u64)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length()]
    }

    /// XED's name for the operation, such as `CALL_NEAR` or `WRPKRU`.
    pub fn mnemonic(&self) -> &'static str {
        let class = get!(self, xed_decoded_inst_get_iclass);
        // SAFETY: XED returns a string constant for every class.
        let name = unsafe { CStr::from_ptr(sys::xed_iclass_enum_t2str(class)) };
        name.to_str().unwrap_or_default()
    }

    /// Where in `bytes` the last opcode byte is, after any prefix and escape.
    pub fn opcode_position(&self) -> usize {
        get!(self, xed3_operand_get_pos_nominal_opcode) as usize
    }

    /// Where in `bytes` the ModRM and SIB bytes are; empty if there is neither.
    pub fn modrm_field(&self) -> Range<usize> {
        let start = get!(self, xed3_operand_get_pos_modrm) as usize;
        let has_modrm = get!(self, xed3_operand_get_has_modrm) != 0;
        let has_sib = get!(self, xed3_operand_get_has_sib) != 0;
        start..start + usize::from(has_modrm) + usize::from(has_sib)
    }

    /// Where in `bytes` the displacement of a memory operand or of a branch is; empty if none.
    pub fn displacement_field(&self) -> Range<usize> {
        let start = get!(self, xed3_operand_get_pos_disp) as usize;
        if start == 0 {
            return 0..0;
        }
        let immediate = self.immediate_field();
        if immediate.is_empty() {
            start..self.length()
        } else {
            start..immediate.start
        }
    }

    /// Where in `bytes` the immediates are; empty if there are none.
    pub fn immediate_field(&self) -> Range<usize> {
        match get!(self, xed3_operand_get_pos_imm) as usize {
            0 => 0..0,
            start => start..self.length(),
        }
    }

    /// Where a relative jump or call goes.
    pub fn branch_target(&self) -> Option<u64> {
        let distance = get!(self, xed_decoded_inst_get_branch_displacement);
        (get!(self, xed_decoded_inst_get_branch_displacement_width) != 0)
            .then(|| self.end().wrapping_add_signed(distance))
    }

    /// The address that a RIP-relative operand names.
    pub fn rip_target(&self) -> Option<u64> {
        let distance = get!(self, xed_decoded_inst_get_memory_displacement, 0);
        (get!(self, xed_decoded_inst_get_base_reg, 0) == sys::XED_REG_RIP)
            .then(|| self.end().wrapping_add_signed(distance))
    }

    /// Whether it is a jump, a call or a return.
    pub fn is_branch(&self) -> bool {
        matches!(
            get!(self, xed_decoded_inst_get_category),
            sys::XED_CATEGORY_COND_BR
                | sys::XED_CATEGORY_UNCOND_BR
                | sys::XED_CATEGORY_CALL
                | sys::XED_CATEGORY_RET
        )
    }

    pub fn writes_memory(&self) -> bool {
        (0..get!(self, xed_decoded_inst_number_of_memory_operands))
            .any(|index| get!(self, xed_decoded_inst_mem_written, index) != 0)
    }

    /// Lends XED's own record, for accessors that this type does not wrap.
    pub(crate) fn with_bytes<T>(&self, read: impl FnOnce(&sys::xed_decoded_inst_t) -> T) -> T {
        let mut decoded = self.decoded;
        decoded._byte_array._dec = self.bytes.as_ptr();
        read(&decoded)
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = [0u8; 256];
        // SAFETY: the record is valid, and XED writes no more than the length that it is given.
        self.with_bytes(|decoded| unsafe {
            sys::xed_format_context(
                sys::XED_SYNTAX_INTEL,
                decoded,
                buffer.as_mut_ptr().cast(),
                buffer.len() as c_int - 1,
                self.address,
                ptr::null_mut(),
                None,
            )
        });
        let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
        f.pad(text.to_string_lossy().trim_end())
    }
}

impl fmt::Debug for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}: {self}", self.address)
    }
}

/// The instructions of `code`, which lies at `address`, up to its end or the first invalid one.
pub fn sweep(mut code: &[u8], mut address: u64) -> impl Iterator<Item = Instruction> {
    std::iter::from_fn(move || {
        let instruction = Instruction::decode(code, address)?;
        code = &code[instruction.length()..];
        address = instruction.end();
        Some(instruction)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locates_each_field() {
        let store = Instruction::decode(b"\x48\xc7\x84\x24\x00\x01\0\0\x07\0\0\0", 0).unwrap();
        assert_eq!(store.to_string(), "mov qword ptr [rsp+0x100], 0x7");
        assert_eq!(store.opcode_position(), 1);
        assert_eq!(store.modrm_field(), 2..4);
        assert_eq!(store.displacement_field(), 4..8);
        assert_eq!(store.immediate_field(), 8..12);
    }

    #[test]
    fn resolves_relative_operands_and_stops_at_a_cut_instruction() {
        let code = b"\xe8\x10\0\0\0\x8b\x05\x20\0\0\0\xf3\x0f\x1e\xfa\xe8\0";
        let [call, load, landing] = &sweep(code, 0x1000).collect::<Vec<_>>()[..] else {
            panic!("three instructions are whole");
        };
        assert_eq!(call.branch_target(), Some(0x1015));
        assert_eq!(call.displacement_field(), 1..5);
        assert_eq!(call.rip_target(), None);
        assert_eq!(load.branch_target(), None);
        assert_eq!(load.rip_target(), Some(0x102b));
        assert_eq!(landing.mnemonic(), "ENDBR64");
    }
}
