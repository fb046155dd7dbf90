//! The `$ORIGIN`, `$LIB` and `$PLATFORM` tokens of search paths and library names.

/// Replaces each `$NAME` and `${NAME}`. As in ld.so, `$NAMES` is another word and is left alone.
pub(crate) fn substitute(text: &str, name: &str, value: &str) -> String {
    let mut parts = text.split('$');
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part
            .strip_prefix('{')
            .and_then(|rest| rest.strip_prefix(name)?.strip_prefix('}'));
        let bare = part
            .strip_prefix(name)
            .filter(|rest| !rest.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_'));
        result.extend(match braced.or(bare) {
            Some(rest) => [value, rest],
            None => ["$", part],
        });
    }
    result
}

pub(crate) fn uses_origin(text: &str) -> bool {
    substitute(text, "ORIGIN", "") != text
}

#[cfg(test)]
mod tests {
    use super::substitute;

    #[test]
    fn only_whole_tokens_are_replaced() {
        let replaced = substitute("$ORIGIN/a:${ORIGIN}b:$ORIGINAL:$LIB:$", "ORIGIN", "/x");
        assert_eq!(replaced, "/x/a:/xb:$ORIGINAL:$LIB:$");
    }
}
