//! Lists of functions, in which braces stand for each of their parts in turn, as in a shell.

use harden_limits::{Exceeded, MODEL_FUNCTIONS, MODEL_NAME_BYTES};
use serde::de::{Deserialize, Deserializer, Error};

use super::Model;
use super::check::Mistake;

/// The choices for each stretch of a name. `None` unless all that they make are names.
fn stretches(pattern: &str) -> Option<Vec<Vec<&str>>> {
    let (mut stretches, mut rest) = (Vec::new(), pattern);
    while let Some((before, after)) = rest.split_once('{') {
        let (parts, after) = after.split_once('}')?;
        stretches.extend([vec![before], parts.split(',').map(str::trim).collect()]);
        rest = after;
    }
    stretches.push(vec![rest]);
    let is_plain = |part: &&str| !part.contains(['{', '}', ',', ' ', '*']);
    let is_never_empty = stretches.iter().any(|choices| !choices.contains(&""));
    (is_never_empty && stretches.iter().flatten().all(is_plain)).then_some(stretches)
}

/// What a model's patterns have made so far. Each pair of braces multiplies the names.
#[derive(Default)]
struct Expansion {
    names: usize,
    bytes: usize,
}

impl Expansion {
    fn expand(&mut self, pattern: &str) -> Result<Vec<String>, Exceeded> {
        let stretches = stretches(pattern).expect("`patterns` has checked it");
        let count = stretches
            .iter()
            .map(Vec::len)
            .fold(1, usize::saturating_mul);
        self.names = self.names.saturating_add(count);
        MODEL_FUNCTIONS.check(self.names)?;
        // No name is longer than this, and making one takes no more steps.
        let longest = |choices: &Vec<&str>| choices.iter().map(|part| part.len().max(1)).max();
        self.bytes += count * stretches.iter().filter_map(longest).sum::<usize>();
        MODEL_NAME_BYTES.check(self.bytes)?;
        let name = |mut number: usize| {
            let parts = stretches.iter().rev().map(|choices| {
                let part = choices[number % choices.len()];
                number /= choices.len();
                part
            });
            Vec::from_iter(parts).into_iter().rev().collect()
        };
        Ok((0..count).map(name).collect())
    }
}

/// A rule's `functions`, which [`expand_all`] then turns into names.
pub fn patterns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let patterns = Vec::<String>::deserialize(deserializer)?;
    if patterns.is_empty() {
        return Err(D::Error::custom("`functions` is empty; name one or more"));
    }
    match patterns.iter().find(|pattern| stretches(pattern).is_none()) {
        Some(pattern) => Err(D::Error::custom(format!(
            "{pattern:?} names no function; write a symbol, or a few with plain braces, as in \
             \"box_{{seal,open}}\""
        ))),
        None => Ok(patterns),
    }
}

pub fn expand_all(model: &mut Model) -> Result<(), Mistake> {
    macro_rules! lists {
        ($($table:ident),*) => {
            [$((
                stringify!($table),
                Vec::from_iter(model.$table.iter_mut().map(|rule| &mut rule.functions)),
            )),*]
        };
    }
    let mut expansion = Expansion::default();
    for (table, lists) in lists!(public, connection, secret, lends, leftovers) {
        for (index, list) in lists.into_iter().enumerate() {
            let names = list.iter().map(|pattern| expansion.expand(pattern));
            let names = names
                .collect::<Result<Vec<_>, _>>()
                .map_err(|limit| Mistake {
                    path: format!("{table}.{index}.functions"),
                    cause: limit.to_string(),
                })?;
            *list = names.concat();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_multiply() {
        let names = Expansion::default()
            .expand("box{,_open}_{easy, raw}")
            .unwrap();
        let expected = ["box_easy", "box_raw", "box_open_easy", "box_open_raw"];
        assert_eq!(names, expected);
    }

    #[test]
    fn other_patterns_are_refused() {
        for wrong in ["", "a{b", "a}", "a{b,{c,d}}", "a,b", "a*", "{a,}{,b}"] {
            assert_eq!(stretches(wrong), None, "{wrong}");
        }
    }
}
