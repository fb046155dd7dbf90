//! Mutates JSON as a tree, so that it stays JSON.

use serde_json::Value;

use crate::{Rng, SEPARATOR, edge, files};

fn change(value: &mut Value, random: &mut Rng) {
    let goes_deeper = random.u8(..8) > 0;
    match value {
        Value::Array(items) if !items.is_empty() => {
            let [index, other] = [(); 2].map(|()| random.usize(..items.len()));
            match random.u8(..5) {
                _ if goes_deeper => change(&mut items[index], random),
                0 => drop(items.remove(index)),
                1 => items.truncate(index),
                2 => items.swap(index, other),
                _ => {
                    items.insert(index, items[other].clone());
                    change(&mut items[index], random);
                }
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            let names = Vec::from_iter(fields.keys().cloned());
            let name = &names[random.usize(..names.len())];
            match random.u8(..32) {
                0 => drop(fields.remove(name)),
                _ => change(&mut fields[name], random),
            }
        }
        Value::Number(number) if goes_deeper => {
            let old = number.as_u64().or(number.as_i64().map(|n| n as u64));
            let new = edge(old.unwrap_or(0), random);
            *value = match random.u8(..8) {
                0 => (new as i32).into(),
                1 | 2 => random.u8(..4).into(),
                _ => new.into(),
            };
        }
        Value::String(text) if goes_deeper => {
            let mut bytes = text.clone().into_bytes();
            crate::mutate(&mut bytes, text.len() + 32);
            *text = String::from_utf8_lossy(&bytes).into_owned();
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::Null => *value = random.u8(..4).into(),
        _ => *value = Value::Null,
    }
}

/// Changes one document of one file. A log has one on each line.
pub fn mutate(bytes: &mut Vec<u8>, capacity: usize, random: &mut Rng) {
    let mut files = Vec::from_iter(files(bytes).into_iter().map(<[u8]>::to_vec));
    let index = random.usize(..files.len());
    let documents = serde_json::Deserializer::from_slice(&files[index]).into_iter();
    let documents: Result<Vec<Value>, _> = documents.collect();
    match documents {
        Ok(mut documents) if !documents.is_empty() && random.u8(..4) > 0 => {
            let chosen = random.usize(..documents.len());
            change(&mut documents[chosen], random);
            let lines = Vec::from_iter(documents.iter().map(Value::to_string));
            files[index] = lines.join("\n").into_bytes();
            *bytes = files.join(SEPARATOR);
        }
        _ => crate::mutate(bytes, capacity),
    }
}
