//! The reasons not to move a variable, each with its fix.

use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr, abi, printable};

use super::bounds::is_round;
use super::claims::Claim;
use super::graph::Graph;
use super::layout::{Layout, Proof, Span, THREAD};
use super::value::Node;
use crate::sets::overlap;

/// In a larger variable, a number may well fall by chance.
const SMALL: i64 = 1 << 16;
pub const USE_HEAP: &str = "keep the secret on the heap";
const USE_PIE: &str = "build it with -fPIE -pie";

/// Why secret bytes that lie in no room stay there.
pub fn outside(layout: &Layout, secret: &Span) -> String {
    match layout.copies.iter().find(|copy| overlap(&copy.0, secret)) {
        Some((_, name)) => format!(
            "it is a library's variable {}, which the loader copies into the program; \
             build the program with -fPIC",
            printable(name)
        ),
        None if layout.image.sections().is_empty() => {
            "the file has no section headers, which tell \
             variables from the loader's tables; use a copy that has them"
                .to_owned()
        }
        None => format!("it is not among the file's ordinary variables; {USE_HEAP}"),
    }
}

pub struct Candidate<'a> {
    pub layout: &'a Layout<'a>,
    pub cfg: &'a Cfg,
    pub graph: &'a Graph,
    pub bytes: &'a Span,
    pub secret: &'a [Span],
    pub claims: &'a [&'a Claim],
}

impl Candidate<'_> {
    pub fn doubt(&self) -> Option<String> {
        let thread_local = (self.bytes.start >= THREAD).then(|| self.thread_local());
        (thread_local.flatten())
            .or_else(|| self.unreferenced())
            .or_else(|| self.border())
            .or_else(|| self.number())
            .or_else(|| self.unknown_code())
    }

    fn unreferenced(&self) -> Option<String> {
        let mut fields = self.claims.iter().filter_map(|claim| claim.origin.field);
        if fields.any(|field| self.cfg.is_go_code(field.instruction)) {
            return Some(
                "Go's collector must know where its variables are; keep the secret in C".into(),
            );
        }
        let mut exports = self.layout.image.dynamic_symbols().iter();
        let is_exported =
            exports.any(|own| own.size > 0 && self.bytes.contains(&(own.value.0 as i64)));
        (self.claims.is_empty() && !is_exported).then(|| {
            format!("no instruction is seen to name it; use the small code model, or {USE_HEAP}")
        })
    }

    /// A library's variable cannot move along.
    fn border(&self) -> Option<String> {
        let (next, name) = self
            .layout
            .copies
            .iter()
            .find(|own| own.0.start == self.bytes.end)?;
        let is_unclear = |own: &&&Claim| own.origin.target == next.start && !own.is_settled;
        let claim = self.claims.iter().find(is_unclear)?;
        Some(format!(
            "the address at {:#x} may be its end or the start of {}; build it with -fPIC",
            claim.place,
            printable(name)
        ))
    }

    /// With fixed addresses, nothing but its use tells a pointer from a number.
    fn number(&self) -> Option<String> {
        let is_small = self.bytes.end - self.bytes.start <= SMALL;
        let is_sure = |claim: &Claim| {
            let target = claim.origin.target;
            let is_plain = !is_round(target)
                && (claim.origin.field.is_some() || claim.place.is_multiple_of(8));
            let is_named = |at| self.layout.symbol_at(at).map(|own| own.0.clone());
            claim.origin.proof != Proof::Likely
                || target == self.bytes.start && (is_plain || claim.is_settled)
                || is_named(target).is_some_and(|own| own.start == target)
                || is_plain && (is_small || claim.is_settled || target == self.bytes.end)
        };
        let claim = self.claims.iter().find(|claim| !is_sure(claim))?;
        Some(format!(
            "the value {:#x} at {:#x} may be its address or a number; {USE_PIE}",
            claim.origin.target, claim.place
        ))
    }

    /// Bytes that were not recognised as code may still be, and must then not name it.
    fn unknown_code(&self) -> Option<String> {
        let image = self.layout.image;
        let names = |at: Vaddr, bytes: &[u8]| {
            let number = i64::from(i32::from_le_bytes([bytes[1], bytes[2], bytes[3], bytes[4]]));
            let is_relative = bytes[0] & 0xc7 == 5;
            is_relative && self.bytes.contains(&(at.0 as i64).wrapping_add(5 + number))
                || !image.is_position_independent()
                    && self.bytes.contains(&number)
                    && !is_round(number)
        };
        let at = self.cfg.data_in_code().iter().find_map(|range| {
            let bytes = image.read(range.start, (range.end - range.start) as usize)?;
            let mut windows = (0..)
                .map(|offset| range.start + offset)
                .zip(bytes.windows(5));
            windows
                .find(|&(at, bytes)| names(at, bytes))
                .map(|found| found.0)
        })?;
        Some(format!(
            "the bytes at {at} may be code that names it; build it with unwind tables"
        ))
    }

    fn thread_local(&self) -> Option<String> {
        let image: &Image = self.layout.image;
        let tls = image.segment(abi::PT_TLS)?;
        let holds = |offset: u64| self.bytes.contains(&THREAD.wrapping_add(offset as i64));
        let mut exports = image.dynamic_symbols().iter();
        let is_exported =
            exports.any(|own| own.defined && own.kind == abi::STT_TLS && holds(own.value.0));
        let is_looked_up = image.relocations().iter().any(|own| match own.kind {
            abi::R_X86_64_TPOFF64 | abi::R_X86_64_TLSDESC => {
                own.symbol == 0 && holds(own.addend as u64)
            }
            abi::R_X86_64_DTPMOD64 => own.symbol == 0,
            _ => false,
        });
        let is_relocated = image
            .relocations()
            .iter()
            .any(|own| own.at - tls.vaddr < tls.file_size && holds(own.at - tls.vaddr));
        let is_preset = self
            .secret
            .iter()
            .filter(|own| overlap(own, self.bytes))
            .any(|own| {
                let offsets =
                    (own.start - THREAD) as u64..((own.end - THREAD) as u64).min(tls.file_size);
                offsets
                    .into_iter()
                    .any(|offset| image.read(tls.vaddr + offset, 1) != Some(&[0]))
            });
        let graph = self.graph;
        let unexplained = graph.offsets.iter().find(|(place, own)| {
            (self.bytes.contains(&own.target)
                || self.claims.iter().any(|claim| claim.place == **place))
                && graph.becomes_obscure(Node::Offset(**place))
        });
        let cause = if !image.owns_first_tls() {
            "a library's thread-local data cannot move".to_owned()
        } else if is_exported || is_looked_up {
            "the loader hands out its place to other code".to_owned()
        } else if is_preset || is_relocated {
            "each thread copies its initial value from ordinary memory".to_owned()
        } else {
            format!(
                "the constant at {:#x} may be its offset or a number",
                unexplained?.0
            )
        };
        Some(format!("{cause}; make it a static variable, or {USE_HEAP}"))
    }
}
