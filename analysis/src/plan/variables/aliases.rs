//! Whether every reference to a moved variable can give its alias, so that it can be masked.
//!
//! Pointers must compare equal wherever they were made, and an alias is a full word that only the
//! runtime knows. So each address must come from a word of data, or from a `lea` that can become a
//! load of one.

use harden_elf::{Image, Vaddr, abi};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};

use super::doubts::USE_HEAP;
use super::{Field, Moved};

impl Field {
    /// Its instruction, if it is that one's distance from rip.
    fn relative_use(self, image: &Image) -> Option<Instruction> {
        let bytes = image.read_to_end(self.instruction)?;
        let mut decoder = Decoder::with_ip(64, bytes, self.instruction.0, DecoderOptions::NONE);
        let instruction = decoder.decode();
        let offset = decoder
            .get_constant_offsets(&instruction)
            .displacement_offset();
        (instruction.memory_base() == Register::RIP && offset == usize::from(self.offset))
            .then_some(instruction)
    }

    /// The address that its instruction takes, if that is a `lea` from rip.
    pub fn address_taken(self, image: &Image) -> Option<Vaddr> {
        let instruction = self.relative_use(image)?;
        (instruction.mnemonic() == Mnemonic::Lea)
            .then(|| Vaddr(instruction.ip_rel_memory_address()))
    }

    fn can_give_alias(self, image: &Image) -> bool {
        self.relative_use(image).is_some_and(|instruction| {
            instruction.mnemonic() != Mnemonic::Lea || instruction.op0_register().is_gpr64()
        })
    }
}

impl Moved {
    /// The cause and the fix. The runtime learns of a file that `is_opened` only once it is running.
    pub fn cannot_be_masked(&self, image: &Image, is_opened: bool) -> Option<String> {
        let is_exported = image.dynamic_symbols().iter().any(|symbol| {
            symbol.defined && symbol.size > 0 && self.bytes.contains(&symbol.value.0)
        });
        let is_in_thread_image = |at: &Vaddr| {
            let tls = image.segment(abi::PT_TLS);
            tls.is_some_and(|tls| *at - tls.vaddr < tls.file_size)
        };
        // The compiler's own start-up code has one entry.
        let runs_early = image.dynamic(abi::DT_PREINIT_ARRAY).is_some()
            || is_opened && image.dynamic(abi::DT_INIT_ARRAYSZ) > Some(8);
        let is_pointed_at = !self.pointers.is_empty()
            || (self.fields.iter()).any(|field| field.address_taken(image).is_some());
        let cause = if self.thread_local {
            "the thread pointer leads to plain memory; make it a static variable"
        } else if is_exported {
            "other files can name it; make it static or hidden"
        } else if !self.fields.iter().all(|field| field.can_give_alias(image)) {
            "code holds its address as a constant; build it with -fPIE -pie"
        } else if self.pointers.iter().any(is_in_thread_image) {
            "a thread-local variable starts with its address; assign that at run time"
        } else if runs_early && is_pointed_at {
            "a constructor may keep its address before masking starts; link the file at start-up"
        } else {
            return None;
        };
        Some(format!("{cause}, or {USE_HEAP}"))
    }
}
