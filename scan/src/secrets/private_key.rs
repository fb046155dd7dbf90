//! Private keys in DER, and the forms that their values take inside a crypto library.

use num_bigint::BigUint;
use pkcs8::PrivateKeyInfo;
use pkcs8::der::asn1::AnyRef;
use pkcs8::der::{Decode, Reader, SliceReader, Tag, Tagged};
use sha2::{Digest, Sha512};
use sha3::Shake256;
use sha3::digest::ExtendableOutput;

use super::{Problem, encrypted};
use crate::needles::{Needles, is_distinctive};

const RSA_VALUES: [&str; 6] = ["RSA d", "RSA p", "RSA q", "RSA dP", "RSA dQ", "RSA qInv"];
const RSA_FURTHER_VALUES: [&str; 3] = [
    "RSA further prime",
    "RSA further exponent",
    "RSA further coefficient",
];

#[derive(Clone, Copy)]
enum Family {
    Rsa,
    /// One integer.
    Scalar,
    Ed25519,
    Ed448,
    /// One string of bytes, used as it is.
    Bytes,
}

pub struct PrivateKey {
    pub kind: &'static str,
    family: Family,
    /// The private values, as and in the order that the DER has them.
    pub values: Vec<(&'static str, Vec<u8>)>,
}

/// The elements of the DER sequence that the bytes start with.
fn sequence(der: &[u8]) -> Option<Vec<AnyRef<'_>>> {
    SliceReader::new(der).ok()?.decode().ok()
}

fn tags(fields: &[AnyRef]) -> Vec<Tag> {
    fields.iter().map(Tagged::tag).collect()
}

/// Whether this is a certificate, request, revocation list or public key.
pub fn is_public(der: &[u8]) -> bool {
    matches!(
        tags(&sequence(der).unwrap_or_default())[..],
        [Tag::Sequence, Tag::Sequence, Tag::BitString] | [Tag::Sequence, Tag::BitString]
    )
}

/// Reads a plain or encrypted key; gives nothing if the bytes are something else.
pub fn recognise(der: &[u8], passphrases: &[Vec<u8>]) -> Result<Option<PrivateKey>, Problem> {
    match tags(&sequence(der).unwrap_or_default())[..] {
        [Tag::Sequence, Tag::OctetString] => encrypted::pkcs8(der, passphrases).map(Some),
        [Tag::Integer, Tag::Sequence] | [Tag::Integer, Tag::Sequence, Tag::Sequence] => {
            Err("is a PKCS#12 file; extract its key with `openssl pkcs12 -nocerts`".into())
        }
        [] if starts_like_key(der) => {
            Err("is a damaged DER key; check it with `openssl pkey -noout -in FILE`".into())
        }
        _ => PrivateKey::parse(der),
    }
}

/// A sequence that opens with version 0 or 1 and one of the types that follow it in a key.
fn starts_like_key(der: &[u8]) -> bool {
    let ([0x30, 0x82, _, _, rest @ ..] | [0x30, 0x81, _, rest @ ..] | [0x30, _, rest @ ..]) = der
    else {
        return false;
    };
    matches!(rest, [2, 1, 0 | 1, 2 | 4 | 0x30, ..])
}

impl PrivateKey {
    /// Reads an unencrypted key in PKCS#8, PKCS#1, SEC1 or OpenSSL's DSA format.
    pub fn parse(der: &[u8]) -> Result<Option<Self>, Problem> {
        match tags(&sequence(der).unwrap_or_default())[..] {
            [Tag::Integer, Tag::Sequence, Tag::OctetString, ..] => Self::from_pkcs8(der),
            _ => Self::from_bare(der),
        }
    }

    /// The formats that PKCS#8 wraps. It cannot wrap itself.
    fn from_bare(der: &[u8]) -> Result<Option<Self>, Problem> {
        use Tag::{Integer, OctetString};
        let fields = sequence(der).unwrap_or_default();
        let key = match tags(&fields)[..] {
            [Integer, OctetString, ..] => {
                Self::single("EC key", Family::Scalar, "EC scalar", fields[1])
            }
            [Integer, Integer, Integer, Integer, Integer, Integer] => {
                Self::single("DSA key", Family::Scalar, "DSA x", fields[5])
            }
            ref tags if tags.starts_with(&[Integer; 9]) => Self::rsa(&fields),
            _ => return Ok(None),
        };
        key.checked()
    }

