//! Gives a driver the libraries that the program loads, with their own glibc if they need it.

use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use harden_elf::{Image, abi};

use crate::{C_LIBRARY, Target};

/// Relative to the driver's working folder, and shorter than any usual name that it replaces.
const INTERPRETER: &str = "lib/ld.so";

fn occurrences<'a>(image: &'a Image, text: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let strings = image.dynamic(abi::DT_STRTAB).map(harden_elf::Vaddr);
    let size = image.dynamic(abi::DT_STRSZ).unwrap_or(0);
    let table = strings.and_then(|at| image.read(at, size.try_into().ok()?));
    let names = table.unwrap_or_default().split(|&byte| byte == 0);
    names.filter_map(move |name| name.strip_prefix(text))
}

/// These work only with the C library that they were built with.
fn is_part_of_glibc(image: &Image) -> bool {
    occurrences(image, b"GLIBC_PRIVATE").next().is_some()
}

fn glibc_version(image: &Image) -> Option<u32> {
    let minor = |rest| str::from_utf8(rest).ok()?.parse().ok();
    occurrences(image, b"GLIBC_2.").filter_map(minor).max()
}

fn c_library_of(driver: &Image, folder: &Path) -> Result<Image> {
    let libraries = harden_elf::resolve_with(driver, &folder.to_string_lossy())?;
    let found = libraries.into_iter().find(|l| l.name == C_LIBRARY);
    let cause = || format!("the driver does not load {C_LIBRARY}; link it dynamically");
    Ok(found.with_context(cause)?.image)
}

/// Links the target's libraries into `folder`, which is the driver's `LD_LIBRARY_PATH`.
/// Gives the driver as it must be run, and the C library that it will load.
pub fn provide(target: &Target, driver: &Image, folder: &Path) -> Result<(Vec<u8>, Image)> {
    let link = |name: &str, image: &Image| -> Result<()> {
        if !name.contains('/') && !folder.join(name).exists() {
            symlink(image.path().canonicalize()?, folder.join(name))?;
        }
        Ok(())
    };
    let libraries = target.libraries.iter().chain(&target.module_libraries);
    let (glibc, others): (Vec<_>, Vec<_>) = libraries.partition(|l| is_part_of_glibc(&l.image));
    others.iter().try_for_each(|l| link(&l.name, &l.image))?;

    // An older glibc might not run the driver, and this machine's runs whatever that one does.
    let ours = c_library_of(driver, folder)?;
    let named = |soname| glibc.iter().find(|l| l.image.soname() == Some(soname));
    let newer = named(C_LIBRARY).filter(|l| glibc_version(&l.image) > glibc_version(&ours));
    let mut bytes = driver.bytes().to_vec();
    let name = driver.segment(abi::PT_INTERP);
    let name = name.and_then(|at| {
        bytes
            .get_mut(at.offset.0 as usize..)?
            .get_mut(..at.file_size as usize)
    });
    let name = name.filter(|name| name.len() > INTERPRETER.len());
    let (Some(theirs), Some(loader), Some(name)) = (newer, named("ld-linux-x86-64.so.2"), name)
    else {
        return Ok((bytes, ours));
    };
    name.fill(0);
    name[..INTERPRETER.len()].copy_from_slice(INTERPRETER.as_bytes());
    link("ld.so", &loader.image)?;
    glibc.iter().try_for_each(|l| link(&l.name, &l.image))?;
    for name in driver.needed() {
        if let Some(image) = target.library_beside(&theirs.image, name)? {
            link(name, &image)?;
        }
    }
    Ok((bytes, theirs.image.clone()))
}
