//! Values that are not known until run time, in a form in which equal ones compare equal.

use std::collections::{BTreeMap, HashMap};

use super::operation::Field;

/// A constant plus multiples of unknowns, modulo 2^64.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value {
    constant: u64,
    /// The factor of each unknown, by its number.
    terms: BTreeMap<usize, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Unknown {
    /// What a register held at the start.
    Initial(usize),
    /// The distance between link-time and run-time addresses.
    Bias,
    /// An output of an effect, by their numbers.
    Output(usize, usize),
    /// Equal to nothing that the original can hold.
    Clobbered,
    Part(Value, Field),
    /// The first value, with the second in one of its fields.
    Merged(Value, Field, Value),
}

impl Value {
    pub fn constant(constant: u64) -> Self {
        Self {
            constant,
            terms: BTreeMap::new(),
        }
    }

    pub fn as_constant(&self) -> Option<u64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn offset(&self, by: i64) -> Self {
        self.plus(&Self::constant(by as u64), 1)
    }

    pub fn plus(&self, other: &Self, times: u64) -> Self {
        let add = |to: u64, term: u64| to.wrapping_add(term.wrapping_mul(times));
        let mut sum = self.clone();
        sum.constant = add(sum.constant, other.constant);
        for (&unknown, &factor) in &other.terms {
            let own = sum.terms.entry(unknown).or_default();
            *own = add(*own, factor);
        }
        sum.terms.retain(|_, factor| *factor != 0);
        sum
    }

    /// How far this lies above `other`, if that is known.
    pub fn above(&self, other: &Self) -> Option<i64> {
        (self.terms == other.terms).then(|| self.constant.wrapping_sub(other.constant) as i64)
    }
}

/// Numbers the unknowns, which keeps values small however deeply they nest.
#[derive(Default)]
pub struct Unknowns {
    numbers: HashMap<Unknown, usize>,
    all: Vec<Unknown>,
}

impl Unknowns {
    pub fn value(&mut self, unknown: Unknown) -> Value {
        let number = *self.numbers.entry(unknown).or_insert_with_key(|unknown| {
            self.all.push(unknown.clone());
            self.all.len() - 1
        });
        Value {
            constant: 0,
            terms: [(number, 1)].into(),
        }
    }

    fn sole(&self, value: &Value) -> Option<&Unknown> {
        let (&number, &factor) = value.terms.first_key_value()?;
        (value.constant == 0 && value.terms.len() == 1 && factor == 1).then(|| &self.all[number])
    }

    /// One field, extended with zeros.
    pub fn part(&mut self, value: &Value, field: Field) -> Value {
        if field.bits == 0 || field.bits >= 64 {
            return value.clone();
        }
        if let Some(constant) = value.as_constant() {
            return Value::constant(constant >> field.shift & ((1 << field.bits) - 1));
        }
        match self.sole(value) {
            Some(Unknown::Merged(_, written, new)) if *written == field => new.clone(),
            Some(Unknown::Part(_, kept)) if field.shift == 0 && kept.bits <= field.bits => {
                value.clone()
            }
            _ => self.value(Unknown::Part(value.clone(), field)),
        }
    }

    /// A register after a write to one field. A 32-bit write clears the upper half.
    pub fn written(&mut self, old: &Value, field: Field, new: &Value) -> Value {
        let new = self.part(new, Field::low(field.bits));
        if field.bits >= 32 {
            return new;
        }
        let old = match self.sole(old) {
            Some(Unknown::Merged(older, written, _)) if *written == field => older,
            _ => old,
        };
        self.value(Unknown::Merged(old.clone(), field, new))
    }
}
