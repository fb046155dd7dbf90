//! Unlocks private keys that are protected by a passphrase.

use aes::cipher::block_padding::Pkcs7;
use aes::cipher::{BlockCipher, BlockDecryptMut, KeyInit, KeyIvInit};
use harden_limits::{Exceeded, KEY_MEMORY, KEY_ROUNDS};
use md5::{Digest, Md5};
use pkcs8::EncryptedPrivateKeyInfo;
use pkcs8::pkcs5::pbes2::Kdf;

use super::Problem;
use super::private_key::PrivateKey;

const UNSUPPORTED: &str = "its encryption scheme is not supported; \
                           re-encrypt it with `openssl pkcs8 -topk8 -v2 aes-256-cbc`";

pub fn pkcs8(der: &[u8], passphrases: &[Vec<u8>]) -> Result<PrivateKey, Problem> {
    let info = EncryptedPrivateKeyInfo::try_from(der).map_err(|_| UNSUPPORTED)?;
    let scheme = info.encryption_algorithm.pbes2().ok_or(UNSUPPORTED)?;
    check_cost(&scheme.kdf).map_err(|limit| limit.to_string())?;
    unlock(passphrases, |passphrase| {
        Some(info.decrypt(passphrase).ok()?.as_bytes().to_vec())
    })
}

/// The file says how much work its passphrase takes.
fn check_cost(kdf: &Kdf) -> Result<(), Exceeded> {
    if let Some(scrypt) = kdf.scrypt() {
        let block = 128 * u64::from(scrypt.block_size) * u64::from(scrypt.parallelization);
        KEY_MEMORY.check(block.saturating_mul(scrypt.cost_parameter))?;
    }
    KEY_ROUNDS.check(kdf.pbkdf2().map_or(0, |pbkdf2| pbkdf2.iteration_count))
}

/// OpenSSL's older format, where a `DEK-Info` header names the cipher and the IV.
pub fn traditional(
    dek_info: &str,
    ciphertext: &[u8],
    passphrases: &[Vec<u8>],
) -> Result<PrivateKey, Problem> {
    let (cipher, iv) = dek_info.split_once(',').ok_or(UNSUPPORTED)?;
    let iv = hex::decode(iv).map_err(|_| UNSUPPORTED)?;
    let decrypt = match cipher {
        "AES-128-CBC" => decrypt_cbc::<aes::Aes128>,
        "AES-192-CBC" => decrypt_cbc::<aes::Aes192>,
        "AES-256-CBC" => decrypt_cbc::<aes::Aes256>,
        "DES-EDE3-CBC" => decrypt_cbc::<des::TdesEde3>,
        _ => return Err(UNSUPPORTED.into()),
    };
    unlock(passphrases, |passphrase| {
        decrypt(passphrase, &iv, ciphertext)
    })
}

fn unlock(
    passphrases: &[Vec<u8>],
    decrypt: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Result<PrivateKey, Problem> {
    if passphrases.is_empty() {
        return Err("the key is encrypted; add --passphrase file:PATH, env:NAME or stdin".into());
    }
    passphrases
        .iter()
        .find_map(|passphrase| PrivateKey::parse(&decrypt(passphrase)?).transpose())
        .unwrap_or_else(|| {
            Err("the passphrase does not unlock this key; check --passphrase".into())
        })
}

fn decrypt_cbc<C: BlockCipher + BlockDecryptMut + KeyInit>(
    passphrase: &[u8],
    iv: &[u8],
    ciphertext: &[u8],
) -> Option<Vec<u8>> {
    // EVP_BytesToKey with one round of MD5, salted with the start of the IV.
    let salt = iv.get(..8)?;
    let first = Md5::digest([passphrase, salt].concat());
    let second = Md5::digest([&first, passphrase, salt].concat());
    let key = [first, second].concat();
    let cipher = cbc::Decryptor::<C>::new_from_slices(&key[..C::key_size()], iv).ok()?;
    cipher.decrypt_padded_vec_mut::<Pkcs7>(ciphertext).ok()
}
