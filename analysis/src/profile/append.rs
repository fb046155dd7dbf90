//! Joins profiles of different library files.

use super::{Access, Call, Context, LongTermSite, Needs, Place, Profile, Step};

impl Profile {
    /// Lists the other's images after this one's.
    pub fn append(&mut self, other: Self) {
        let earlier = self.images.len();
        let shift = |place: Place| Place(place.0.saturating_add(earlier), place.1);
        let context = |context: Context| Context {
            calls: context.calls.into_iter().map(shift).collect(),
            ..context
        };
        let access = |access: Access| Access {
            sites: access.sites.into_iter().map(shift).collect(),
            ..access
        };
        self.images.extend(other.images);
        self.merge(Self {
            images: Vec::new(),
            blocks: rekeyed(other.blocks, shift, |runs| runs),
            sites: other.sites.into_iter().map(shift).collect(),
            allocations: rekeyed(other.allocations, context, |objects| objects),
            accesses: rekeyed(other.accesses, shift, access),
            secret_globals: rekeyed(other.secret_globals, shift, |contents| contents),
            touched_globals: other.touched_globals.into_iter().map(shift).collect(),
            fields: (other.fields.into_iter())
                .map(|field| super::Field {
                    site: shift(field.site),
                    ..field
                })
                .collect(),
            needs: other.needs.moved(shift),
            ..other
        });
    }
}

fn rekeyed<K, V, M>(map: M, key: impl Fn(K) -> K, value: impl Fn(V) -> V) -> M
where
    M: IntoIterator<Item = (K, V)> + FromIterator<(K, V)>,
{
    map.into_iter().map(|(k, v)| (key(k), value(v))).collect()
}

impl Needs {
    fn moved(self, shift: impl Fn(Place) -> Place + Copy) -> Self {
        let call = |Call(from, function)| Call(from.map(shift), shift(function));
        let site = |site: LongTermSite| LongTermSite {
            rules: (site.rules.into_iter())
                .map(|rule| rule.into_iter().map(|at| at.map(shift)).collect())
                .collect(),
            ..site
        };
        let step = |step: Step| Step {
            call: call(step.call),
            ..step
        };
        Self {
            sites: rekeyed(self.sites, shift, site),
            calls: rekeyed(self.calls, call, |usage| usage),
            steps: self.steps.into_iter().map(step).collect(),
            handlers: rekeyed(self.handlers, shift, shift),
            open_callbacks: self.open_callbacks.into_iter().map(shift).collect(),
        }
    }
}
