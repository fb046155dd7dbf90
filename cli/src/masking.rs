//! The options that ask for masking, for the main command and for `show`.

use anyhow::{Result, ensure};
use harden_analysis::linked::is_static;
use harden_analysis::shown;
use harden_elf::Image;
use harden_runtime::mask::Generator;

#[derive(clap::Args)]
pub struct Masking {
    /// Also mask secrets in memory, against a host that watches a confidential VM's ciphertext
    #[arg(long)]
    pub mask: bool,
    /// Where masks come from [default: aes]
    #[arg(long, value_enum, value_name = "NAME", requires = "mask")]
    mask_generator: Option<Choice>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Choice {
    /// Rounds of AES-NI
    Aes,
    /// xorshift128+, for processors without AES-NI
    Xorshift,
    /// The processor's random numbers; the slowest
    Rdrand,
}

impl Masking {
    /// `None` if masking is off.
    pub fn generator(&self, input: &Image) -> Result<Option<Generator>> {
        ensure!(
            !(self.mask && is_static(input)),
            "{}: is statically linked, and masking needs a C library apart from the program; \
             leave out --mask, or give a dynamically linked build",
            shown(input.path())
        );
        Ok(self.mask.then_some(match self.mask_generator {
            None | Some(Choice::Aes) => Generator::Aes,
            Some(Choice::Xorshift) => Generator::Xorshift,
            Some(Choice::Rdrand) => Generator::Rdrand,
        }))
    }
}
