//! tar archives, which container images and their layers are too.

use std::io::{self, Read};

use harden_limits::TAR_HEADER_BYTES;

use super::limits::Allowance;
use super::{Level, Unpacker};
use crate::entry::Entry;

pub(super) fn read(unpacker: &mut Unpacker, level: &Level, input: &mut dyn Read) -> io::Result<()> {
    let headers = Allowance::new(TAR_HEADER_BYTES);
    let mut archive = tar::Archive::new(headers.meter(input));
    // Reading on to the very end finds appended archives, and checks the compressor's checksum.
    archive.set_ignore_zeros(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        headers.renew(u64::MAX);
        let (kind, size) = (entry.header().entry_type(), entry.size());
        let inner = level.member(&entry.path_bytes());
        if kind.is_gnu_sparse() {
            unpacker.allowance.spend(size)?;
        }
        if kind.is_pax_global_extensions() {
            unpacker.member(&inner, size, &mut entry, |_, _, _| Ok(()))?;
        } else if is_pax_sparse(&mut entry)? {
            unpacker.member(&inner, size, &mut entry, |unpacker, inner, _| {
                let reason = "is stored in the pax sparse form, which is not read; \
                              unpack the archive, and audit the folder";
                unpacker.emit(Entry::error(inner.origin.clone(), reason));
                Ok(())
            })?;
        } else {
            unpacker.member(&inner, size, &mut entry, Unpacker::file)?;
        }
        headers.renew(TAR_HEADER_BYTES);
    }
    Ok(())
}

/// Such a member's bytes are not the file's.
fn is_pax_sparse(entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
    if entry.header().entry_type().is_pax_local_extensions() {
        return Ok(false);
    }
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    Ok(records.any(|record| record.key_bytes().starts_with(b"GNU.sparse.")))
}
