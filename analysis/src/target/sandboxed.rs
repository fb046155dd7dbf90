//! The libraries that `--sandbox` names, and those that run with their rights.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use harden_cfg::StackArguments;
use harden_elf::{Image, printable};
use harden_runtime::sandbox::ARGUMENTS;
use iced_x86::Register;

use super::{C_LIBRARY, DYNAMIC_LINKER, Member, Target, shown};
use crate::linked::is_static;

const ARGUMENT_REGISTERS: [Register; 6] = [
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
];

#[derive(Clone, Default)]
pub struct Sandboxed {
    /// By SONAME.
    pub libraries: Vec<Member>,
    /// The SONAMEs of the others that those need, however indirectly.
    pub needed: BTreeSet<String>,
}

impl Sandboxed {
    pub fn is_empty(&self) -> bool {
        self.libraries.is_empty()
    }

    pub fn names(&self) -> Vec<String> {
        self.libraries.iter().map(|l| l.soname.clone()).collect()
    }

    pub fn has_gates(&self, name: &str) -> bool {
        self.libraries.iter().any(|library| library.soname == name)
    }

    /// Whether a sandboxed library's calls to this file keep the sandbox's rights.
    pub fn runs_inside(&self, image: &Image) -> bool {
        (image.soname()).is_some_and(|name| self.has_gates(name) || self.needed.contains(name))
    }

    pub(super) fn find(target: &Target, sonames: &[String]) -> Result<Self> {
        let sonames = BTreeSet::from_iter(sonames);
        if sonames.is_empty() {
            return Ok(Self::default());
        }
        check_program(target)?;
        let libraries = sonames
            .iter()
            .map(|name| Member::new(name, find(target, name)?.clone()));
        let libraries = libraries.collect::<Result<Vec<_>>>()?;
        let mut needed = BTreeSet::new();
        for library in &libraries {
            let mut waiting = library.image.needed().to_vec();
            waiting.extend([library.soname.clone(), C_LIBRARY.to_owned()]);
            while let Some(name) = waiting.pop() {
                let mut all = target.libraries.iter().chain(&target.module_libraries);
                let Some(found) = all.find(|l| l.name == name || l.image.soname() == Some(&name))
                else {
                    continue;
                };
                let soname = found.image.soname().unwrap_or(&name);
                ensure!(
                    target.member_index(&found.image).is_none(),
                    "--sandbox {}: {} holds protected secrets, and would run in the sandbox; \
                     leave out --sandbox, or --exclude that library",
                    printable(&library.soname),
                    printable(soname)
                );
                if needed.insert(soname.to_owned()) {
                    waiting.extend_from_slice(found.image.needed());
                }
            }
        }
        needed.insert(DYNAMIC_LINKER.to_owned());
        needed.retain(|name| !sonames.contains(name));
        Ok(Self { libraries, needed })
    }
}

fn check_program(target: &Target) -> Result<()> {
    let input = &target.input;
    let starts_in_glibc =
        (input.dynamic_symbols().iter()).any(|s| !s.defined && s.name == "__libc_start_main");
    ensure!(
        !is_static(input) && starts_in_glibc,
        "{}: is not a dynamically linked program, so no library of its can be sandboxed; give the \
         program that loads the library",
        shown(input.path())
    );
    if let Some(image) = target.other_allocator() {
        bail!(
            "{}: defines its own malloc, so the heap cannot be closed to a sandbox; use a build \
             with the C library's allocator",
            shown(image.path())
        );
    }
    Ok(())
}

fn find<'a>(target: &'a Target, soname: &str) -> Result<&'a Image> {
    let all = target.libraries.iter().chain(&target.module_libraries);
    let images = all.map(|library| &library.image);
    let option = format!("--sandbox {}", printable(soname));
    let is_system = |name: &str| [C_LIBRARY, DYNAMIC_LINKER].contains(&name);
    let Some(image) = images.clone().find(|image| image.soname() == Some(soname)) else {
        let names = images.filter_map(Image::soname).filter(|n| !is_system(n));
        let names = printable(&Vec::from_iter(names).join(", "));
        bail!(
            "{option}: {} is linked against no library with that SONAME; {}",
            shown(target.input.path()),
            match names.is_empty() {
                true => "it needs only the C library".to_owned(),
                false => format!("give one of {names}"),
            }
        );
    };
    ensure!(
        !is_system(soname),
        "{option}: the C library serves both sides, and cannot be sandboxed; name another library"
    );
    ensure!(
        !target.is_excluded(image),
        "{option}: --exclude names it too; leave out one of the two"
    );
    Ok(image)
}

impl Member {
    /// A bit for each argument that the function at `entry` may read.
    pub fn arguments_taken(&self, entry: harden_elf::Vaddr) -> u16 {
        let function = self.cfg.function_at(entry);
        let live = function.map(|f| self.cfg.liveness(&self.image, f).before(entry));
        let is_taken = |&register: &Register| live.is_none_or(|live| live.contains(register));
        let in_registers = ARGUMENT_REGISTERS.iter().enumerate();
        let in_registers = in_registers.filter(|(_, register)| is_taken(register));
        let stacked = match self.cfg.stack_arguments(&self.image, entry) {
            StackArguments::Bytes(bytes) => bytes as usize / 8,
            StackArguments::Unbounded => 0,
        };
        let on_stack = (ARGUMENT_REGISTERS.len()..ARGUMENTS).take(stacked);
        let indices = in_registers.map(|(index, _)| index).chain(on_stack);
        indices.fold(0, |all, index| all | 1 << index)
    }
}
