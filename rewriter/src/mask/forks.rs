//! The tests at which a function's versions part.

use harden_runtime::mask;
use iced_x86::{Code, ConditionCode};

use super::address::Address;
use super::alignment::Low;
use super::assembly::Aim;
use super::context::{Context, Probe, Threads};
use super::facts::Kind;
use super::registers::{ANY, general, number, wide};
use super::versions::{Task, Versions};

/// What makes a fork take its branch.
#[derive(Clone, Copy)]
pub enum Test {
    NotInline(u32),
    Alias(u32),
    Plain(u32),
    Threads,
    Unaligned(u32, u8),
}

impl Versions<'_> {
    pub fn fork(&mut self, test: Test, task: Task) -> Option<()> {
        let emitter = &mut self.emitter;
        let alone = emitter.link(mask::LINK_ALONE);
        let condition = match test {
            Test::NotInline(pointer) => {
                emit!(emitter, Code::Test_rm64_r64, alone, wide(pointer));
                ConditionCode::e
            }
            Test::Alias(pointer) | Test::Plain(pointer) => {
                emit!(emitter, Code::Test_rm64_r64, wide(pointer), wide(pointer));
                if matches!(test, Test::Alias(_)) {
                    ConditionCode::s
                } else {
                    ConditionCode::ns
                }
            }
            Test::Threads => {
                emit!(emitter, Code::Cmp_rm64_imm8, alone, 0);
                ConditionCode::e
            }
            Test::Unaligned(pointer, bits) => {
                emit!(
                    emitter,
                    Code::Test_rm8_imm8,
                    general(pointer, 1),
                    (1 << bits) - 1
                );
                ConditionCode::ne
            }
        };
        let label = self.defer(self.emitter.index, task);
        self.emitter.code.jump_if(condition, Aim::Label(label));
        Some(())
    }

    /// Makes a test, defers its unlikely arms, and returns what the likely one knows.
    pub fn probe(&mut self, probe: Probe, context: Context) -> Option<Context> {
        let step = self.emitter.step();
        self.emitter.save_flags(ANY)?;
        let mut pointer = |register: Option<u32>| {
            register.or_else(|| {
                Some(number(
                    self.emitter.pin(Address::of(&step.instruction))?.base,
                ))
            })
        };
        let compact = Context::at(step, true);
        let (test, task, likely) = match probe {
            Probe::Threads => (
                Test::Threads,
                Task::Arm(compact, None),
                Context {
                    threads: Threads::One,
                    ..context
                },
            ),
            Probe::Alignment(register, bits) => {
                let odd = context.learning(register, |value| value.is_odd = true);
                let aligned = context.learning(register, |value| value.low = Low::aligned(bits));
                (
                    Test::Unaligned(pointer(register)?, bits),
                    Task::Arm(odd, None),
                    aligned,
                )
            }
            Probe::Kind(register) => {
                let [plain, masked] = [Kind::Plain, Kind::Masked]
                    .map(|kind| context.learning(register, |value| value.kind = kind));
                let pointer = pointer(register)?;
                let threaded = Context {
                    threads: Threads::Many,
                    ..masked
                };
                let or_shared = |test| {
                    Some((
                        test,
                        if self.effort.serves_threads {
                            threaded
                        } else {
                            compact
                        },
                    ))
                };
                let shared = compact.learning(None, |value| value.kind = Kind::Shared);
                match (context.is_compact, self.effort.expects_aliases) {
                    (true, _) => (Test::Alias(pointer), Task::Arm(shared, None), plain),
                    (false, true) if context.knows_threads() => {
                        (Test::Plain(pointer), Task::Arm(plain, None), masked)
                    }
                    (false, false) if context.knows_threads() => {
                        (Test::Alias(pointer), Task::Arm(masked, None), plain)
                    }
                    (false, true) => (
                        Test::NotInline(pointer),
                        Task::Arm(plain, or_shared(Test::Alias(pointer))),
                        masked,
                    ),
                    (false, false) => (
                        Test::Alias(pointer),
                        Task::Arm(masked, or_shared(Test::Threads)),
                        plain,
                    ),
                }
            }
        };
        self.fork(test, task)?;
        self.emitter.restore_flags()?;
        self.emitter.begin(self.emitter.index)?;
        Some(likely)
    }
}
