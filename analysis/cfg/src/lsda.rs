//! Landing pads from a function's exception table, which no branch leads to.

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader, constants};
use harden_elf::{Image, Vaddr};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// `None` when the table is not in the form that GCC and LLVM emit.
pub(crate) fn landing_pads(image: &Image, table: u64, function: u64) -> Option<Vec<u64>> {
    let mut bytes = Bytes::new(image.read_to_end(Vaddr(table))?, LittleEndian);
    let base = match DwEhPe(bytes.read_u8().ok()?) {
        constants::DW_EH_PE_omit => function,
        encoding if encoding.application() == constants::DW_EH_PE_pcrel => {
            (table + 1).wrapping_add(number(&mut bytes, encoding)?)
        }
        encoding => number(&mut bytes, encoding)?,
    };
    if DwEhPe(bytes.read_u8().ok()?) != constants::DW_EH_PE_omit {
        bytes.read_uleb128().ok()?;
    }
    let encoding = DwEhPe(bytes.read_u8().ok()?);
    let len = bytes.read_uleb128().ok()?;
    let mut sites = bytes.split(len as usize).ok()?;
    let mut pads = Vec::new();
    while !sites.is_empty() {
        let _start = number(&mut sites, encoding)?;
        let _len = number(&mut sites, encoding)?;
        let pad = number(&mut sites, encoding)?;
        let _action = sites.read_uleb128().ok()?;
        if pad != 0 {
            pads.push(base.wrapping_add(pad));
        }
    }
    Some(pads)
}

fn number(bytes: &mut Bytes, encoding: DwEhPe) -> Option<u64> {
    match encoding.format() {
        constants::DW_EH_PE_uleb128 => bytes.read_uleb128().ok(),
        constants::DW_EH_PE_udata4 => bytes.read_u32().ok().map(u64::from),
        constants::DW_EH_PE_sdata4 => bytes.read_i32().ok().map(|n| n as u64),
        constants::DW_EH_PE_absptr | constants::DW_EH_PE_udata8 | constants::DW_EH_PE_sdata8 => {
            bytes.read_u64().ok()
        }
        _ => None,
    }
}
