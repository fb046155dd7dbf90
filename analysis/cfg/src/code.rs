//! Decoding, and the few questions about one instruction that every phase asks.

use std::ops::Range;

use harden_elf::{Image, Vaddr};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::{Block, Exit, Target};

/// The parts of an image that may hold code: sorted, disjoint `(start, bytes)`.
pub(crate) struct Text<'a>(pub Vec<(u64, &'a [u8])>);

impl<'a> Text<'a> {
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0
            .iter()
            .map(|&(start, bytes)| start..start + bytes.len() as u64)
    }

    pub fn span(&self) -> Range<u64> {
        self.ranges()
            .reduce(|first, last| first.start..last.end)
            .unwrap_or(0..0)
    }

    /// From `address` to the end of its part; empty outside every part.
    pub fn tail(&self, address: u64) -> &'a [u8] {
        let index = self
            .0
            .partition_point(|part| part.0 <= address)
            .checked_sub(1);
        index
            .and_then(|i| self.0[i].1.get((address - self.0[i].0) as usize..))
            .unwrap_or(&[])
    }

    pub fn contains(&self, address: u64) -> bool {
        !self.tail(address).is_empty()
    }

    pub fn decode(&self, address: u64) -> Decoder<'a> {
        Decoder::with_ip(64, self.tail(address), address, DecoderOptions::NONE)
    }

    /// An instruction that crosses the end of `range` decodes as invalid.
    pub fn decode_range(&self, range: Range<u64>) -> Decoder<'a> {
        let tail = self.tail(range.start);
        let len = tail
            .len()
            .min(range.end.saturating_sub(range.start) as usize);
        Decoder::with_ip(64, &tail[..len], range.start, DecoderOptions::NONE)
    }

    /// The first address in `range` that is not alignment filler.
    pub fn skip_padding(&self, range: Range<u64>) -> u64 {
        let mut address = range.start;
        for instruction in self.decode_range(range.clone()) {
            if !matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
                break;
            }
            address = instruction.next_ip();
        }
        let rest = self
            .tail(address)
            .iter()
            .take((range.end - address) as usize);
        if rest.into_iter().all(|&byte| byte == 0) {
            range.end
        } else {
            address
        }
    }
}

impl Block {
    /// The block's instructions. `image` is the one that the block was recovered from.
    pub fn instructions<'a>(
        &self,
        image: &'a Image,
    ) -> impl Iterator<Item = Instruction> + use<'a> {
        let bytes = read(image, self.start.0, self.end.0 - self.start.0).unwrap_or(&[]);
        Decoder::with_ip(64, bytes, self.start.0, DecoderOptions::NONE).into_iter()
    }
}

pub(crate) fn read(image: &Image, address: u64, len: u64) -> Option<&[u8]> {
    image.read(Vaddr(address), len as usize)
}

pub(crate) fn read_u64(image: &Image, address: u64) -> Option<u64> {
    Some(u64::from_le_bytes(
        read(image, address, 8)?.try_into().ok()?,
    ))
}

pub(crate) fn read_i32(image: &Image, address: u64) -> Option<i32> {
    Some(i32::from_le_bytes(
        read(image, address, 4)?.try_into().ok()?,
    ))
}

/// Where a call or jump goes.
pub(crate) fn target_of(instruction: &Instruction) -> Target {
    match instruction.op0_kind() {
        OpKind::NearBranch64 => Target::Direct(Vaddr(instruction.near_branch64())),
        OpKind::Memory if instruction.memory_base() == Register::RIP => {
            Target::Slot(Vaddr(instruction.memory_displacement64()))
        }
        _ => Target::Unknown,
    }
}

/// How the instruction ends a block, judged by itself alone.
pub(crate) fn exit_of(instruction: &Instruction) -> Exit {
    match (instruction.flow_control(), instruction.mnemonic()) {
        (FlowControl::Exception, _) | (_, Mnemonic::Hlt | Mnemonic::Int3) => Exit::Trap,
        (FlowControl::Next, _) => Exit::FallThrough,
        (FlowControl::Return, _) => Exit::Return,
        (_, Mnemonic::Call) => Exit::Call { returns: true },
        (flow, mnemonic) => match (target_of(instruction), mnemonic) {
            (Target::Direct(target), Mnemonic::Jmp) => Exit::Jump(target),
            (Target::Direct(target), _) => Exit::Conditional(target),
            (Target::Slot(slot), Mnemonic::Jmp) => Exit::Slot(slot),
            _ if flow == FlowControl::IndirectBranch => Exit::Indirect,
            _ => Exit::FallThrough,
        },
    }
}
