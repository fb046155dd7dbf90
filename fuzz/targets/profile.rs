//! Profiles of libraries and of workloads, and logs of violations. Files of one kind are merged, and
//! the sum must again be a file that is read.

#![no_main]

use std::hint::black_box;

use harden_analysis::Profile;
use harden_analysis::profile::Workload;
use harden_analysis::violations::Log;

fn libraries(files: &[&[u8]]) {
    let profiles = files.iter().flat_map(|file| Profile::from_json(file));
    let sum = profiles.reduce(|mut all, other| {
        match all.images == other.images {
            true => all.merge(other),
            false => all.append(other),
        }
        all
    });
    if let Some(sum) = sum {
        black_box(sum.lacks_dependents());
        assert_eq!(Profile::from_json(&sum.to_json()).expect("it is read"), sum);
    }
}

fn workloads(files: &[&[u8]]) {
    let workloads = files.iter().flat_map(|file| Workload::from_json(file));
    let sum = workloads.reduce(|mut all, other| {
        all.merge(other);
        all
    });
    if let Some(sum) = sum {
        black_box((sum.lacks_dependents(), sum.for_masking(|file| file > 0)));
        assert_eq!(
            Workload::from_json(&sum.to_json()).expect("it is read"),
            sum
        );
    }
}

fn run(input: &[u8]) {
    let files = harden_fuzz::files(input);
    let mut logs = Log::default();
    for file in &files {
        black_box([Profile::is_json, Workload::is_json, Log::is_log].map(|is| is(file)));
        logs.add(Log::parse(file).unwrap_or_default());
    }
    libraries(&files);
    workloads(&files);
}

harden_fuzz::target!(run, harden_fuzz::json::mutate);
