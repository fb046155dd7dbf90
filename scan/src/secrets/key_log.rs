//! TLS secrets from an NSS key log, and the keys derived from them.
//!
//! The log does not name the cipher suite, so keys are derived for each suite that could apply.

use std::collections::{BTreeSet, HashSet};

use hmac::{Hmac, Mac};
use sha2::{Sha256, Sha384};

use super::{Problem, aes_state};
use crate::needles::Needles;
use crate::search::Index;

const RANDOM_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Master,
    Traffic,
    /// No record keys come straight from it.
    Other,
}

/// The start of a label, what its secret is called, and what is derived from it.
const LABELS: [(&str, &str, Role); 10] = [
    ("CLIENT_RANDOM", "TLS 1.2 master secret", Role::Master),
    ("RSA", "TLS 1.2 premaster secret", Role::Other),
    (
        "CLIENT_EARLY_TRAFFIC_SECRET",
        "TLS 1.3 early traffic secret",
        Role::Traffic,
    ),
    (
        "CLIENT_HANDSHAKE_TRAFFIC_SECRET",
        "TLS 1.3 handshake traffic secret",
        Role::Traffic,
    ),
    (
        "SERVER_HANDSHAKE_TRAFFIC_SECRET",
        "TLS 1.3 handshake traffic secret",
        Role::Traffic,
    ),
    (
        "CLIENT_TRAFFIC_SECRET_",
        "TLS 1.3 traffic secret",
        Role::Traffic,
    ),
    (
        "SERVER_TRAFFIC_SECRET_",
        "TLS 1.3 traffic secret",
        Role::Traffic,
    ),
    (
        "EARLY_EXPORTER_SECRET",
        "TLS 1.3 exporter secret",
        Role::Other,
    ),
    ("EXPORTER_SECRET", "TLS 1.3 exporter secret", Role::Other),
    ("ECH_SECRET", "ECH secret", Role::Other),
];

#[derive(Clone, Copy)]
enum Hash {
    Sha256,
    Sha384,
}

struct Entry {
    name: &'static str,
    role: Role,
    client_random: Vec<u8>,
    secret: Vec<u8>,
}

pub struct KeyLog(Vec<Entry>);

fn label(line: &str) -> Option<(&'static str, Role)> {
    let word = line.split_whitespace().next()?;
    let matches = |label: &str| word == label || label.ends_with('_') && word.starts_with(label);
    LABELS
        .iter()
        .find(|entry| matches(entry.0))
        .map(|&(_, name, role)| (name, role))
}

pub fn is_key_log(text: &str) -> bool {
    // OpenSSL, NSS and Python write such a heading before the first connection.
    let has_heading = text.starts_with('#') && text.contains("TLS secrets log file");
    // "RSA" alone could start any sentence.
    let is_entry = |line: &str| label(line).is_some() && line.contains('_');
    has_heading
        || text
            .lines()
            .any(|line| is_entry(line) || Entry::parse(line).is_some())
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let (name, role) = label(line)?;
        let mut fields = line.split_whitespace().skip(1).map(hex::decode);
        let (client_random, secret) = (fields.next()?.ok()?, fields.next()?.ok()?);
        let valid = match role {
            Role::Master => client_random.len() == RANDOM_BYTES && secret.len() == 48,
            Role::Traffic => matches!(secret.len(), 32 | 48),
            Role::Other => secret.len() >= 32,
        };
        valid.then_some(Self {
            name,
            role,
            client_random,
            secret,
        })
    }
}

impl KeyLog {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let mut entries = Vec::new();
        for (number, line) in (1..).zip(text.split_inclusive('\n')) {
            match Entry::parse(line) {
                Some(entry) => entries.push(entry),
                // A client may be writing the last line at this moment.
                None if label(line).is_none() || !line.ends_with('\n') => {}
                None => {
                    return Err(format!(
                        "line {number} is not `LABEL CLIENT_RANDOM SECRET` in hex; fix or remove it"
                    ));
                }
            }
        }
        if entries.is_empty() {
            return Err("the key log has no secrets yet; make a connection first".into());
        }
        Ok(Self(entries))
    }

    /// Adds all secrets and derived keys. Gives a description, and a warning about any gap.
    pub fn add<'a>(
        &self,
        needles: &mut Needles,
        memory: impl Iterator<Item = &'a [u8]>,
    ) -> (String, Option<String>) {
        for entry in &self.0 {
            needles.add(entry.name, "", &entry.secret);
            if entry.role != Role::Other {
                add_hmac_pads(needles, entry.name, &entry.secret);
            }
            if entry.role == Role::Traffic {
                add_traffic_keys(needles, &entry.secret);
            }
        }
        let masters: Vec<_> = self
            .0
            .iter()
            .filter(|entry| entry.role == Role::Master)
            .collect();
        let mut unknown = 0;
        for (master, candidates) in masters.iter().zip(server_randoms(&masters, memory)) {
            unknown += usize::from(candidates.is_empty());
            for server_random in candidates {
                add_key_blocks(needles, master, server_random);
            }
        }
        let connections: HashSet<_> = self.0.iter().map(|entry| &entry.client_random).collect();
        let warning = (unknown > 0).then(|| {
            format!(
                "the process holds no server random for {unknown} of {} TLS 1.2 connections, \
                 so only their master secrets were searched for",
                masters.len()
            )
        });
        (
            format!("TLS key log (connections: {})", connections.len()),
            warning,
        )
    }
}

