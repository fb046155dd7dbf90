//! Secrets in global and thread-local variables, which move to protected pages.

use std::ops::Range;

use harden_elf::Vaddr;

use super::{Memory, Secret, Secrets};
use crate::plan::program::code::Code;
use crate::plan::program::trace::Trace;
use crate::plan::variables::{self, Evidence, Variables};
use crate::profile::Place;
use crate::profile::workload::Holder;
use crate::sets::overlap;

impl Secrets {
    pub fn move_variables(&mut self, code: &Code, trace: &Trace) {
        for (file, number) in code.files.iter().zip(code.first..) {
            let mut touches = Vec::new();
            for (holder, all) in &trace.workload.touches {
                let variable = holder
                    .variable()
                    .filter(|v| trace.number(v.0) == Some(number));
                if let Some((_, thread_local, bytes)) = variable {
                    let firsts = all.iter().filter_map(|touch| trace.place(*touch.first()?));
                    let own = firsts.filter(|at| at.member() == number);
                    touches.extend(own.map(|at| (at.address(), thread_local, bytes.clone())));
                }
            }
            let evidence = Evidence {
                secret: self.secret_bytes.get(&number).cloned().unwrap_or_default(),
                touches,
            };
            let found = match evidence.secret.is_empty() {
                true => Variables::default(),
                false => variables::plan(&file.image, &file.cfg, &evidence),
            };
            let secret = |thread_local, bytes: &Range<u64>| {
                let memory = if thread_local {
                    Memory::ThreadLocal
                } else {
                    Memory::Global
                };
                let held = trace.workload.holders.iter().filter(|h| h.1.is_secret());
                let mut traced = held.filter_map(|(holder, _)| holder.variable());
                Secret {
                    inferred: !traced.any(|(file, local, seen)| {
                        (trace.number(file), local) == (Some(number), thread_local)
                            && overlap(&seen, bytes)
                    }),
                    ..Secret::new(memory, vec![Place::new(number, Vaddr(bytes.start))])
                }
            };
            self.listed.extend(found.moved.iter().map(|moved| Secret {
                name: moved.name.clone(),
                ..secret(moved.thread_local, &moved.bytes)
            }));
            let refused = found.refused.iter();
            (self.listed)
                .extend(refused.map(|(local, bytes, why)| secret(*local, bytes).exposed(why)));
            self.variables.push(found);
        }
    }

    pub fn has_moved(&self, code: &Code, trace: &Trace, holder: &Holder) -> bool {
        holder
            .variable()
            .is_some_and(|(file, thread_local, bytes)| {
                let index = trace.number(file).and_then(|n| n.checked_sub(code.first));
                let mut moved = index.iter().flat_map(|&index| &self.variables[index].moved);
                moved.any(|one| one.thread_local == thread_local && overlap(&one.bytes, &bytes))
            })
    }
}
