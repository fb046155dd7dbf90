//! Private keys in PEM files, and the stretches of their text that encode private values.

use std::ops::Range;

use base64ct::{Base64, Encoding};

use super::private_key::{self, PrivateKey};
use super::{Problem, encrypted};
use crate::needles::Needles;

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";

/// The most bytes of DER tag, length and sign between two neighbouring integers.
const MAX_FRAMING: usize = 5;

pub fn is_pem(text: &str) -> bool {
    text.contains(BEGIN)
}

/// Adds every private key in the text and gives their kinds, or nothing if there is none.
pub fn add(
    needles: &mut Needles,
    text: &str,
    passphrases: &[Vec<u8>],
) -> Result<Option<String>, Problem> {
    let mut kinds = Vec::new();
    for block in text.split(BEGIN).skip(1) {
        let (label, rest) = block
            .split_once("-----")
            .ok_or_else(|| damaged("is cut short"))?;
        if !label.contains("PRIVATE KEY") {
            continue;
        }
        if label.starts_with("OPENSSH") || label.starts_with("PGP") {
            return Err("OpenSSH and PGP keys are not supported; convert the key to PKCS#8".into());
        }
        let (body, _) = rest
            .split_once(END)
            .ok_or_else(|| damaged("has no END line"))?;
        let lines = body.lines().map(str::trim).filter(|line| !line.is_empty());
        let (headers, lines): (Vec<_>, Vec<_>) = lines.partition(|line| line.contains(':'));
        let lines: Vec<_> = lines
            .iter()
            .flat_map(|line| line.split_whitespace())
            .collect();
        let der = Base64::decode_vec(&lines.concat()).map_err(|_| damaged("is not base64"))?;
        let key = match headers
            .iter()
            .find_map(|line| line.strip_prefix("DEK-Info:"))
        {
            Some(dek_info) => encrypted::traditional(dek_info.trim(), &der, passphrases)?,
            None => private_key::recognise(&der, passphrases)?
                .ok_or_else(|| damaged("does not hold a key"))?,
        };
        key.add(needles);
        add_text(needles, &lines, &private_ranges(&der, &key));
        kinds.push(key.kind);
    }
    Ok((!kinds.is_empty()).then(|| kinds.join(", ")))
}

fn damaged(how: &str) -> Problem {
    format!("its PEM block {how}; check the file with `openssl pkey -noout -in FILE`")
}

/// Where the private values are in the DER. An encrypted key has none in the clear.
fn private_ranges(der: &[u8], key: &PrivateKey) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for (_, value) in &key.values {
        let Some(start) = memchr::memmem::find(der, value) else {
            continue;
        };
        let end = start + value.len();
        match ranges.last_mut() {
            Some(last) if (last.end..=last.end + MAX_FRAMING).contains(&start) => last.end = end,
            _ => ranges.push(start..end),
        }
    }
    ranges
}

fn add_text(needles: &mut Needles, lines: &[&str], ranges: &[Range<usize>]) {
    for range in ranges {
        // Only the characters whose six bits are all private.
        let characters = (range.start * 8).div_ceil(6)..range.end * 8 / 6;
        let mut pieces = Vec::new();
        let mut position = 0;
        for line in lines {
            let clamp = |at: usize| at.saturating_sub(position).min(line.len());
            pieces.push(&line[clamp(characters.start)..clamp(characters.end)]);
            position += line.len();
        }
        pieces.retain(|piece| !piece.is_empty());
        for line_end in ["\n", "\r\n", ""] {
            needles.add("PEM text", "", pieces.join(line_end).as_bytes());
        }
    }
}
