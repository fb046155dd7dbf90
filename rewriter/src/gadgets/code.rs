//! Remedies for sequences in instructions, from the cheapest up.

use harden_cfg::{Cfg, Evidence, Function, Target};
use harden_elf::{Image, Vaddr};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

use super::sequence::{self, Sequence};
use super::{Class, Fix, Remedy, guard};
use crate::mover::{Mover, NOP, Rules, Stub};

pub(crate) const RULES: Rules = Rules {
    pattern_len: sequence::LEN,
    is_forbidden: |bytes| sequence::kind_of(bytes).is_some(),
    substitute,
};

/// Real instructions are dealt with wherever they are moved, even as another's neighbour.
fn substitute(stub: &mut Stub, instruction: &Instruction) -> Option<bool> {
    if guard::is_xrstor(instruction) {
        return guard::emit(stub, instruction).map(|()| true);
    }
    Some(instruction.mnemonic() == Mnemonic::Wrpkru)
}

/// `at` is one of the sequence's bytes that nothing runs or reads.
pub(super) fn erase(mover: &mut Mover, sequence: &Sequence, at: Vaddr) -> Result<Fix, String> {
    if !mover.is_patched(sequence.range()) {
        mover
            .erase(at)
            .ok_or("the loader writes to the padding that holds it")?;
    }
    Ok(sequence.fix(Class::Padding, Remedy::Overwritten))
}

/// `instructions` are those that hold a byte of the sequence.
pub(super) fn rewrite(
    mover: &mut Mover,
    image: &Image,
    cfg: &Cfg,
    sequence: &Sequence,
    instructions: &[Instruction],
) -> Result<Fix, String> {
    if instructions
        .windows(2)
        .any(|pair| pair[0].next_ip() > pair[1].ip())
    {
        return Err("it lies in instructions that overlap".into());
    }
    let mut functions = sequence
        .bytes()
        .filter_map(|at| cfg.function_containing(at));
    if let Some(doubtful) = functions.find(|function| !is_surely_code(cfg, function)) {
        return Err(format!(
            "the bytes from {} may be code or data; keep the file's symbols or unwind tables",
            doubtful.entry
        ));
    }
    let class = classify(image, sequence, instructions);
    let first = instructions.first().ok_or("no instruction holds it")?;
    let remedy = match class {
        Class::Instruction if guard::is_xrstor(first) => {
            let is_done = mover.is_patched(sequence.range());
            (is_done || mover.relocate(first).is_some()).then_some(Remedy::Guarded)
        }
        Class::Instruction => {
            let is_done = mover.is_patched(sequence.range());
            let mut neutralise = || mover.overwrite(Vaddr(first.ip()), vec![NOP; first.len()]);
            (is_done || neutralise().is_some()).then_some(Remedy::Neutralised)
        }
        _ => cheapest(mover, sequence, instructions),
    };
    let obstacle = || {
        let at = Vaddr(first.ip());
        let cause = if cfg.is_go_code(at) {
            "Go's runtime needs it to stay in place"
        } else if cfg.is_portable_code(at) {
            "lies in generated code that the program may copy"
        } else {
            "cannot be moved safely"
        };
        format!("`{first}` at {at} has no other encoding, and {cause}")
    };
    remedy
        .map(|remedy| sequence.fix(class, remedy))
        .ok_or_else(obstacle)
}

fn cheapest(
    mover: &mut Mover,
    sequence: &Sequence,
    instructions: &[Instruction],
) -> Option<Remedy> {
    if mover.is_patched(sequence.range()) {
        Some(Remedy::WithNeighbour)
    } else if instructions
        .iter()
        .any(|instruction| mover.reencode(instruction).is_some())
    {
        Some(Remedy::Reencoded)
    } else if instructions
        .iter()
        .any(|instruction| mover.reroute(instruction).is_some())
    {
        Some(Remedy::Rerouted)
    } else {
        instructions
            .iter()
            .find_map(|instruction| mover.relocate(instruction))
            .map(|()| Remedy::Moved)
    }
}

/// A table can happen to decode as a function, but not as one that branches to a real function.
fn is_surely_code(cfg: &Cfg, function: &Function) -> bool {
    let is_known = |at| cfg.plt_entry_at(at).is_some() || cfg.function_at(at).is_some();
    function.evidence > Evidence::Pointer
        || cfg.branches_in(function).iter().any(|branch| {
            branch.len >= 5 && matches!(branch.target, Target::Direct(at) if is_known(at))
        })
}

fn classify(image: &Image, sequence: &Sequence, instructions: &[Instruction]) -> Class {
    let [instruction] = instructions else {
        return Class::SpansInstructions;
    };
    let start = Vaddr(instruction.ip());
    if sequence.at < start || sequence.range().end.0 > instruction.next_ip() {
        return Class::SpansInstructions;
    }
    let mut decoder = Decoder::new(
        64,
        image.read(start, instruction.len()).unwrap_or(&[]),
        DecoderOptions::NONE,
    );
    let decoded = decoder.decode();
    let fields = decoder.get_constant_offsets(&decoded);
    let offset = (sequence.at - start) as usize;
    if instruction.op0_kind() == OpKind::NearBranch64 {
        Class::BranchDisplacement
    } else if fields.has_immediate() && offset >= fields.immediate_offset() {
        Class::Immediate
    } else if fields.has_displacement() && offset >= fields.displacement_offset() {
        Class::Displacement
    } else if instruction.mnemonic() == Mnemonic::Wrpkru || guard::is_xrstor(instruction) {
        Class::Instruction
    } else {
        Class::ModRm
    }
}
