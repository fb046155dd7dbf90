//! The code of one copy of a function, before it has an address.

mod shorten;

use harden_elf::Vaddr;
use iced_x86::{Code, ConditionCode, Encoder, Instruction};

use crate::gadgets::RULES;
use crate::mover::{JUMP, JUMP_LEN, NOP};
use shorten::Jump;
pub use shorten::Shifts;

/// Builds an instruction from its operands, or returns `None` from the calling function.
macro_rules! instruction {
    ($code:expr) => {
        iced_x86::Instruction::with($code)
    };
    ($code:expr, $a:expr) => {
        iced_x86::Instruction::with1($code, $a).ok()?
    };
    ($code:expr, $a:expr, $b:expr) => {
        iced_x86::Instruction::with2($code, $a, $b).ok()?
    };
    ($code:expr, $a:expr, $b:expr, $c:expr) => {
        iced_x86::Instruction::with3($code, $a, $b, $c).ok()?
    };
    ($code:expr, $a:expr, $b:expr, $c:expr, $d:expr) => {
        iced_x86::Instruction::with4($code, $a, $b, $c, $d).ok()?
    };
}

/// Appends such an instruction to an emitter's code.
macro_rules! emit {
    ($emitter:expr, $($parts:expr),+) => {{
        let instruction = instruction!($($parts),+);
        $emitter.code.put(&instruction)?
    }};
}

const CALL: u8 = 0xe8;
const JRCXZ: u8 = 0xe3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label(usize);

/// What a 32-bit distance leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aim {
    Label(Label),
    /// The copy of this code.
    Copy(Vaddr),
    /// This very address of the file.
    File(Vaddr),
}

pub struct Fixup {
    pub field: usize,
    /// The end of the instruction.
    pub next: usize,
    pub aim: Aim,
}

/// From `offset` on, the code stands for the instruction at `original`.
pub struct Origin {
    pub offset: usize,
    pub original: Vaddr,
    /// The frame is as it was there. Otherwise this is a return address, where none may be.
    pub describes_frame: bool,
    /// How far rsp is below where it was there.
    pub depth: i32,
    /// The runtime may ask about it: it can fault, or is a return address.
    pub is_listed: bool,
}

pub struct Assembly {
    pub bytes: Vec<u8>,
    pub fixups: Vec<Fixup>,
    pub origins: Vec<Origin>,
    /// The original addresses at which other code may come in.
    pub entries: Vec<(Vaddr, usize)>,
    /// The code from here on has no unwind entry.
    frames_end: Option<usize>,
    jumps: Vec<Jump>,
    labels: Vec<Option<usize>>,
    /// The code before this offset has been named, and so cannot be taken back.
    fixed: usize,
    encoder: Encoder,
}

