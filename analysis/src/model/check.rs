//! Finds the mistakes in a model that is well-formed TOML, and the line of each.

use harden_runtime::{FURTHEST_WIPE, MOST_LENT_BYTES};
use toml::de::{DeTable, DeValue};

use super::{Form, Model, Public, SCHEMA, Secret, Source};

/// What the runtime's tables hold.
const LONGEST_NAME: usize = 31;
const LONGEST_SONAME: usize = 55;
const MOST_LIBRARIES: usize = 14;

pub struct Mistake {
    /// Keys and indices, joined by dots: `public.2.length`.
    pub path: String,
    pub cause: String,
}

pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&b| b == b'\n').count() + 1
}

impl Mistake {
    /// The line of the value, or of the nearest table around it if it is missing.
    pub fn line(&self, text: &str) -> usize {
        let Ok(root) = DeTable::parse(text) else {
            return 1;
        };
        let (mut offset, mut value) = (0, &DeValue::Table(root.into_inner()));
        for step in self.path.split('.') {
            let inner = match step.parse::<usize>() {
                Ok(index) => value.get(index),
                Err(_) => value.get(step),
            };
            let Some(inner) = inner else { break };
            (offset, value) = (inner.span().start, inner.get_ref());
        }
        line_at(text, offset)
    }
}

type Checked = Result<(), Mistake>;

fn require(holds: bool, path: impl Into<String>, cause: impl Into<String>) -> Checked {
    let (path, cause) = (path.into(), cause.into());
    holds.then_some(()).ok_or(Mistake { path, cause })
}

fn check_sonames(names: &[String], path: &str) -> Checked {
    require(
        (1..=MOST_LIBRARIES).contains(&names.len()),
        path,
        format!("`libraries` must list between 1 and {MOST_LIBRARIES} SONAMEs"),
    )?;
    for (index, name) in names.iter().enumerate() {
        let path = format!("{path}.{index}");
        require(
            (1..=LONGEST_SONAME).contains(&name.len()) && !name.contains('/'),
            &path,
            format!("{name:?} is no SONAME; write up to {LONGEST_SONAME} bytes, without folders"),
        )?;
        let cause = format!("{name:?} is listed twice; remove one");
        require(!names[..index].contains(name), path, cause)?;
    }
    Ok(())
}

fn check_public(model: &Model, rule: &Public, path: &str) -> Checked {
    let functions = &rule.functions;
    require(
        rule.bytes.is_some() == rule.length.is_some(),
        path,
        format!("the rule for {functions:?} needs both `bytes` and `length`, or neither"),
    )?;
    let Some(name) = &rule.except_from else {
        return Ok(());
    };
    require(
        model.libraries.contains(name),
        format!("{path}.except_from"),
        format!("`except_from` is {name:?}; name one of `libraries`"),
    )
}

fn check_secret(rule: &Secret, path: &str) -> Checked {
    require(
        rule.bytes.source != Source::Constant && rule.bytes.form != Form::TextLength,
        format!("{path}.bytes"),
        "`bytes` must be an address; write `result`, an argument, or u64[] around one",
    )?;
    for (field, value) in [("bytes", rule.bytes), ("length", rule.length)] {
        require(
            rule.written || value.source != Source::Result,
            format!("{path}.{field}"),
            "there is no `result` yet when a function is given a secret; add `written = true`",
        )?;
    }
    Ok(())
}

fn check_libraries(model: &Model) -> Checked {
    check_sonames(&model.libraries, "libraries")?;
    let versions = harden_limits::MODEL_VERSIONS.check(model.other_versions.len());
    versions.or_else(|limit| require(false, "other_versions", limit.to_string()))?;
    for (index, names) in model.other_versions.iter().enumerate() {
        let path = format!("other_versions.{index}");
        let cause = "each of `other_versions` must list one SONAME for each of `libraries`";
        require(names.len() == model.libraries.len(), &path, cause)?;
        check_sonames(names, &path)?;
    }
    for (field, names) in [("protocol", &model.protocol), ("general", &model.general)] {
        for (index, name) in names.iter().enumerate() {
            require(
                model.libraries.contains(name),
                format!("{field}.{index}"),
                format!("`{field}` lists {name:?}; name only some of `libraries`"),
            )?;
        }
    }
    Ok(())
}

pub fn check(model: &Model) -> Checked {
    let schema = model.schema;
    require(
        schema == SCHEMA,
        "schema",
        format!("has schema {schema}, and this version reads {SCHEMA}; upgrade harden"),
    )?;
    require(
        (1..=LONGEST_NAME).contains(&model.name.len()),
        "name",
        format!("`name` must have between 1 and {LONGEST_NAME} bytes"),
    )?;
    check_libraries(model)?;
    require(
        (1..=32).contains(&model.shortest_secret),
        "shortest_secret",
        "`shortest_secret` must lie between 1 and 32",
    )?;
    require(
        !model.driver.workloads.is_empty(),
        "driver.workloads",
        "`workloads` is empty; name one or more",
    )?;
    for (pooled, plain) in &model.allocator.pooled {
        let wrappers = &model.allocator.wrappers;
        require(
            wrappers.contains(pooled) && wrappers.contains(plain),
            format!("allocator.pooled.{pooled}"),
            format!("`pooled` pairs {pooled:?} with {plain:?}; list both in `wrappers`"),
        )?;
    }
    for (index, rule) in model.public.iter().enumerate() {
        check_public(model, rule, &format!("public.{index}"))?;
    }
    for (index, rule) in model.connection.iter().enumerate() {
        let (path, functions) = (format!("connection.{index}"), &rule.functions);
        let cause = format!("the `connection` rule for {functions:?} needs `bytes` and `length`");
        require(rule.bytes.and(rule.length).is_some(), &path, cause)?;
        check_public(model, rule, &path)?;
    }
    for (index, rule) in model.secret.iter().enumerate() {
        check_secret(rule, &format!("secret.{index}"))?;
    }
    for (index, rule) in model.lends.iter().enumerate() {
        let path = format!("lends.{index}.length");
        let cause = format!("`length` must lie between 1 and {MOST_LENT_BYTES}");
        require((1..=MOST_LENT_BYTES).contains(&rule.length), path, cause)?;
    }
    for (index, rule) in model.leftovers.iter().enumerate() {
        let cause = format!("`offset` must be at most {FURTHEST_WIPE}");
        require(
            rule.offset <= FURTHEST_WIPE,
            format!("leftovers.{index}.offset"),
            cause,
        )?;
    }
    Ok(())
}
