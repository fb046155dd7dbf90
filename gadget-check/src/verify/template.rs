//! Matches code against a listing in XED's Intel syntax.
//!
//! | In a line | Meaning |
//! |---|---|
//! | `{name}` | A number, the same wherever the name appears. `{end}` is the address after the listing |
//! | `[{name}]` | A RIP-relative operand, by the address that it names |
//! | `?` first | The instruction may be absent |
//! | `*` last | Any text; this is the instruction that the listing wraps |

use super::loaded::Loaded;
use super::record::number;
use crate::xed::Instruction;

#[derive(Default)]
pub struct Match {
    pub end: u64,
    pub wrapped: Option<Instruction>,
    numbers: Vec<(&'static str, u64)>,
}

impl Match {
    pub fn get(&self, name: &str) -> Option<u64> {
        let named = self.numbers.iter().find(|(own, _)| *own == name);
        named.map(|&(_, number)| number)
    }

    fn capture(&mut self, mut line: &'static str, instruction: &Instruction) -> Option<()> {
        let text = instruction.to_string();
        let mut text = text.as_str();
        if let Some(start) = line.strip_suffix('*') {
            text.strip_prefix(start)?;
            self.wrapped = Some(instruction.clone());
            return Some(());
        }
        while let Some((literal, rest)) = line.split_once('{') {
            let name;
            (name, line) = rest.split_once('}')?;
            text = text.strip_prefix(literal)?;
            let size = text.find([']', ',']).unwrap_or(text.len());
            let value = match literal.ends_with('[') {
                true => instruction.rip_target()?,
                false => number(text[..size].strip_prefix("0x")?)?,
            };
            if self.get(name).is_some_and(|earlier| earlier != value) {
                return None;
            }
            self.numbers.push((name, value));
            text = &text[size..];
        }
        (text == line).then_some(())
    }
}

pub fn matches(file: &Loaded, at: u64, listing: &[&'static str]) -> Option<Match> {
    let mut found = Match {
        end: at,
        ..Match::default()
    };
    let mut next = file.instruction(at);
    for line in listing {
        let optional = line.strip_prefix('?');
        let captured = found.numbers.len();
        let fitting = (next.as_ref()).filter(|instruction| {
            found
                .capture(optional.unwrap_or(line), instruction)
                .is_some()
        });
        if let Some(instruction) = fitting {
            found.end = instruction.end();
            next = file.instruction(found.end);
        } else {
            optional?;
            found.numbers.truncate(captured);
        }
    }
    (found.get("end").is_none_or(|end| end == found.end)).then_some(found)
}
