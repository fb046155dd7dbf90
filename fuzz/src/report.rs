//! Takes an audit's entries the rest of the way, as the command does.

use std::io;

use harden_audit::report::{Html, Json, Sarif, Text};
use harden_audit::{Baseline, Entry, Exclusions, Ledger, Limits, Options, Report};

/// A small allowance, so that a bomb takes a moment and still meets its limit.
pub fn entries(input: &[u8]) -> Vec<Entry> {
    let options = Options {
        exclusions: Exclusions::new(&["*.skip".into()]).expect("the glob is valid"),
        limits: Limits {
            unpacked: 20 << 20,
            depth: 10,
        },
    };
    let mut entries = Vec::new();
    harden_audit::stream(&mut &input[..], &options, |entry| entries.push(entry));
    entries
}

/// Writes every form of report, and returns the baseline that accepts these entries.
pub fn write(mut entries: Vec<Entry>, baseline: Option<Baseline>) -> Baseline {
    let mut ledger = Ledger::new(baseline, true);
    entries.iter_mut().for_each(|entry| ledger.judge(entry));
    let (summary, recorded) = ledger.close();
    let reports: [&mut dyn Report; 4] = [
        &mut Text::default(),
        &mut Json::default(),
        &mut Sarif::new(true),
        &mut Html::default(),
    ];
    for report in reports {
        let out = &mut io::sink();
        let written = report.start(out).and_then(|()| {
            (entries.iter()).try_for_each(|entry| report.add(out, entry.clone()))?;
            report.finish(out, &summary)
        });
        written.expect("a sink takes everything");
    }
    recorded.expect("the ledger was recording")
}
