//! Scans small files that are built here byte by byte, and the system's C library.

use harden_gadget_check::{Error, Finding, Kind, scan_elf, verify};

const R: u64 = 4;
const RX: u64 = 5;
const WRPKRU: &[u8] = &[0x0f, 0x01, 0xef];
const GATE: &[u8] = &[
    0x0f, 0x01, 0xef, 0x23, 0x05, 1, 2, 3, 4, 0x3b, 0x05, 5, 6, 7, 8, 0x74, 0x02, 0x0f, 0x0b,
];

/// A file with no sections. A segment is (flags, offset, address, size).
fn elf(segments: &[(u64, u64, u64, u64)], contents: &[(usize, &[u8])]) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0\x3e\0\x01\0\0\0".to_vec();
    file.extend([0, 64, 0].map(u64::to_le_bytes).concat());
    file.extend(
        [0, 0, 64, 56, segments.len() as u16, 0, 0, 0]
            .map(u16::to_le_bytes)
            .concat(),
    );
    for &(flags, offset, vaddr, size) in segments {
        file.extend(
            [1 | flags << 32, offset, vaddr, vaddr, size, size, 4096]
                .map(u64::to_le_bytes)
                .concat(),
        );
    }
    file.resize(0x5000, 0x90);
    for (offset, bytes) in contents {
        file[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    file
}

fn scan_code(code: &[u8]) -> Vec<Finding> {
    scan_elf(&elf(&[(RX, 0x1000, 0x8000, 0x100)], &[(0x1010, code)])).unwrap()
}

fn addresses(file: &[u8]) -> Vec<u64> {
    scan_elf(file)
        .unwrap()
        .iter()
        .map(|finding| finding.vaddr)
        .collect()
}

#[test]
fn finds_wrpkru_in_code_and_not_in_data() {
    let expected = Finding {
        offset: 0x1010,
        vaddr: 0x8010,
        kind: Kind::Wrpkru,
        safe: false,
    };
    assert_eq!(scan_code(WRPKRU), [expected]);
    assert_eq!(scan_code(&[0x0f, 0x01, 0xee]), []);
    assert_eq!(
        addresses(&elf(&[(R, 0x1000, 0x8000, 0x100)], &[(0x1010, WRPKRU)])),
        []
    );
}

#[test]
fn a_stock_file_must_lie_in_user_space_too() {
    let [file, stock] = [0x8000, u64::MAX - 0xfff].map(|at| elf(&[(RX, 0x1000, at, 0x2000)], &[]));
    let subject = verify::Subject {
        bytes: &file,
        stock: Some(&stock),
        runtime: None,
    };
    let error = verify::verify(subject).unwrap_err().to_string();
    assert!(error.contains("outside user space"), "{error}");
}

#[test]
fn xrstor_needs_its_own_opcode_extension_and_a_memory_operand() {
    for modrm in 0..=255u8 {
        let kinds: Vec<_> = scan_code(&[0x0f, 0xae, modrm])
            .iter()
            .map(|f| f.kind)
            .collect();
        let is_xrstor = modrm >> 3 & 7 == 5 && modrm >> 6 != 3;
        assert_eq!(
            kinds,
            Vec::from_iter(is_xrstor.then_some(Kind::Xrstor)),
            "{modrm:#x}"
        );
    }
}

#[test]
fn only_the_exact_gate_is_safe() {
    assert!(scan_code(GATE)[0].safe);
    for fixed in [3, 4, 9, 10, 15, 16, 17, 18] {
        let mut changed = GATE.to_vec();
        changed[fixed] ^= 1;
        assert!(!scan_code(&changed)[0].safe, "byte {fixed}");
    }
    let cut_short = elf(&[(RX, 0x1000, 0x8000, 0x1000)], &[(0x2000 - 18, GATE)]);
    assert!(!scan_elf(&cut_short).unwrap()[0].safe);
}

#[test]
fn an_xrstor_is_safe_only_if_bit_9_leads_to_a_trap() {
    let guarded = *b"\x0f\xae\x29\xa9\x00\x02\x00\x00\x74\x02\x0f\x0b";
    assert!(scan_code(&guarded)[0].safe);
    // The operand, and where the jump goes if the bit is clear, do not matter.
    for index in [3, 4, 5, 6, 7, 8, 10, 11] {
        let mut changed = guarded;
        changed[index] ^= 1;
        assert!(!scan_code(&changed)[0].safe, "byte {index}");
    }
}

#[test]
fn erims_xrstor_check_is_safe() {
    let with = |check: &[u8]| scan_code(&[b"\x0f\xae\x6c\x24\x40", check].concat())[0].safe;
    assert!(with(b"\x0f\xba\xe0\x09\x73\x02\x0f\x0b"));
    assert!(with(b"\x0f\xba\xe0\x09\x72\x01\xc3\x0f\x0b"));
    assert!(!with(b"\x0f\xba\xe0\x08\x73\x02\x0f\x0b"));
    assert!(!with(b"\x0f\xba\xe0\x09\x72\x02\x0f\x0b"));
}

#[test]
fn erims_gate_is_safe_if_a_mismatch_retries_or_ends_the_process() {
    let with = |loaded: u32, compared: u32, rest: &[u8]| {
        let (loaded, compared) = (loaded.to_le_bytes(), compared.to_le_bytes());
        let set_up: &[u8] = b"\x31\xc9\x31\xd2\xb8";
        scan_code(&[set_up, &loaded, WRPKRU, b"\x3d", &compared, rest].concat())[0].safe
    };
    let closed = 0x5555_555c;
    let cases: [(&[u8], bool); 9] = [
        (b"\x75\xed", true),
        (b"\x0f\x85\xe9\xff\xff\xff", true),
        (b"\x74\x02\x0f\x0b", true),
        (b"\x74\x07\xb8\xe7\0\0\0\x0f\x05", true),
        // Another system call, a retry that skips the constant, the wrong way round, and no jump.
        (b"\x74\x07\xb8\x27\0\0\0\x0f\x05", false),
        (b"\x75\xf6", false),
        (b"\x74\xed", false),
        (b"\x75\x02\x0f\x0b", false),
        (b"\xc3", false),
    ];
    for (rest, is_safe) in cases {
        assert_eq!(with(closed, closed, rest), is_safe, "{rest:02x?}");
    }
    assert!(!with(0, closed, b"\x75\xed"));
    assert!(!with(0, 0, b"\x75\xed"));
}

#[test]
fn finds_a_sequence_across_any_page_boundary_of_a_long_segment() {
    let size = 0x50_000;
    for before in 1..WRPKRU.len() {
        let mut file = elf(&[(RX, 0, 0, size as u64)], &[]);
        file.resize(size, 0x90);
        let places: Vec<_> = (0x1000..size).step_by(0x1000).map(|p| p - before).collect();
        for &place in &places {
            file[place..][..WRPKRU.len()].copy_from_slice(WRPKRU);
        }
        let expected: Vec<_> = places.iter().map(|&place| place as u64).collect();
        assert_eq!(addresses(&file), expected);
    }
}

#[test]
fn a_gate_that_a_shared_page_maps_twice_is_unsafe() {
    let with = |flags| {
        let segments = [(RX, 0x1000, 0x8000, 0x100), (flags, 0x1100, 0xa100, 0x100)];
        let findings = scan_elf(&elf(&segments, &[(0x1000, GATE)])).unwrap();
        findings.iter().map(|f| f.safe).collect::<Vec<_>>()
    };
    assert_eq!(with(R), [true]);
    assert_eq!(with(RX), [false, false]);
}

#[test]
fn a_sequence_inside_a_gates_displacement_is_unsafe() {
    let mut gate = GATE.to_vec();
    gate[5..8].copy_from_slice(WRPKRU);
    let safe: Vec<_> = scan_code(&gate).iter().map(|f| f.safe).collect();
    assert_eq!(safe, [true, false]);
}

#[test]
fn covers_whole_pages_and_no_more() {
    let places = [0x0ffd, 0x1000, 0x1ffd, 0x2000].map(|offset| (offset, WRPKRU));
    assert_eq!(
        addresses(&elf(&[(RX, 0x1800, 0x8800, 1)], &places)),
        [0x8000, 0x8ffd]
    );
}

#[test]
fn follows_adjacency_in_memory_and_not_in_the_file() {
    let halves = [
        (0x1ffe, &WRPKRU[..2]),
        (0x2000, &WRPKRU[2..]),
        (0x4000, &WRPKRU[2..]),
    ];
    let with = |second| addresses(&elf(&[(RX, 0x1000, 0x8000, 0x1000), second], &halves));
    assert_eq!(with((RX, 0x4000, 0x9000, 1)), [0x8ffe]);
    assert_eq!(with((RX, 0x2000, 0xa000, 1)), []);
    assert_eq!(with((R, 0x2000, 0x9000, 1)), []);
}

#[test]
fn the_later_segment_decides_a_shared_page() {
    let with = |first, second| {
        let segments = [
            (first, 0x1000, 0x8000, 0x1100),
            (second, 0x2100, 0x9100, 0x100),
        ];
        addresses(&elf(&segments, &[(0x1010, WRPKRU), (0x2010, WRPKRU)]))
    };
    assert_eq!(with(RX, R), [0x8010]);
    assert_eq!(with(R, RX), [0x9010]);
    assert_eq!(with(RX, RX), [0x8010, 0x9010]);
}

#[test]
fn damaged_files_are_errors() {
    let file = elf(&[(RX, 0x1000, 0x8000, 0x100)], &[]);
    for length in 0..0x1100 {
        assert!(scan_elf(&file[..length]).is_err(), "{length} bytes");
    }
    assert!(matches!(scan_elf(&elf(&[], &[])), Err(Error::NotLoadable)));
    assert!(matches!(
        scan_elf(&elf(&[], &[(18, &[183])])),
        Err(Error::Foreign)
    ));
    for field in (16..120).step_by(8) {
        let _ = scan_elf(&elf(&[(RX, 0x1000, 0x8000, 0x100)], &[(field, &[0xff; 8])]));
    }
}

#[test]
fn finds_the_lazy_binders_xrstor_in_the_system_loader() {
    let findings = scan_elf(&std::fs::read("/lib64/ld-linux-x86-64.so.2").unwrap()).unwrap();
    assert!(findings.iter().any(|f| f.kind == Kind::Xrstor && !f.safe));
}
