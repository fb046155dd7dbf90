//! Chooses the cheapest gates that cover every needy path.
//!
//! A gate costs its crossings, and each memory instruction that then runs with the domain open,
//! also on the paths through it that need no secret. So a gate sinks towards the secrets until it
//! would be crossed too often, or would serve callers that have no business there.

use std::collections::{BTreeMap, HashMap};

use super::{CROSSING, GateReason, InnerGate, Point, Points};
use crate::profile::{Cost, Needs, Step};

/// How much worse it is to open the domain for a path that needs no secret: one of the program's,
/// one that a peer drives, and one that must stay closed.
const PLAIN: f64 = 4.0;
const PROTOCOL: f64 = 100.0;
const MUST_STAY_CLOSED: f64 = 1e12;
/// Without any gate, a path takes a fault each time.
const UNGATED: f64 = 1e15;
const MOST_ROUNDS: usize = 32;

fn price(cost: Cost) -> f64 {
    cost.accesses as f64 + cost.calls as f64 * CROSSING as f64
}

/// What a gate at each point would cost the paths that do not need it.
fn wastes(needs: &Needs, points: &Points) -> HashMap<Point, f64> {
    let mut wastes = HashMap::new();
    for (&call, usage) in &needs.calls {
        if let Some(point) = points.of(call) {
            *wastes.entry(point).or_default() += PLAIN * price(usage.plain)
                + PROTOCOL * price(usage.protocol)
                + if usage.must_stay_closed {
                    MUST_STAY_CLOSED
                } else {
                    0.0
                };
        }
    }
    wastes
}

/// The steps that get a gate, if each pays `share` of its point's waste.
fn cheapest(
    steps: &[Step],
    points: &Points,
    share: impl Fn(Point, &Step) -> f64,
) -> Vec<(Point, usize)> {
    let mut further_down = vec![0.0; steps.len()];
    let mut here = vec![None; steps.len()];
    for (index, step) in steps.iter().enumerate().rev() {
        let mut best = if step.covered {
            UNGATED
        } else {
            further_down[index]
        };
        if let Some(point) = points.of(step.call) {
            let forbidden = if step.must_stay_closed {
                MUST_STAY_CLOSED
            } else {
                0.0
            };
            let cost = price(step.cost) + share(point, step) + forbidden;
            if cost < best {
                (best, here[index]) = (cost, Some(point));
            }
        }
        if let Some(parent) = step.parent {
            further_down[parent] += best;
        }
    }
    let mut chosen = Vec::new();
    let mut is_open = vec![false; steps.len()];
    for (index, step) in steps.iter().enumerate() {
        let was_open = step.parent.is_some_and(|parent| is_open[parent]);
        is_open[index] = was_open || here[index].is_some();
        chosen.extend(
            here[index]
                .filter(|_| !was_open)
                .map(|point| (point, index)),
        );
    }
    chosen
}

/// The steps that use a point share its waste, and which those are depends on the share. So all
/// that could use it do at first, and each round leaves it to those that chose it in the last.
pub fn choose(needs: &Needs, points: &Points) -> BTreeMap<Point, InnerGate> {
    let (steps, wastes) = (&needs.steps, wastes(needs, points));
    let possible = |(index, step): (usize, &Step)| Some((points.of(step.call)?, index));
    let mut chosen: Vec<(Point, usize)> = steps.iter().enumerate().filter_map(possible).collect();
    for _ in 0..MOST_ROUNDS {
        let mut users: HashMap<Point, f64> = HashMap::new();
        for &(point, index) in &chosen {
            *users.entry(point).or_default() += steps[index].cost.calls as f64;
        }
        let next = cheapest(steps, points, |point, step| {
            let calls = step.cost.calls.max(1) as f64;
            let all = users.get(&point).map_or(calls, |&all| all.max(calls));
            wastes.get(&point).map_or(0.0, |waste| waste * calls / all)
        });
        if std::mem::replace(&mut chosen, next) == chosen {
            break;
        }
    }
    let mut gates = BTreeMap::new();
    for (point, index) in chosen {
        let reason = match steps[index].covered {
            true => GateReason::HandlesSecrets,
            false => GateReason::Hoisted,
        };
        let function = steps[index].call.1;
        gates.entry(point).or_insert(InnerGate { function, reason });
    }
    gates
}
