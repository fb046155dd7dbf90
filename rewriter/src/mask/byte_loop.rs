//! Recognises loops that copy or combine bytes one by one, as `out[i] = a[i] ^ b[i]` does.
//!
//! Each masked store of a byte waits for the last one to its word. So `wide_turn` makes eight turns
//! of such a loop in one.

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, OpKind, Register};

use super::facts::constant;
use super::registers::{is_high_byte, number, wide};
use super::step::Step;

const MOST_STEPS: usize = 16;

/// What ends the loop.
#[derive(Clone, Copy)]
pub enum Limit {
    /// This step counts a register down to zero.
    Counter(usize),
    /// This step compares a register that counts up, which is the operand of this number.
    Compare(usize, u32),
}

pub struct ByteLoop {
    /// The steps that move bytes, each with its form for words.
    pub moves: Vec<(usize, Instruction)>,
    /// The steps that add one to a register.
    pub strides: Vec<usize>,
    pub store: usize,
    pub limit: Limit,
    pub branch: usize,
}

fn stride(instruction: &Instruction) -> Option<i64> {
    let register = instruction.op0_register();
    (register.is_gpr32() || register.is_gpr64()).then_some(())?;
    match instruction.mnemonic() {
        Mnemonic::Inc => Some(1),
        Mnemonic::Dec => Some(-1),
        Mnemonic::Add => Some(constant(instruction)? as i32 as i64),
        Mnemonic::Sub => Some(-(constant(instruction)? as i32 as i64)),
        _ => None,
    }
}

/// The instruction on whole words, if it works on each bit alone.
fn widened(step: &Step) -> Option<Instruction> {
    let instruction = &step.instruction;
    let writes = step.memory.is_some_and(|memory| memory.writes);
    let code = match (instruction.mnemonic(), writes) {
        (Mnemonic::Mov | Mnemonic::Movzx, false) => Code::Mov_r64_rm64,
        (Mnemonic::Mov, true) => Code::Mov_rm64_r64,
        (Mnemonic::Xor, false) => Code::Xor_r64_rm64,
        (Mnemonic::Xor, true) => Code::Xor_rm64_r64,
        (Mnemonic::And, false) => Code::And_r64_rm64,
        (Mnemonic::Or, false) => Code::Or_r64_rm64,
        _ => return None,
    };
    let is_simple = step.memory.is_none_or(|memory| memory.size == 1)
        && !instruction.has_lock_prefix()
        && !instruction.has_segment_prefix();
    let mut changed = *instruction;
    changed.set_code(code);
    for operand in 0..2 {
        let register = instruction.op_register(operand);
        match instruction.op_kind(operand) {
            OpKind::Memory => {}
            OpKind::Register if register.is_gpr() && !is_high_byte(register) => {
                changed.set_op_register(operand, wide(number(register)));
            }
            _ => return None,
        }
    }
    is_simple.then_some(changed)
}

fn set_of(register: Register) -> u32 {
    if register.is_gpr() {
        1 << number(register)
    } else {
        0
    }
}

impl ByteLoop {
    /// The loop of one block that starts at `head`.
    pub fn find(steps: &[Step], head: usize) -> Option<Self> {
        let branch = head
            + steps[head..]
                .iter()
                .take(MOST_STEPS)
                .position(|step| step.exit.is_some())?;
        let (jump, after) = (&steps[branch].instruction, steps.get(branch + 1)?);
        (jump.is_jcc_short_or_near() && jump.near_branch64() == steps[head].instruction.ip())
            .then_some(())?;
        let last = steps[..branch]
            .iter()
            .rposition(|step| step.instruction.rflags_modified() != 0)?;

        let (mut moves, mut strides, mut stores) = (Vec::new(), Vec::new(), Vec::new());
        let (mut values, mut rising, mut limit) = (0, 0, None);
        for (index, step) in steps.iter().enumerate().take(branch).skip(head) {
            let instruction = &step.instruction;
            let (first, second) = (
                set_of(instruction.op0_register()),
                set_of(instruction.op1_register()),
            );
            match (stride(instruction), instruction.mnemonic()) {
                (Some(1), _) if rising & first == 0 => {
                    rising |= first;
                    strides.push(index);
                }
                (Some(-1), _) if index == last && rising & first == 0 => {
                    limit = Some(Limit::Counter(index))
                }
                (_, Mnemonic::Cmp) if index == last && step.memory.is_none() => {
                    limit = Some(Limit::Compare(index, u32::from(rising & first == 0)));
                }
                _ => {
                    let changed = widened(step)?;
                    let read = if changed.mnemonic() == Mnemonic::Mov {
                        second
                    } else {
                        first | second
                    };
                    (read & !values == 0 && (stores.is_empty() || step.memory.is_none()))
                        .then_some(())?;
                    values |= first;
                    stores.extend(
                        step.memory
                            .is_some_and(|memory| memory.writes)
                            .then_some(index),
                    );
                    moves.push((index, changed));
                }
            }
        }
        let found = Self {
            moves,
            strides,
            store: *stores.first()?,
            limit: limit?,
            branch,
        };
        let (Limit::Counter(test) | Limit::Compare(test, _)) = found.limit;
        let counts = steps[test].general | rising;
        let changes = values | steps[test].written;
        let walks = |&(index, _): &(usize, Instruction)| {
            let instruction = &steps[index].instruction;
            let (base, offset) = (instruction.memory_base(), instruction.memory_index());
            let moving = u32::from(rising & set_of(base) != 0)
                + u32::from(rising & set_of(offset) != 0) * instruction.memory_index_scale();
            steps[index].memory.is_none()
                || (moving == 1
                    && base.is_gpr64()
                    && changes & (set_of(base) | set_of(offset)) == 0)
        };
        let is_whole = values & (counts | u32::from(after.before.general)) == 0
            && steps[head].before.flags == 0
            && after.instruction.ip() == jump.next_ip()
            && found.moves.iter().all(walks)
            && found.counts_up_to_limit(steps, rising);
        is_whole.then_some(found)
    }

    /// Whether the turns that are left are the distance to the limit.
    fn counts_up_to_limit(&self, steps: &[Step], rising: u32) -> bool {
        use ConditionCode::{a, b, g, l, ne};
        let condition = steps[self.branch].instruction.condition_code();
        let Limit::Compare(test, own) = self.limit else {
            return condition == ne;
        };
        let compare = &steps[test].instruction;
        let (counter, limit) = (compare.op_register(own), compare.op_register(1 - own));
        counter.size() >= 4
            && rising & set_of(counter) != 0
            && rising & set_of(limit) == 0
            && matches!((condition, own), (ne, _) | (b | l, 0) | (a | g, 1))
    }
}
