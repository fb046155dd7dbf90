//! What becomes of pointers at calls, returns and system calls.

use harden_cfg::{Block, Exit, Target};
use harden_elf::Vaddr;

use super::graph::{Call, Use};
use super::step::Machine;
use super::value::{Node, Value};
use crate::plan::registers::{ARGUMENTS, CALLER_SAVED, RAX, RCX};

/// How much of a caller's frame a pointer into it is taken to expose.
const EXPOSED: i32 = 64;

/// The C library's arguments. A digit is a buffer, whose length is the argument with that number;
/// `*` is one of items, with their size and count next; `s` is a string, and `-` no pointer.
const SIGNATURES: [(&str, &str); 12] = [
    ("2--", "memset memchr memrchr"),
    ("22-", "memcpy memmove mempcpy memcmp bcmp strncpy stpncpy"),
    (
        "1-",
        "bzero explicit_bzero getrandom getentropy fgets getcwd gethostname mlock munlock",
    ),
    ("-2-", "read write pread pwrite pread64 pwrite64 recv send"),
    ("*---", "fread fwrite qsort"),
    ("1-ssss", "snprintf vsnprintf strftime"),
    (
        "ssssss",
        "printf fprintf sprintf dprintf sscanf fscanf scanf syslog error",
    ),
    (
        "s",
        "strlen strnlen puts fputs strchr strrchr strdup strndup atoi open open64 access mkdir chmod",
    ),
    (
        "ss",
        "strcpy stpcpy strcat strncat strcmp strncmp strcasecmp strncasecmp strstr strspn strcspn fopen",
    ),
    ("ss", "strtol strtoul strtoll strtoull strtok"),
    (
        "",
        "malloc calloc free realloc mmap mmap64 exit close putchar usleep lseek stack_chk_fail",
    ),
    ("s", "putenv setjmp sigsetjmp longjmp siglongjmp"),
];
const RETURNS_FIRST: &str = "memset memcpy memmove strcpy strncpy strcat strncat fgets";
/// Those that take a descriptor, a buffer and its length, and those that take the last two.
const TRANSFERS: [i64; 6] = [0, 1, 17, 18, 44, 45];
const FILLS: [i64; 3] = [79, 149, 318];

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|own| own == name)
}

impl<'a> Machine<'a> {
    pub fn leave(&mut self, block: &Block) {
        let is_tail = !matches!(block.exit, Exit::Call { .. });
        if block.exit == Exit::Return {
            self.note(self.state.registers[RAX], Use::Returned(self.function));
        }
        let next = Some(block.end).filter(|_| block.exit == Exit::FallThrough);
        let target = match (self.cfg.branch_at(block.last()), block.exit) {
            (Some(branch), _) => branch.target,
            (None, Exit::Jump(to) | Exit::Conditional(to)) => Target::Direct(to),
            _ => match next {
                Some(next) => Target::Direct(next),
                None => return,
            },
        };
        let callee = self.cfg.resolve(target);
        if is_tail && callee.is_some_and(|to| !self.cfg.is_callable(to)) {
            return;
        }
        let mut result = Value::of(Node::Made(self.instruction.ip32()));
        self.expose_frame();
        match callee {
            Some(callee) => self.call_own(callee),
            None => result = self.call_foreign(target).unwrap_or(result),
        }
        if is_tail {
            return self.note(result, Use::Returned(self.function));
        }
        for register in CALLER_SAVED {
            // A compiler that knows the callee keeps values in the registers that it leaves alone.
            let kept = self.state.registers[register];
            if callee.is_none() || kept.as_constant().is_some() {
                self.state.registers[register] = self.number();
            }
            self.state.stale |= 1 << register;
        }
        self.state.unread = 0;
        self.state.set(RAX, result);
    }

    fn arguments(&self) -> [Option<Value>; 6] {
        let state = &self.state;
        ARGUMENTS.map(|own| (state.stale >> own & 1 == 0).then_some(state.registers[own]))
    }