    fn from_pkcs8(der: &[u8]) -> Result<Option<Self>, Problem> {
        let damaged = |cause: &dyn std::fmt::Display| {
            format!("is a damaged PKCS#8 key ({cause}); check it with `openssl pkey`")
        };
        let info: PrivateKeyInfo = SliceReader::new(der)
            .and_then(|mut reader| reader.decode())
            .map_err(|cause| damaged(&cause))?;
        let (kind, family, name) = match info.algorithm.oid.to_string().as_str() {
            "1.2.840.113549.1.1.1" | "1.2.840.113549.1.1.10" | "1.2.840.10045.2.1" => {
                let key = Self::from_bare(info.private_key)?;
                return key.ok_or_else(|| damaged(&"unknown content")).map(Some);
            }
            "1.2.840.10040.4.1" => ("DSA key", Family::Scalar, "DSA x"),
            "1.2.840.113549.1.3.1" | "1.2.840.10046.2.1" => ("DH key", Family::Scalar, "DH x"),
            "1.3.101.110" => ("X25519 key", Family::Bytes, "X25519 scalar"),
            "1.3.101.111" => ("X448 key", Family::Bytes, "X448 scalar"),
            "1.3.101.112" => ("Ed25519 key", Family::Ed25519, "Ed25519 seed"),
            "1.3.101.113" => ("Ed448 key", Family::Ed448, "Ed448 seed"),
            oid => {
                return Err(format!(
                    "key algorithm {oid} is not supported; give its private bytes as a raw secret"
                ));
            }
        };
        let value = AnyRef::from_der(info.private_key).map_err(|cause| damaged(&cause))?;
        Self::single(kind, family, name, value).checked()
    }

    fn single(kind: &'static str, family: Family, name: &'static str, value: AnyRef) -> Self {
        let values = vec![(name, value.value().to_vec())];
        Self {
            kind,
            family,
            values,
        }
    }

    fn rsa(fields: &[AnyRef]) -> Self {
        let mut values: Vec<_> = RSA_VALUES
            .into_iter()
            .zip(fields[3..].iter().copied())
            .collect();
        let further = fields
            .get(9)
            .and_then(|list| list.decode_as::<Vec<Vec<AnyRef>>>().ok());
        for prime in further.unwrap_or_default() {
            values.extend(RSA_FURTHER_VALUES.into_iter().zip(prime));
        }
        Self {
            kind: "RSA key",
            family: Family::Rsa,
            values: values
                .iter()
                .map(|(name, value)| (*name, value.value().to_vec()))
                .collect(),
        }
    }

    fn checked(self) -> Result<Option<Self>, Problem> {
        let size: usize = self.values.iter().map(|(_, value)| value.len()).sum();
        (harden_limits::PRIVATE_KEY.check(size)).map_err(|limit| limit.to_string())?;
        if self.values.iter().all(|(_, value)| is_distinctive(value)) {
            Ok(Some(self))
        } else {
            Err("the key is too regular to tell from ordinary data; test with a random key".into())
        }
    }

    pub fn add(&self, needles: &mut Needles) {
        for (name, value) in &self.values {
            match self.family {
                Family::Rsa | Family::Scalar => add_integer(needles, name, value),
                Family::Ed25519 | Family::Ed448 | Family::Bytes => needles.add(name, "", value),
            }
        }
        // Clamping changes only the ends of a scalar, so a clamped one is found as a partial copy.
        let seed = &self.values[0].1;
        match self.family {
            Family::Rsa => self.add_rsa_working_forms(needles),
            Family::Ed25519 => {
                let expanded = Sha512::digest(seed);
                needles.add("Ed25519 expanded scalar", "", &expanded[..32]);
                needles.add("Ed25519 prefix", "", &expanded[32..]);
            }
            Family::Ed448 => {
                let mut expanded = [0; 114];
                Shake256::digest_xof(seed, &mut expanded);
                needles.add("Ed448 expanded scalar", "", &expanded[..57]);
                needles.add("Ed448 prefix", "", &expanded[57..]);
            }
            Family::Scalar | Family::Bytes => {}
        }
    }

    /// The values that Montgomery multiplication keeps. Each is enough to factor the modulus.
    fn add_rsa_working_forms(&self, needles: &mut Needles) {
        let number = |index: usize| BigUint::from_bytes_be(&self.values[index].1);
        let times_r =
            |value: &BigUint, prime: &BigUint| (value << prime.bits().next_multiple_of(64)) % prime;
        for index in [1, 2].into_iter().chain((6..self.values.len()).step_by(3)) {
            let (name, prime) = (self.values[index].0, number(index));
            let r = times_r(&1u8.into(), &prime);
            needles.add(name, "Montgomery R", &r.to_bytes_le());
            needles.add(name, "Montgomery R^2", &times_r(&r, &prime).to_bytes_le());
            needles.add(name, "52-bit limbs", &narrow_limbs(&prime, 52));
            needles.add(name, "29-bit limbs", &narrow_limbs(&prime, 29));
        }
        needles.add(
            "RSA qInv",
            "Montgomery form",
            &times_r(&number(5), &number(1)).to_bytes_le(),
        );
    }
}

fn add_integer(needles: &mut Needles, name: &'static str, big_endian: &[u8]) {
    let number = BigUint::from_bytes_be(big_endian);
    needles.add(name, "big-endian", &number.to_bytes_be());
    needles.add(name, "little-endian limbs", &number.to_bytes_le());
}

/// Vector code leaves room for carries in each 64-bit limb: AVX-512 uses 52 bits and AVX2 29.
fn narrow_limbs(number: &BigUint, bits: u64) -> Vec<u8> {
    let limb = |index: u64| {
        let low = (number >> (index * bits))
            .iter_u64_digits()
            .next()
            .unwrap_or(0);
        (low & ((1 << bits) - 1)).to_le_bytes()
    };
    (0..number.bits() / bits).flat_map(limb).collect()
}
