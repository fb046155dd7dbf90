//! What AES and GCM keep in memory for a key: round keys and the GHASH key.

use aes::{Block, hazmat};

use crate::needles::Needles;

/// The GHASH polynomial, as carry-less multiplication code reflects it.
const REFLECTED_POLYNOMIAL: u128 = 0xc200_0000_0000_0000_0000_0000_0000_0001;

/// Adds the state of AES-GCM, which includes that of every mode that only encrypts blocks.
pub fn add_gcm(needles: &mut Needles, name: &'static str, key: &[u8]) {
    let schedule = expand(key);
    add_schedule(needles, name, &schedule);
    let h = hash_key(&schedule);
    let number = u128::from_be_bytes(h);
    let doubled = (number << 1) ^ ((number >> 127) * REFLECTED_POLYNOMIAL);
    needles.add(name, "GHASH key", &h);
    needles.add(
        name,
        "GHASH key as two words",
        &number.rotate_left(64).to_le_bytes(),
    );
    needles.add(name, "GHASH key reversed", &number.to_le_bytes());
    needles.add(name, "GHASH table", &doubled.to_le_bytes());
}

/// Adds the state of AES-CBC, whose receiver runs the inverse cipher.
pub fn add_cbc(needles: &mut Needles, name: &'static str, key: &[u8]) {
    let mut schedule = expand(key);
    add_schedule(needles, name, &schedule);
    schedule.reverse();
    let rounds = schedule.len() - 1;
    schedule[1..rounds]
        .iter_mut()
        .for_each(hazmat::inv_mix_columns);
    needles.add(name, "AES decryption round keys", &schedule.concat());
}

fn add_schedule(needles: &mut Needles, name: &'static str, schedule: &[Block]) {
    let mut bytes = schedule.concat();
    needles.add(name, "AES round keys", &bytes);
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    needles.add(name, "byte-swapped AES round keys", &bytes);
}

/// The key expansion of FIPS 197, for a key of 16 or 32 bytes. The `aes` crate hides its own.
fn expand(key: &[u8]) -> Vec<Block> {
    let key_words = key.len() / 4;
    let total = 4 * (key_words + 7);
    let mut words = Vec::with_capacity(total);
    words.extend(key.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    let mut constant = 1;
    for index in key_words..total {
        let mut word = words[index - 1];
        if index % key_words == 0 {
            word = substitute(word).rotate_right(8) ^ constant;
            constant = (constant << 1) ^ ((constant >> 7) * 0x11b);
        } else if index % key_words == 4 {
            word = substitute(word);
        }
        words.push(word ^ words[index - key_words]);
    }
    let block = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
    words.chunks(4).map(block).collect()
}

/// SubWord, from a cipher round: with four equal columns, ShiftRows changes nothing.
fn substitute(word: u32) -> u32 {
    let mut block = Block::from(std::array::from_fn(|index| word.to_le_bytes()[index % 4]));
    last_round(&mut block);
    u32::from_le_bytes([block[0], block[1], block[2], block[3]])
}

/// SubBytes and ShiftRows.
fn last_round(block: &mut Block) {
    hazmat::cipher_round(block, &Block::default());
    hazmat::inv_mix_columns(block);
}

/// The encryption of a zero block.
fn hash_key(schedule: &[Block]) -> [u8; 16] {
    let rounds = schedule.len() - 1;
    let mut block = schedule[0];
    for round_key in &schedule[1..rounds] {
        hazmat::cipher_round(&mut block, round_key);
    }
    last_round(&mut block);
    std::array::from_fn(|index| block[index] ^ schedule[rounds][index])
}

#[cfg(test)]
mod tests {
    use aes::cipher::{BlockEncrypt, KeyInit};

    use super::*;

    #[test]
    fn the_schedule_encrypts_as_the_aes_crate_does() {
        let key = b"thirty-two bytes of an AES key..";
        let (mut short, mut long) = (Block::default(), Block::default());
        aes::Aes128::new(key[..16].into()).encrypt_block(&mut short);
        aes::Aes256::new(key.into()).encrypt_block(&mut long);
        assert_eq!(hash_key(&expand(&key[..16])), short[..]);
        assert_eq!(hash_key(&expand(key)), long[..]);
    }
}