    /// The callee may read pointers from what it is lent, and change numbers there.
    fn expose_frame(&mut self) {
        for start in self.arguments().iter().flatten().filter_map(Value::as_slot) {
            let slots = self.state.slots.range(start..start.saturating_add(EXPOSED));
            for (at, value) in slots.map(|(&at, &value)| (at, value)).collect::<Vec<_>>() {
                match value.as_node() {
                    // Unoptimised code keeps its arguments beside its arrays.
                    Some(Node::Argument(..)) if self.loaded.contains(&at) => {}
                    _ => self.note(value, Use::Lost(Some(at - start))),
                }
                if value.as_constant().is_some() {
                    self.state.slots.insert(at, self.number());
                }
            }
        }
    }

    fn call_own(&mut self, callee: Vaddr) {
        if !self.is_recording {
            return;
        }
        let (index, arguments) = (self.graph.calls.len(), self.arguments());
        for (number, value) in (0..).zip(arguments) {
            value.inspect(|&value| self.graph.add(value, Use::Passed(index, number)));
        }
        let (at, callee) = (self.at(), callee.0 as u32);
        self.graph.callers.entry(callee).or_default().push(index);
        self.graph.calls.push(Call {
            at,
            callee,
            arguments,
        });
    }

    fn import(&self, target: Target) -> Option<&'a str> {
        let name = *self.layout.imports.get(&self.cfg.slot_of(target)?)?;
        let name = name.trim_start_matches('_').trim_start_matches("isoc99_");
        Some(name.trim_end_matches("_unlocked"))
    }

    /// Returns the result, if it is one of the arguments.
    fn call_foreign(&mut self, target: Target) -> Option<Value> {
        let (arguments, at) = (self.arguments(), self.at());
        let full_name = self.import(target);
        // The checked forms add arguments after those that matter here, but for this one.
        let name = full_name.map(|name| name.trim_end_matches("_chk"));
        let known = SIGNATURES
            .iter()
            .find(|own| name.is_some_and(|name| lists(own.1, name)));
        let signature = known.map(|own| own.0.as_bytes());
        let signature = if full_name == Some("fread_chk") {
            Some(&b"1"[..])
        } else {
            signature
        };
        let last_unread = ARGUMENTS
            .iter()
            .rposition(|own| self.state.unread >> own & 1 != 0);
        let count = last_unread.unwrap_or(0) + 1;
        let constant = |number: usize| {
            let value = arguments.get(number).copied().flatten();
            value.filter(|value| number < count && value.as_constant().is_some_and(|n| n > 1))
        };
        for (number, value) in arguments.into_iter().enumerate() {
            let Some(value) = value else { continue };
            let length = match signature.map(|letters| letters.get(number)) {
                Some(None | Some(b'-')) => continue,
                Some(Some(b's')) => None,
                Some(Some(b'*')) => {
                    let product =
                        |(a, b): (Value, Value)| Value::constant(0).plus(a, b.as_constant()?);
                    let pair = arguments[1].zip(arguments[2]);
                    pair.and_then(|(a, b)| product((a, b)).or(product((b, a))))
                }
                Some(Some(digit)) => arguments[usize::from(digit - b'0')],
                // In a static program, the functions that have a slot are those of `string.h`.
                None if name.is_none() && matches!(target, Target::Direct(_)) => {
                    constant(2).filter(|_| number < 2)
                }
                None => constant(number + 1),
            };
            if let Some(length) = length {
                self.note(value, Use::Access(at, length));
            }
            if length.is_none() || signature.is_none() || name == Some("mempcpy") {
                let is_listed = signature.is_some_and(|letters| letters.len() < 6);
                self.note(value, Use::Handed(at, is_listed || number < count));
            }
        }
        arguments[0].filter(|_| name.is_some_and(|name| lists(RETURNS_FIRST, name)))
    }

    pub fn system_call(&mut self) {
        let at = self.at();
        let [first, second, third, fourth] = [7, 6, 2, 10].map(|own| self.state.registers[own]);
        match self.state.registers[RAX].as_constant() {
            Some(call) if TRANSFERS.contains(&call) => self.note(second, Use::Access(at, third)),
            Some(call) if FILLS.contains(&call) => self.note(first, Use::Access(at, second)),
            _ => {
                for value in [first, second, third, fourth] {
                    self.note(value, Use::Handed(at, false));
                }
            }
        }
        for register in [RAX, RCX, 11] {
            self.state.set(register, self.number());
        }
    }
}
