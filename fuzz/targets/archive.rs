//! Every format that `harden audit` unpacks, through to its reports.

#![no_main]

use harden_fuzz::report;

fn run(input: &[u8]) {
    report::write(report::entries(input), None);
}

harden_fuzz::target!(run, harden_fuzz::tar::mutate);
