//! Lists of functions, in which braces stand for each of their parts in turn, as in a shell.

use serde::de::{Deserialize, Deserializer, Error};

/// Far more than any library exports under one rule.
const MOST_NAMES: usize = 4096;

fn expand(pattern: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('{') {
        let (parts, after) = after.split_once('}')?;
        let longer = names.iter().flat_map(|name| {
            let parts = parts.split(',');
            parts.map(move |part| format!("{name}{before}{}", part.trim()))
        });
        names = longer.take(MOST_NAMES + 1).collect();
        rest = after;
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    let is_name = |name: &String| !name.is_empty() && !name.contains(['{', '}', ',', ' ', '*']);
    (names.len() <= MOST_NAMES && names.iter().all(is_name)).then_some(names)
}

pub fn expanded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let patterns = Vec::<String>::deserialize(deserializer)?;
    if patterns.is_empty() {
        return Err(D::Error::custom("`functions` is empty; name one or more"));
    }
    let mut names = Vec::new();
    for pattern in patterns {
        names.extend(expand(&pattern).ok_or_else(|| {
            D::Error::custom(format!(
                "{pattern:?} names no function; write a symbol, or a few with plain braces, as in \
                 \"box_{{seal,open}}\""
            ))
        })?);
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_multiply() {
        let names = expand("box{,_open}_{easy, raw}").unwrap();
        let expected = ["box_easy", "box_raw", "box_open_easy", "box_open_raw"];
        assert_eq!(names, expected);
    }

    #[test]
    fn other_patterns_are_refused() {
        for wrong in [
            "",
            "a{b",
            "a}",
            "a{b,{c,d}}",
            "a,b",
            "a*",
            &"{a,b}".repeat(64),
        ] {
            assert_eq!(expand(wrong), None, "{wrong}");
        }
    }
}
