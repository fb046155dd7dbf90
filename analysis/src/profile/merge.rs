//! Adds up profiles of the same library files.

use std::collections::btree_map::Entry;

use super::{Needs, Profile, Step, Usage};

impl Profile {
    /// The caller has checked that both have the same `images`.
    pub fn merge(&mut self, other: Self) {
        for (block, runs) in other.blocks {
            let total = self.blocks.entry(block).or_default();
            *total = total.saturating_add(runs);
        }
        for (context, objects) in other.allocations {
            *self.allocations.entry(context).or_default() |= objects;
        }
        for (at, theirs) in other.accesses {
            let access = self.accesses.entry(at).or_default();
            access.loaded |= theirs.loaded;
            access.stored |= theirs.stored;
            access.frame |= theirs.frame;
            access.sites.extend(theirs.sites);
        }
        for (word, contents) in other.secret_globals {
            *self.secret_globals.entry(word).or_default() |= contents;
        }
        self.sites.extend(other.sites);
        self.fields.extend(other.fields);
        self.touched_globals.extend(other.touched_globals);
        self.tagged_output = self.tagged_output.saturating_add(other.tagged_output);
        self.needs.merge(other.needs);
    }
}

impl Needs {
    fn merge(&mut self, other: Self) {
        for (place, theirs) in other.sites {
            match self.sites.entry(place) {
                Entry::Occupied(ours) if ours.get().inverted == theirs.inverted => {
                    let ours = ours.into_mut();
                    ours.rules.extend(theirs.rules);
                    ours.shared_chains = ours.shared_chains.max(theirs.shared_chains);
                }
                // One of them saw a protocol library use the site, and so has the careful rules.
                Entry::Occupied(mut ours) if ours.get().inverted => drop(ours.insert(theirs)),
                entry => drop(entry.or_insert(theirs)),
            }
        }
        for (call, theirs) in other.calls {
            self.calls.entry(call).or_default().merge(theirs);
        }
        let earlier = self.steps.len();
        self.steps.extend(other.steps.into_iter().map(|step| Step {
            parent: step.parent.map(|parent| parent + earlier),
            ..step
        }));
        self.handlers.extend(other.handlers);
        self.open_callbacks.extend(other.open_callbacks);
    }
}

impl Usage {
    fn merge(&mut self, other: Self) {
        self.covered += other.covered;
        self.leading += other.leading;
        self.spare += other.spare;
        self.plain += other.plain;
        self.protocol += other.protocol;
        self.aside += other.aside;
        self.secret_accesses = self.secret_accesses.saturating_add(other.secret_accesses);
        self.allocates |= other.allocates;
        self.tied |= other.tied;
        self.must_stay_closed |= other.must_stay_closed;
    }
}