impl Assembly {
    pub fn new() -> Self {
        Self {
            bytes: Vec::new(),
            fixups: Vec::new(),
            origins: Vec::new(),
            entries: Vec::new(),
            frames_end: None,
            jumps: Vec::new(),
            labels: Vec::new(),
            fixed: 0,
            encoder: Encoder::new(64),
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Drops an attempt at one instruction.
    pub fn truncate(&mut self, len: usize) {
        self.bytes.truncate(len);
        while self.fixups.pop_if(|fixup| fixup.field >= len).is_some() {}
        while self.jumps.pop_if(|jump| jump.start >= len).is_some() {}
        while self.origins.pop_if(|origin| origin.offset > len).is_some() {}
    }

    /// Appends whole instructions, and keeps a forbidden sequence from spanning the joint.
    pub fn put_bytes(&mut self, bytes: &[u8]) {
        let margin = RULES.pattern_len - 1;
        let tail = &self.bytes[self.len().saturating_sub(margin)..];
        if tail.contains(&0x0f) {
            let joint = [tail, &bytes[..bytes.len().min(margin)]].concat();
            if joint.windows(RULES.pattern_len).any(RULES.is_forbidden) {
                self.bytes.extend([0x66, NOP]);
            }
        }
        self.bytes.extend(bytes);
    }

    pub fn put(&mut self, instruction: &Instruction) -> Option<()> {
        let is_relative = instruction.is_ip_rel_memory_operand();
        let target = instruction.memory_displacement64();
        let encoded = self.encoder.encode(instruction, target);
        let mut bytes = self.encoder.take_buffer();
        encoded.ok()?;
        self.put_bytes(&bytes);
        if is_relative {
            let offset = self.encoder.get_constant_offsets().displacement_offset();
            self.fixups.push(Fixup {
                field: self.len() - bytes.len() + offset,
                next: self.len(),
                aim: Aim::File(Vaddr(target)),
            });
        }
        bytes.clear();
        self.encoder.set_buffer(bytes);
        Some(())
    }

    /// An instruction that is `opcode` and then a distance.
    pub fn put_relative(&mut self, opcode: &[u8], aim: Aim) {
        self.put_bytes(opcode);
        let field = self.len();
        self.bytes.extend([0; 4]);
        self.fixups.push(Fixup {
            field,
            next: self.len(),
            aim,
        });
    }

    pub fn call(&mut self, aim: Aim) {
        self.put_relative(&[CALL], aim);
    }

    fn put_jump(&mut self, opcode: &[u8], aim: Aim) {
        self.put_relative(opcode, aim);
        let fixup = self.fixups.len() - 1;
        let start = self.fixups[fixup].field - opcode.len();
        self.jumps.push(Jump { start, fixup });
    }

    pub fn jump(&mut self, aim: Aim) {
        self.put_jump(&[JUMP], aim);
    }

    pub fn jump_if(&mut self, condition: ConditionCode, aim: Aim) {
        self.put_jump(
            &[0x0f, 0x80 + (condition as u8 - ConditionCode::o as u8)],
            aim,
        );
    }

    /// Like `branch`, which has only a short form, as `jrcxz` and `loop` do.
    pub fn jump_like(&mut self, branch: Code, aim: Aim) -> Option<()> {
        self.put(&Instruction::with_branch(branch, 0).ok()?)?;
        *self.bytes.last_mut()? = 2;
        self.put_bytes(&[0xeb, JUMP_LEN as u8]);
        self.put_relative(&[JUMP], aim);
        self.fixed = self.len();
        Some(())
    }

    pub fn jump_unless_rcx_is_zero(&mut self, aim: Aim) {
        self.put_relative(&[JRCXZ, JUMP_LEN as u8, JUMP], aim);
        self.fixed = self.len();
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn offset_of(&self, label: Label) -> Option<usize> {
        self.labels[label.0]
    }

    /// A jump to the label just before it is dropped.
    pub fn bind(&mut self, label: Label) {
        let start = self.len().saturating_sub(JUMP_LEN as usize);
        let leads_here = |last: &Fixup| last.aim == Aim::Label(label) && last.field == start + 1;
        if start >= self.fixed
            && self.fixups.last().is_some_and(leads_here)
            && self.bytes[start] == JUMP
        {
            self.truncate(start);
        }
        self.labels[label.0] = Some(self.len());
        self.fixed = self.fixed.max(self.len());
    }

    pub fn enter(&mut self, original: Vaddr) {
        self.entries.push((original, self.len()));
        self.fixed = self.len();
    }

    /// An earlier origin with no code of its own gives way, unless it is a return address.
    pub fn note(&mut self, mut origin: Origin) {
        let is_empty = |last: &mut Origin| last.offset == origin.offset && last.describes_frame;
        if let Some(empty) = self.origins.pop_if(is_empty) {
            origin.is_listed |= empty.is_listed;
        }
        if !origin.describes_frame {
            self.fixed = self.len() + 1;
        }
        self.origins.push(origin);
    }

    /// From here on the frame is as before the instruction at `original`, but `depth` bytes deeper.
    pub fn set_frame(&mut self, original: Vaddr, depth: i32) {
        self.note(Origin {
            offset: self.len(),
            original,
            describes_frame: true,
            depth,
            is_listed: false,
        });
    }

    pub fn end_frames(&mut self) {
        self.frames_end = Some(self.len());
    }

    /// How much of the code unwinders are told about.
    pub fn described_len(&self) -> usize {
        self.frames_end.unwrap_or(self.len())
    }
}
