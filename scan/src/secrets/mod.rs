//! Recognises each input by its content, and lists the byte strings that would betray it.

mod aes_state;
mod encrypted;
mod key_log;
mod pem;
mod private_key;
mod text;

use crate::needles::{Needles, WORD, is_distinctive};
use crate::process::Snapshot;
use crate::spec::Input;
use crate::{Error, SecretSummary};

/// What is wrong with an input and how to fix it; the caller adds the input's name.
type Problem = String;

/// A larger file is a wrong path rather than a key, and would match all kinds of public data.
const MAX_RAW_BYTES: usize = 1 << 20;

const PUBLIC_ONLY: &str = "holds only public values, such as a certificate";

#[derive(Default)]
pub struct Secrets {
    pub needles: Needles,
    /// One for each input.
    pub summaries: Vec<SecretSummary>,
    pub warnings: Vec<String>,
}

pub fn expand(
    inputs: &[Input],
    passphrases: &[Vec<u8>],
    snapshot: &Snapshot,
) -> Result<Secrets, Error> {
    let mut secrets = Secrets::default();
    for (number, input) in inputs.iter().enumerate() {
        let name = input.name.clone();
        secrets.needles.input = number;
        let kind = secrets
            .add(input, passphrases, snapshot)
            .map_err(|problem| Error::secret(&name, problem))?;
        // A pattern such as *.pem also matches certificates, which is no reason to give up.
        let kind = kind.unwrap_or_else(|| {
            secrets
                .warnings
                .push(format!("{name}: skipped, since it {PUBLIC_ONLY}"));
            "public".into()
        });
        secrets.summaries.push(SecretSummary { name, kind });
    }
    if secrets.needles.list.is_empty() {
        let name = inputs.first().map_or("--secret", |input| &input.name);
        return Err(Error::secret(
            name,
            format!("{PUBLIC_ONLY}; name the private key"),
        ));
    }
    Ok(secrets)
}

/// Each line is a passphrase to try, as in nginx's `ssl_password_file`.
pub fn passphrases(inputs: &[Input]) -> Vec<Vec<u8>> {
    let lines = |input: &Input| -> Vec<Vec<u8>> {
        match text::decode(&input.bytes) {
            Some(text) => text.lines().map(Vec::from).collect(),
            None => input
                .bytes
                .split(|&byte| byte == b'\n')
                .map(Vec::from)
                .collect(),
        }
    };
    inputs.iter().flat_map(lines).collect()
}

impl Secrets {
    /// Gives the kind of secret, or nothing for a public file.
    fn add(
        &mut self,
        input: &Input,
        passphrases: &[Vec<u8>],
        snapshot: &Snapshot,
    ) -> Result<Option<String>, Problem> {
        let needles = &mut self.needles;
        let text = text::decode(&input.bytes);
        // Notes around a PEM block may be in any encoding.
        let lossy = text
            .clone()
            .unwrap_or_else(|| String::from_utf8_lossy(&input.bytes).into());
        if pem::is_pem(&lossy) {
            return pem::add(needles, &lossy, passphrases);
        }
        if key_log::is_key_log(&lossy) {
            let log = key_log::KeyLog::parse(&lossy)?;
            let memory = snapshot.regions.iter().map(|region| &region.bytes[..]);
            let (kind, warning) = log.add(needles, memory);
            self.warnings
                .extend(warning.map(|warning| format!("{}: {warning}", input.name)));
            return Ok(Some(kind));
        }
        if private_key::is_public(&input.bytes) {
            return Ok(None);
        }
        if let Some(key) = private_key::recognise(&input.bytes, passphrases)? {
            key.add(needles);
            return Ok(Some(key.kind.into()));
        }
        add_raw(needles, &input.bytes, text.as_deref())?;
        Ok(Some("raw secret".into()))
    }
}

fn add_raw(needles: &mut Needles, bytes: &[u8], text: Option<&str>) -> Result<(), Problem> {
    // The line end and byte-order mark that an editor adds are no part of a password.
    let value = text.map_or(bytes, |text| text.trim_end_matches('\n').as_bytes());
    match value.len() {
        0 => return Err("is empty; name a key, a key log or a raw secret".into()),
        1..WORD => {
            return Err(format!(
                "too short to tell from chance; use {WORD} bytes or more"
            ));
        }
        WORD..=MAX_RAW_BYTES => {}
        _ => {
            return Err(
                "not a key or key log, and too large for a raw secret; check the path".into(),
            );
        }
    }
    if !is_distinctive(value) {
        return Err("too regular to tell from ordinary data; test with a random secret".into());
    }
    needles.add("raw secret", "", value);
    if value != bytes {
        needles.add("raw secret", "", bytes);
    }
    Ok(())
}