/// HMAC starts by mixing its key with two constants, often in a buffer on the stack.
fn add_hmac_pads(needles: &mut Needles, name: &'static str, key: &[u8]) {
    for pad in [0x36, 0x5c] {
        let padded: Vec<u8> = key.iter().map(|byte| byte ^ pad).collect();
        needles.add(name, "HMAC pad", &padded);
    }
}

fn add_traffic_keys(needles: &mut Needles, secret: &[u8]) {
    const NAME: &str = "TLS 1.3 write key";
    needles.add(
        "TLS 1.3 finished key",
        "",
        &expand_label(secret, "finished", secret.len()),
    );
    // A SHA-256 suite uses ChaCha20 or AES-128; the SHA-384 suite uses AES-256.
    let mut key = expand_label(secret, "key", 32);
    needles.add(NAME, "", &key);
    if secret.len() == 32 {
        key = expand_label(secret, "key", 16);
        needles.add(NAME, "", &key);
    }
    aes_state::add_gcm(needles, NAME, &key);
}

/// HKDF-Expand-Label of RFC 8446 with an empty context, for at most one block of output.
fn expand_label(secret: &[u8], label: &str, length: usize) -> Vec<u8> {
    let hash = if secret.len() == 32 {
        Hash::Sha256
    } else {
        Hash::Sha384
    };
    let lengths = [0, length as u8, 6 + label.len() as u8];
    let mut output = hash.hmac(secret, &[&lengths, b"tls13 ", label.as_bytes(), &[0, 1]]);
    output.truncate(length);
    output
}

/// For each connection, the values next to its client random in memory.
///
/// Libraries keep the two randoms side by side. A wrong guess only derives keys that match nothing.
fn server_randoms<'a>(
    masters: &[&Entry],
    memory: impl Iterator<Item = &'a [u8]>,
) -> Vec<BTreeSet<&'a [u8]>> {
    let mut candidates = vec![BTreeSet::new(); masters.len()];
    if masters.is_empty() {
        return candidates;
    }
    let mut randoms = Needles::default();
    for (number, master) in masters.iter().enumerate() {
        randoms.input = number;
        randoms.add("client random", "", &master.client_random);
    }
    let index = Index::new(&randoms);
    for bytes in memory {
        for hit in index.hits(bytes, RANDOM_BYTES) {
            let starts = [
                hit.range.start.checked_sub(RANDOM_BYTES),
                Some(hit.range.end),
            ];
            let neighbours = starts
                .into_iter()
                .filter_map(|at| bytes.get(at?..at? + RANDOM_BYTES));
            candidates[hit.needle.input].extend(neighbours.filter(|bytes| looks_random(bytes)));
        }
    }
    candidates
}

/// Tells a random from the zeros and message fields that also border a client random.
fn looks_random(bytes: &[u8]) -> bool {
    bytes.iter().collect::<BTreeSet<_>>().len() >= 20
}

fn add_key_blocks(needles: &mut Needles, master: &Entry, server_random: &[u8]) {
    const NAME: &str = "TLS 1.2 write key";
    let seed = [b"key expansion", server_random, &master.client_random].concat();
    // The lengths of the MAC key (none for AEAD suites) and of the cipher key.
    let sha256 = [(0, 16), (0, 32), (20, 16), (20, 32), (32, 16), (32, 32)];
    let sha384 = [(0, 32), (48, 32)];
    for (hash, suites) in [(Hash::Sha256, &sha256[..]), (Hash::Sha384, &sha384[..])] {
        let block = hash.prf(&master.secret, &seed, 2 * (48 + 32));
        needles.add("TLS 1.2 key block", "", &block);
        for &(mac_length, key_length) in suites {
            for key in block[2 * mac_length..].chunks(key_length).take(2) {
                match mac_length {
                    0 => aes_state::add_gcm(needles, NAME, key),
                    _ => aes_state::add_cbc(needles, NAME, key),
                }
            }
        }
    }
}

impl Hash {
    fn hmac(self, key: &[u8], message: &[&[u8]]) -> Vec<u8> {
        fn run<M: Mac + hmac::digest::KeyInit>(key: &[u8], message: &[&[u8]]) -> Vec<u8> {
            let mac = <M as Mac>::new_from_slice(key).expect("HMAC takes keys of any length");
            message
                .iter()
                .fold(mac, M::chain_update)
                .finalize()
                .into_bytes()
                .to_vec()
        }
        match self {
            Self::Sha256 => run::<Hmac<Sha256>>(key, message),
            Self::Sha384 => run::<Hmac<Sha384>>(key, message),
        }
    }

    /// P_hash of RFC 5246.
    fn prf(self, secret: &[u8], seed: &[u8], length: usize) -> Vec<u8> {
        let mut output = Vec::new();
        let mut chain = seed.to_vec();
        while output.len() < length {
            chain = self.hmac(secret, &[&chain]);
            output.extend(self.hmac(secret, &[&chain, seed]));
        }
        output.truncate(length);
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_line_may_be_unfinished() {
        let line = format!("CLIENT_RANDOM {} {}\n", "ab".repeat(32), "cd".repeat(48));
        let cut = &line[..100];
        assert_eq!(KeyLog::parse(&format!("{line}{cut}")).unwrap().0.len(), 1);
        let problem = KeyLog::parse(&format!("{line}{cut}\n{line}"))
            .err()
            .unwrap();
        assert!(problem.starts_with("line 2 "), "{problem}");
    }
}
