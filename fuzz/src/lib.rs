//! What the fuzz targets share: libFuzzer's entry points, and mutators that know the formats.
//!
//! libFuzzer's own mutations insert and erase bytes. That shifts every table of an ELF file, and
//! breaks a tar header's checksum or JSON's syntax, so on their own they rarely get past the door.

pub mod elf;
pub mod json;
pub mod report;
pub mod tar;

pub use fastrand::Rng;

/// Stands between the files of one input. `seeds.py` has the same.
pub const SEPARATOR: &[u8] = b"\n--next file--\n";

pub fn files(input: &[u8]) -> Vec<&[u8]> {
    let mut start = 0;
    let ends = memchr::memmem::find_iter(input, SEPARATOR).chain([input.len()]);
    ends.map(|end| &input[std::mem::replace(&mut start, end + SEPARATOR.len())..end])
        .collect()
}

unsafe extern "C" {
    fn LLVMFuzzerMutate(data: *mut u8, size: usize, capacity: usize) -> usize;
}

/// One of libFuzzer's own mutations, which use the dictionary and the comparisons that it saw.
pub fn mutate(bytes: &mut Vec<u8>, capacity: usize) {
    let (size, capacity) = (bytes.len(), capacity.max(bytes.len()).max(1));
    bytes.resize(capacity, 0);
    // SAFETY: the buffer holds `capacity` bytes.
    let size = unsafe { LLVMFuzzerMutate(bytes.as_mut_ptr(), size, capacity) };
    bytes.truncate(size);
}

/// The same, on a few bytes somewhere in `bytes`, so that nothing else moves.
pub fn mutate_in_place(bytes: &mut [u8], random: &mut Rng) {
    let length = bytes.len().min(1 << random.u8(2..8));
    let start = random.usize(..=bytes.len() - length);
    let mut window = bytes[start..][..length].to_vec();
    mutate(&mut window, length);
    window.truncate(length);
    bytes[start..][..window.len()].copy_from_slice(&window);
}

/// A number at which sums overflow or checks turn: near `old`, near a power of two, or near the end.
pub fn edge(old: u64, random: &mut Rng) -> u64 {
    let power = 1u64 << random.u8(..64);
    let base = match random.u8(..6) {
        0 => 0,
        1 => power,
        2 => power.wrapping_neg(),
        3 => old.wrapping_add(power),
        4 => old.wrapping_sub(power),
        _ => return old.wrapping_add_signed(random.i64(-64..=64)),
    };
    base.wrapping_add_signed([0, 0, 0, 1, -1, -8][random.usize(..6)])
}

/// Makes a function of `&[u8]` the target, and one of `(&mut Vec<u8>, usize, &mut Rng)` the mutator.
/// A panic cannot leave an `extern "C"` function, so it aborts, and libFuzzer keeps the input.
#[macro_export]
macro_rules! target {
    ($run:path $(, $mutate:path)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
            // SAFETY: libFuzzer passes a buffer of this size, which is never null.
            $run(unsafe { std::slice::from_raw_parts(data, size) });
            0
        }
        $(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn LLVMFuzzerCustomMutator(
            data: *mut u8,
            size: usize,
            capacity: usize,
            seed: u32,
        ) -> usize {
            // SAFETY: libFuzzer passes a buffer of this capacity, which starts with the input.
            let buffer = unsafe { std::slice::from_raw_parts_mut(data, capacity) };
            let mut bytes = buffer[..size.min(capacity)].to_vec();
            $mutate(&mut bytes, capacity, &mut $crate::Rng::with_seed(seed.into()));
            bytes.truncate(capacity);
            buffer[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }
        )?
    };
}
