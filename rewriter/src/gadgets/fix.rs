//! The record of what was found and what was done about it.

use std::fmt;

use harden_elf::Vaddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fix {
    /// Where the sequence's `0F` byte was.
    pub vaddr: Vaddr,
    pub kind: Kind,
    pub class: Class,
    pub remedy: Remedy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Wrpkru,
    Xrstor,
}

/// What the sequence's bytes were to the program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    Instruction,
    SpansInstructions,
    BranchDisplacement,
    Displacement,
    Immediate,
    ModRm,
    Data,
    Padding,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Remedy {
    Reencoded,
    Rerouted,
    Moved,
    WithNeighbour,
    Guarded,
    Neutralised,
    Overwritten,
    Unmapped,
    NotExecutable,
    DataMoved,
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} at {} ({}): {}",
            self.kind, self.vaddr, self.class, self.remedy
        )
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Kind::Wrpkru => "WRPKRU",
            Kind::Xrstor => "XRSTOR",
        })
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Class::Instruction => "real instruction",
            Class::SpansInstructions => "spans instructions",
            Class::BranchDisplacement => "branch displacement",
            Class::Displacement => "displacement",
            Class::Immediate => "immediate",
            Class::ModRm => "ModRM/SIB",
            Class::Data => "data",
            Class::Padding => "padding",
        })
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Remedy::Reencoded => "re-encoded in place",
            Remedy::Rerouted => "sent through a jump island",
            Remedy::Moved => "moved to a stub",
            Remedy::WithNeighbour => "removed with a neighbouring sequence",
            Remedy::Guarded => "guarded, so that it cannot load PKRU",
            Remedy::Neutralised => "neutralised: it is now a no-op, and cannot change PKRU",
            Remedy::Overwritten => "overwritten",
            Remedy::Unmapped => "no longer mapped with the code",
            Remedy::NotExecutable => "its page is no longer executable",
            Remedy::DataMoved => "the data was moved out of executable memory",
        })
    }
}
