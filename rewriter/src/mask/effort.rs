//! Decides how much code each function is worth.

use harden_analysis::plan::Hints;
use harden_cfg::Function;
use iced_x86::{Mnemonic, Register};

use super::lower::is_locked;
use super::routine::Routine;
use super::step::Step;

/// About how many instructions the versions of a hot function may come to.
const HOT_BUDGET: usize = 30_000;
const MOST_VERSIONS: usize = 24;
const FEWEST_VERSIONS: usize = 3;
/// A copy may be this many times as large as its function, or any size up to these.
const MOST_GROWTH: usize = 48;
const ROOM_IF_SECRET: usize = 512 << 10;
const ROOM: usize = 24 << 10;
/// A function counts as arithmetic if at least so many of its instructions are, and one in so many.
const LEAST_ARITHMETIC: usize = 4;
const SHARE_OF_ARITHMETIC: usize = 10;

#[derive(Clone, Copy)]
pub struct Effort<'a> {
    /// How many versions may start at one instruction. With none, there is only the compact one.
    pub versions: usize,
    /// Which arm of a fork takes no branch.
    pub expects_aliases: bool,
    /// Other threads may reach its frame.
    pub shares_frame: bool,
    /// It has versions for a process with threads, besides the compact one.
    pub serves_threads: bool,
    /// If the copy grows beyond this, it is written again with less effort.
    pub most_bytes: usize,
    is_arithmetic: bool,
    hints: &'a Hints,
}

fn is_arithmetic(step: &Step) -> bool {
    use Mnemonic::*;
    let instruction = &step.instruction;
    let works_on_vectors = step.memory.is_none()
        && instruction.op1_register().is_vector_register()
        && (1..instruction.op_count())
            .any(|n| instruction.op_register(n) != instruction.op0_register())
        && instruction.op0_register() != Register::None;
    works_on_vectors
        || matches!(
            instruction.mnemonic(),
            Mul | Mulx | Adc | Adcx | Adox | Sbb | Rol | Ror | Rorx | Shld | Shrd
        )
}

fn synchronises(step: &Step) -> bool {
    (step.memory.is_some() && is_locked(&step.instruction))
        || matches!(
            step.instruction.mnemonic(),
            Mnemonic::Pause | Mnemonic::Mfence
        )
}

impl<'a> Effort<'a> {
    pub fn of(hints: &'a Hints, function: &Function, routine: &Routine) -> Self {
        let steps = &routine.steps;
        let ran = (function.blocks.iter()).any(|block| hints.ran.contains(&block.start));
        let is_secret = steps.iter().any(|step| hints.secret.contains(&step.at()));
        let is_kernel = routine.is_leaf() || routine.has_tight_loop();
        let arithmetic = steps.iter().filter(|step| is_arithmetic(step)).count();
        let is_arithmetic = arithmetic >= LEAST_ARITHMETIC.max(steps.len() / SHARE_OF_ARITHMETIC);
        // What never ran may serve another algorithm, or another kind of processor.
        let expects_aliases = is_secret || is_arithmetic || hints.is_own || (is_kernel && !ran);
        let versions = match (expects_aliases, ran) {
            (true, _) => (HOT_BUDGET / steps.len().max(1)).clamp(FEWEST_VERSIONS, MOST_VERSIONS),
            (false, true) => FEWEST_VERSIONS,
            (false, false) => 0,
        };
        Self {
            versions,
            expects_aliases,
            shares_frame: hints.is_own && routine.lets_frame_escape(),
            serves_threads: !hints.is_own
                && (is_arithmetic || (is_secret && is_kernel))
                && !steps.iter().any(synchronises),
            most_bytes: match versions {
                0 => usize::MAX,
                _ => ((function.end - function.entry) as usize * MOST_GROWTH).max(
                    if is_secret || hints.is_own {
                        ROOM_IF_SECRET
                    } else {
                        ROOM
                    },
                ),
            },
            is_arithmetic,
            hints,
        }
    }

    pub fn lessened(mut self) -> Option<Self> {
        match self.versions {
            0 => return None,
            _ if self.most_bytes == usize::MAX => self.versions = 0,
            ..=FEWEST_VERSIONS if self.serves_threads => self.serves_threads = false,
            1..=FEWEST_VERSIONS => (self.versions, self.most_bytes) = (1, usize::MAX),
            _ => self.versions = (self.versions / 2).max(FEWEST_VERSIONS),
        }
        Some(self)
    }

    /// Whether the access needs no lock if it covers whole words. Only a race on those very words
    /// could tear it, which a library's arithmetic and its secrets do not have.
    pub fn is_private(&self, step: &Step) -> bool {
        self.is_arithmetic || self.hints.secret.contains(&step.at())
    }
}
