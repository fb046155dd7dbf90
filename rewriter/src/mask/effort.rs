//! Decides how much code each function is worth.

use harden_analysis::plan::Hints;
use harden_cfg::Function;
use iced_x86::{Mnemonic, Register};

use super::lower::is_locked;
use super::routine::{Routine, Step};

/// About how many instructions the versions of a hot function may come to.
const HOT_BUDGET: usize = 30_000;
const MOST_VERSIONS: usize = 24;
const FEWEST_VERSIONS: usize = 3;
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
            shares_frame: hints.is_own && steps.iter().any(Step::lets_frame_escape),
            serves_threads: !hints.is_own
                && (is_arithmetic || (is_secret && is_kernel))
                && !steps.iter().any(synchronises),
            is_arithmetic,
            hints,
        }
    }

    /// Whether the access needs no lock if it covers whole words. Only a race on those very words
    /// could tear it, which a library's arithmetic and its secrets do not have.
    pub fn is_private(&self, step: &Step) -> bool {
        self.is_arithmetic || self.hints.secret.contains(&step.at())
    }
}
